"""Where data lives: meshes, layouts, each rank's block, and the way from one layout to another.

A `DistAttr` holds a mesh, a product of `Factor`s for each dim, and the axes of one pending reduction. It knows its
tensor's shape and is always in canonical form, so equal layouts compare equal: on `tp=2`, `(3)(12:tp)(64)` is
`(3)(768:tp)`. A factor may have explicit ranges in place of chunks. That is how an op asks for a halo, so halos need no
machinery beyond the reshard planner.

A value's mesh may be part of the plan's. A rank skips the steps on meshes that it is not part of, and a move between
meshes is a send and a receive.
"""
