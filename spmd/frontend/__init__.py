"""The ways to make a graph."""
