"""Makes a graph from a PyTorch module, through `torch.export`.

`torch.export` gives ATen ops, which become plain `Call`s. Their order follows from their operands alone, since a model
that goes through a set exports in another order in each process.

Equal layers are exported once (`equal_layers.py`). Each layer's `forward` still runs, but while it asks torch for just
what an earlier layer did, it is given that layer's results and nothing is traced. If a layer writes to its inputs or
lets a value out by the side, the module is exported whole.

`idioms.py` then finds RMS norms, rotary positions, repeated key heads and causal masks. For a named strategy,
`roles.py` reads the splits off the products, and `stacks.py` finds the chain of layers, which becomes a scan if they
are equal.
"""
