"""The way in for PyTorch modules."""

from spmd.torch.parallel import parallelize

__all__ = ["parallelize"]
