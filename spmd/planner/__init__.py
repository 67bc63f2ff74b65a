"""Chooses layouts, and lowers a graph to a `Program`.

`Problem` lists one `Choice` per argument, op and result; aliased values, such as a donated argument and its successor,
share a strategy. An `Assignment` is a strategy for each choice. Propagation and the search each give one, a named
strategy is propagation from its layouts, and one lowering takes them all.

An op's declared linearity holds for real numbers. `graph/partials.py` narrows it to what floats allow, from bounds on
the other operands.

Propagation (`planner/propagate.py`) sweeps forwards and backwards. Each op picks among the strategies that its
neighbours' layouts suggest, by bytes received, with FLOPs and local copies as minor terms. It does not depend on the
cluster. A value with several readers is priced as one tree of reshards (`spmd/planner/reshard_tree.py`), so a shared
gather is paid once and the halos of one array travel together.

The search solves the same problem for predicted seconds under a memory cap, and may also drop a value and compute it
again. It writes its reshards and its recomputed ops into the graph of its assignment.

Lowering fixes the order of all steps. A partial sum is reduced right after the op that makes it, to free its memory
early. Any other reshard comes just before its first reader, or before the loop if its value comes from outside one.
Where collectives overlap ops, an activation is gathered again for the backward pass. A saved plan holds the plan at
this point, without its hops, so what follows can change without changing the format.

A pipeline is planned for one stage's mesh. `planner/pipeline/` then cuts the loop over micro-batches into passes, gives
each step its stage and puts in the sends. Each pass is an ordinary program, so it is fused, timed and stored once,
however many micro-batches and ranks there are. The sweep prices a layout with micro-batches from the lowered plan of
one layer of each kind, and any other by its whole plan.

Local fusion applies the matcher's patterns, joins elementwise chains (`spmd/runtime/cpu/chains.py`), and holds small
collectives back for a bucket (`planner/buckets.py`). Buffers are then placed in one arena by liveness, and an op that
may overwrite an operand takes over its memory when that operand dies. A donated argument's memory can carry its
successor.
"""
