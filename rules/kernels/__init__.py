"""Tuned kernels. Each is named by its op's declaration and tested against that op's NumPy kernel."""
