"""The way in for PyTorch modules."""

from spmd.torch.inputs import local_batch
from spmd.torch.parallel import parallelize

__all__ = ["local_batch", "parallelize"]
