"""Running under `torchrun`."""
