"""Finds the ways to train a model on a cluster, and ranks them by their predicted step time.

Unless `--mesh` says otherwise, it tries:

- `tp`: divides the key heads, and fits a node
- `cp`: divides the sequence, and leaves a rank at least 1024 tokens, or 4096 with experts
- `ep`: divides the experts, and takes its ranks from `cp` and `dp`. It takes those of `tp` too if they would leave an
  expert narrower than 4096.
- `pp`, `dp`: at most the layers; at most the batch
- order of the axes: each way in which they can share a node
- micro-batch: 1, 2, 4, ... sequences, for as long as that may save 0.5%
- `--interleave`: 1, 2, 3, 4, 6, 8, 12 and 16, down to one layer in a chunk
- recomputation: each kind in turn, until the fastest setting fits
- strategy: `zero`; with one stage also `fsdp`, and `hsdp` over one node or four

A setting is passed over if its time with perfectly even stages cannot reach the table. So is one whose micro-batch has
a common factor with `cp`, since more replicas would then do the same work with less traffic.

A layout with one stage and one micro-batch is priced by its whole plan. For the others, a sweep plans the model with
one layer of each kind, and puts the whole model's costs together from those of its blocks. It cuts the stages and plays
the schedule with the code that plans use.
"""
