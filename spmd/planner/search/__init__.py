"""The search for the cheapest plan under a memory cap, with a lower bound.

The objective does not see overlap or fusion, so two things keep `step_s` low.

- Among plans of nearly equal objective, the search takes one whose collectives can hide: it gathers a weight just
  before use, not after the update. For that choice, and not for the bound, gathers of arguments and reductions of
  gradients count 2% less.
- The result is held against baselines: propagation, if any layout is given, and for a model each named `--strategy`
  that the mesh allows and that may fit. The plan is the one with the fastest step among those whose objective is no
  higher than any baseline's. Where even that has a step over 1% slower than a baseline's, the fastest step wins,
  whatever its objective. A baseline that is taken gets its own gap.

Baselines are left out only if the gap is below 1% and planning them would take longer than the time limit, which can
happen where layers are written out.

The search space:

- Each op takes any legal strategy, one whose splits line up with heads or with the parts of a fused dim, or the one
  that propagation gives it. A partial value passes it only where propagation would let it. In a graph of 100 ops or
  more, an axis is not added to a dim that is already cut down to single elements.
- A reshard is the quickest chain of single collectives.
- A value with several readers is brought to one layout, from which each is served. So a shared gather is paid once. The
  products that read a gradient may share a second layout.
- A value that the backward pass reads is kept in a layout of its own, or dropped and computed again. Keeping a shard is
  how a weight or a sequence-parallel activation comes to be gathered again.
- Checkpoints are never recomputed: the residual stream between sub-blocks, or else every 25th op of a chain. Nor is a
  value that is read in another loop than the one that made it.
- Ops stay in their traced order.
- The layers of a scan take the same strategies. To just fit a cap, the first so many may take leaner ones. The bound is
  that of layers that are all alike, or any weighted mean of such plans.
- Three mesh axes are searched each by itself for tensors of up to 7 dims, and four for matrices. With more,
  neighbouring axes are joined into that many groups, in up to six ways, and the bound is for layouts that keep each
  group together.

The method:

1. Each op's strategy is a decision variable, and so is the layout in which a value is shared or kept. Reshards are the
  edges between them (`network.py`). A scan's body counts once, weighted by its rounds. In a trace that is unrolled,
  repeats in the sequence of ops share their variables, and so do layers that differ in a few ops
  (`spmd/graph/repeats.py`, `folding.py`).
2. Reshard times start as vectorised lower bounds, and are worked out when a plan uses them (`bounds.py`, `prices.py`).
3. Tree-reweighted message passing ranks each variable's candidates (`messages.py`). Variable elimination over the best
  of them gives a plan, and with the rest merged into one, a bound (`elimination.py`).
4. Memory gets a price, which is moved until plans on both sides of the cap cost the same (`relaxation.py`). Those two
  are mixed so as to just fit (`blending.py`).
5. The result becomes an `Assignment` (`assigning.py`) and is lowered, and its true peak is checked against the cap
  (`solve.py`). The bound uses only memory that is sure to be held before fusion, so it errs low.

The search ends at a gap of 0.9% (0.02% in its first quarter of a second), or when the gap stops shrinking even with
more candidates. A graph of up to 40 variables is finished by branch and bound, fastest plans first, which is exact
unless it runs out of time. `tests/search/test_exactness.py` compares that with brute force, with and without a cap and
a backward pass.
"""
