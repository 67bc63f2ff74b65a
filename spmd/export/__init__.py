"""A plan's layouts for PyTorch, JAX and PaddlePaddle, and the helpers that apply them there."""
