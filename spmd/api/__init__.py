"""`spmd.plan` and its kin: they join the rooms, and pick MPI or virtual ranks."""
