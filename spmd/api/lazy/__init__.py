"""Sharded arrays with NumPy's interface. Their ops are recorded, and planned and run in pieces.

A `ShardedArray` stores blocks, or is a view: a base and a `Form`, the steps that lead from it. An op puts a record on
its mesh's `Tape`, and gets its result's shape from a memo, or from one trace of that call. A piece is made by replaying
the records on traced values, so lazy arrays have no NumPy functions of their own, but for those whose sizes depend on
the data (`functions.py`, `rows.py`).

Cuts depend only on the ops and their sites in the program. Which results are still alive can differ between ranks, so
the consistency check compares their plans, and on a difference they compute the union.

Before planning, `spmd/runtime/cpu/stencils.py` joins slices, elementwise ops and writes into `stencil` ops, which are
computed where their results lie. A structure that comes with ever new bounds is traced with symbols for them, planned
once, and interpreted (`spmd/runtime/one_off.py`).
"""
