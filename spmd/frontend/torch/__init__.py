"""Makes a graph from a PyTorch module, through `torch.export`."""
