"""The ATen kernels, by family. Importing this package registers them all."""

from spmd.runtime.torch.kernels import attention, elementwise, experts, indexing, products, random, reduction, training

__all__ = ["attention", "elementwise", "experts", "indexing", "products", "random", "reduction", "training"]
