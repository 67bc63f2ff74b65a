"""Models, the optimizer, data and the training loop: single-device code with no collective in it."""
