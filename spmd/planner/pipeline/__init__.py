"""Pipeline parallelism: a pass that cuts a lowered plan into stages, and the schedules that run them.

The step is traced, laid out and lowered as if there were one stage, with its loop over micro-batches. Then:

1. `body.py` sorts the loop's steps into blocks. A backward op belongs to the block of the forward op that it serves.
2. `balance.py` chooses the cuts by dynamic programming.
3. `placement.py` moves each step to its stage's mesh and puts in the sends. What does not depend on an activation, such
  as a seed or a gathered weight, is made wherever it is read.
4. `parts.py` makes an ordinary plan of each pass, which is fused by itself and has its own executor.
5. `spmd/runtime/pipeline.py` takes the passes and sends in one order that all ranks share, so they cannot deadlock.

A plan holds each pass once, whatever the number of micro-batches.

Cuts fall between ops that read parameters, where the fewest activations cross. In a transformer that is the residual
stream, so a chunk may end between a layer's attention and its MLP. They make the slowest stage as quick as possible. If
a stage would then exceed `--memory`, or the cluster's, blocks move to stages that hold fewer micro-batches, as long as
that makes the plan fit.

A tied embedding lives on the first stage. It is sent to the last stage once in a step, and its gradient comes back
once. The squared norm of the gradients is handed from stage to stage, and each gets the clip's factor. If the ranks of
a node hold the same activation, each sends a part of it to the next node, where the parts are gathered.
"""
