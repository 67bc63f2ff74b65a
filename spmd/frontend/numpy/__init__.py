"""Traces a NumPy function: its values and views, its guards and effects, and NumPy's API."""
