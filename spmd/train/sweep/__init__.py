"""Finds the ways to train a model on a cluster, and ranks them by their predicted step time."""
