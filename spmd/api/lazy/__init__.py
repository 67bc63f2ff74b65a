"""Sharded arrays with NumPy's interface. Their ops are recorded, and planned and run in pieces."""
