"""Vector loops written in Python and compiled by LLVM. Calling a kernel's function writes its IR."""
