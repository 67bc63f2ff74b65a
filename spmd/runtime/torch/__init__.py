"""Running under `torchrun`.

Attention is `scaled_dot_product_attention`, and the norms are ATen's fused ones. A collective starts one matrix product
ahead if it can, and is awaited when its result is read, with at most three under way.
"""
