"""What ops mean: one declaration each, and the engine that derives shapes and strategies from it.

An `Op` holds a `Rule` (the signature and each factor's role), the NumPy kernel, the gradient, the linearity and an
example. `rules/strategies.py` derives shapes, legal strategies, FLOPs and bytes from that, and knows no op by name.

- passed through: splits the results too
- reduced: leaves a partial in the results that lack it. An operand that is jointly linear but lacks the factor, such as
  a bias, must then be partial too, so that it counts once.
- windowed: gives each operand the range that its block of the result reads
- staged: runs the op's decomposition, planned as a small problem of its own. By default the decomposition is the NumPy
  kernel, traced.
- aligned: is allowed at the given indices
- whole: is not allowed

An op may have several signatures that one kernel serves: equal parts are concatenated as a new factor, with no
communication, and any parts through windows. Kernels never communicate. One that depends on position takes `at`, the
blocks of its operands and results.

`tests/rules/test_declarations.py` runs every legal strategy of every declared op on virtual ranks, with random unequal
parts for partial operands, and compares with the plain kernel on whole arrays. That also tests the tuned kernels, which
plans use and the reference never does. An op that is declared `precise` runs half precision through its float32 kernel.

A tensor's type has a `density`. One below 1 is *routed*: it has the shape `[tokens, experts, ...]`, but holds only the
pairs that the router chose. Rules, layouts and reshards treat it as dense, and prices are scaled by the density. Only
`spmd/runtime/routed.py` knows that its blocks are lists of rows.
"""
