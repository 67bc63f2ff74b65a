"""The backend for CPUs: kernels written in LLVM IR, BLAS, and local fusion."""
