"""The op times of a cluster preset against PyTorch on a real GPU, at the sizes of Llama-3 8B and 70B.

python benchmarks/gpu_ops.py [--cluster h100]
"""

import argparse
import json
import statistics

import torch
from torch.nn import functional

from spmd.mesh.profiles import find_cluster


def measured(function, seconds=0.4):
    """Seconds per call, with calls queued back to back for long enough that the power limit sets the clock."""
    times, repeats = [], 10
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(repeats):
            function()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / repeats)
        repeats = min(max(round(seconds / times[-1]), 10), 5000)
    return statistics.median(times[4:])


def half(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def cases():
    """Each has a title, the op's name, its FLOPs and bytes as the planner counts them, and the call."""
    for m, k, n in (
        (8192, 4096, 4096), (8192, 4096, 14336), (8192, 4096, 1024), (2048, 8192, 28672), (16384, 8192, 3584),
        (16384, 1024, 8192), (16384, 8192, 128), (1024, 16384, 53248), (512, 1024, 1024),
        (8192, 16384, 6656), (8192, 16384, 2048),
        # With 16384x8192x128: the products of 70B's key projection, split by head and split by sequence.
        (16384, 128, 8192), (128, 16384, 8192), (2048, 8192, 1024), (2048, 1024, 8192), (1024, 2048, 8192),
    ):  # fmt: skip
        x, w = half(m, k), half(n, k)
        yield f"matmul {m}x{k}x{n}", "einsum", 2 * m * k * n, 2 * (m * k + k * n + m * n), lambda x=x, w=w: x @ w.T
    for batch, heads, shared, seq in ((1, 32, 8, 8192), (1, 16, 1, 8192), (2, 8, 2, 8192), (8, 32, 8, 2048)):
        q, k, v = (half(batch, count, seq, 128).requires_grad_() for count in (heads, shared, shared))

        def forward(q=q, k=k, v=v):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

        def backward(out=forward(), operands=(q, k, v)):  # noqa: B008
            return torch.autograd.grad(out, operands, out, retain_graph=True)

        points, size, title = q.numel() * seq, q.nbytes + k.nbytes, f"{batch}x{heads}x{seq}"
        yield f"attention {title}", "attention", 2 * points, 2 * size, forward
        yield f"attention_grad {title}", "attention_grad", 5 * points, 4 * size, backward
    for rows, width in ((8192, 4096), (8192, 14336), (2048, 8192), (16384, 8192)):
        x, y, scale = half(rows, width), half(rows, width), half(width)
        yield f"add {rows}x{width}", "add", 0, 3 * x.nbytes, lambda x=x, y=y: x + y
        yield (
            f"rms_norm {rows}x{width}",
            "rms_norm",
            0,
            2 * x.nbytes,
            lambda x=x, s=scale: torch.rms_norm(x, s.shape, s),
        )
    weight = torch.zeros(1 << 26, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    yield "adam 64Mi", "adam", 0, 7 * weight.nbytes, torch.optim.AdamW([weight], fused=True).step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", default="h100")
    cluster, errors = find_cluster(parser.parse_args().cluster), []
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for title, op, flops, touched, function in cases():
        real, predicted = measured(function), cluster.slowdown(op) * cluster.device.seconds(touched, flops, 2)
        errors.append(abs(predicted / real - 1))
        rate = f"{flops / real / 1e12:.0f} TFLOP/s" if flops else f"{touched / real / 1e9:.0f} GB/s"
        print(
            f"{title:28} {rate:>12} measured {real * 1e6:8.1f} us predicted {predicted * 1e6:8.1f} us "
            f"{predicted / real - 1:+.0%}"
        )
    print(json.dumps({"ops": len(errors), "median_error": statistics.median(errors), "max_error": max(errors)}))


if __name__ == "__main__":
    main()
