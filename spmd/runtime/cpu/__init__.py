"""The backend for CPUs: kernels written in LLVM IR, BLAS, and local fusion.

A plan is bound once to a flat list of calls. Views, routes, small constants and scratch memory are worked out then, and
every value but the results lies in one arena. So a steady run allocates nothing large:

- A donated array that comes back run after run, as a model's state does, is updated in place. The plan holds on to it
  until it is called with another.
- A result of 1 MiB or more takes the memory of an earlier one of which no view is left. The plan keeps one such buffer
  for each result.

Kernels that follow each other, and touch at most 1 MiB each, share one call from Python. Steps that read a large
argument that is not donated, or write a large new result, are bound again in each run. That costs some microseconds a
step, and their scratch memory is allocated anew, as are the temporaries of an op with no tuned kernel. Calls of one
plan from several threads take turns.

A pipeline has no arena. Each array is allocated when it is written and freed after its last reader, so that a stage
holds what `peak_bytes` predicts, within 5% in `tests/pipeline/test_memory.py`.

Elementwise ops that follow each other in one layout become one vector loop, which reads its operands once and keeps the
values between them in registers. So do the sums, products, maxima and minima of their results, and a final write into a
slice.

- arithmetic, comparisons, logic, `sqrt`, rounding, `where`, casts: vector instructions, with no reordering and no fused
  multiply-add
- any other ufunc, such as `exp`, `**` or `//`: NumPy's own inner loop, on strips that stay in cache
- a reduction: lane by lane, float sums along a row in float64

Elementwise results are therefore NumPy's bit for bit, for NaN, infinities and overflowing integers too. Reductions
differ from NumPy's by rounding. A loop gives none of NumPy's floating-point warnings. A call under an `np.errstate`
that raises runs unfused, and raises as NumPy does.

These run in NumPy, one by one: blocks of up to 32,768 elements, half precision, complex numbers, casts from floats to
integers, ufuncs with two results, ufuncs of the second kind on rows shorter than 32, and everything under `fuse=False`
or `--no-fuse`. A chain has at most 48 ops. While every call of a plan has come under `np.errstate(all="ignore")`, as in
training, small ops of the first kind that come after a kernel are compiled too, so that they share its call.

- products: BLAS, straight into the result, with transposes left to it. Up to 4 million multiply-adds, a kernel of ours,
  which packs less
- attention: tiles of 16 queries that skip the keys that they cannot see, and never hold all the scores
- cross-entropy: a row at a time; its gradient overwrites the logits
- norms, GELU, SwiGLU, softmax, rotary, dropout, embeddings, Adam: one pass each

These kernels compute half precision in float32, and most widen bfloat16 as they load it. In float32 their `exp` is a
polynomial, which but for `nn.softmax` gives zero below -80. A float32 sum of over 1,024 terms that NumPy would add one
by one is kept in float64. A check always compares with the plain NumPy kernels.
"""
