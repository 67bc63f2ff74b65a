"""Running a `Program`: one executor, which is handed a `Backend` and a `Communicator`.

The executor is handed a `Backend` and a `Communicator`. It runs in lockstep whichever ranks the communicator has in the
process: one under MPI, all of them on virtual ranks. A backend maps ops to kernels, and an op that it has none for runs
by its NumPy kernel. A communicator has a method for each named collective, and one that it does not override is built
from messages between pairs of ranks. A pipeline has an executor for each pass, and its schedule says whose turn it is.

The torch backend wraps tensors in as much of an array's interface as the executor uses. Its communicator overlaps:
`planner/overlap.py` moves collectives ahead, and the executor awaits each before its first reader. `parallelize` runs
with no arena, so that the two passes and the optimizer share memory.

Tuned kernels and communicators do no work when they are called. They put calls on a `CommandBuffer`, with views, routes
and scratch memory bound, and a run replays those, brief kernels in batches (kernels). A kernel may assume aligned
operands in native byte order, with any strides, and results in C order.

A kernel is a Python function that writes LLVM IR with explicit vectors (`spmd/runtime/cpu/llvm/`). Hand-written kernels
and generated loops use the same few parts. We do not use numba, since importing it and loading its cache takes most of
a second on every rank at every start.

Random numbers are a hash of the seed, the step, the call's number and the global index, so they do not depend on the
layout, and dropout need store no mask.
"""
