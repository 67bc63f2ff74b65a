"""Traces a NumPy function: its values and views, its guards and effects, and NumPy's API.

A traced value is a handle on an immutable variable. A write moves the handle to a new variable; a view keeps a way to
read itself from its base and to write itself back. While a function is traced, its code gets stand-ins for `np.zeros`
and its kin, which give traced values too (`spmd/frontend/numpy/constructors.py`). Values that depend on no argument can
still be read by Python. A NumPy function with no rule becomes an op on whole operands
(`spmd/frontend/numpy/fallback.py`).

A trace is guarded. Python code can reach only the globals, cells and attributes that it names, so a profiling hook
takes a snapshot of those before each piece of code first runs (`spmd/frontend/numpy/observer.py`, `outside.py`). The
snapshot tells what the function changed and can undo it, and while it holds, the trace stands in for the function.
Where it cannot cover what was read, or the function has side effects, each call is traced. Constants that differ
between two traces of one structure become inputs (`api/versions.py`), so a change costs a trace and no planning.

Gradients are recorded into the same graph, before any layout is chosen. A node's `place` ties a backward op to the
forward op that it serves, and a value that `spmd.recompute` drops is recorded again when the backward pass first reads
it. Forward pass, backward pass, clip and optimizer are planned as one program, so data, tensor, sequence and fully
sharded parallelism are layouts and not code paths.

A symbolic size is a polynomial. Comparisons are answered for large sizes and noted as guards. Layouts are chosen, and
the plan is lowered, for each set of sizes that is called; the function is traced again only if a guard fails.

Rewrites that change the algebra come before the gradient, and fusions that would forbid a split come after lowering.
One matcher serves both.
"""
