"""The fused loss and the products of bfloat16, which only large arrays get."""

import itertools

import numpy as np
import pytest
from commands import facts
from ml_dtypes import bfloat16
from tiny_models import LLAMA, write_json

from spmd.runtime.commands import IMMEDIATE
from spmd.runtime.cpu import projected_loss
from spmd.runtime.cpu.commands import CpuCommands
from spmd.runtime.cpu.kernels import half_products
from spmd.train.data.tokens import DEMO_TEXT

GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 16}


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (GPT2, "--mesh dp=2 --dtype bfloat16"),
        (LLAMA, "--mesh fsdp=2 --accumulate 3 --batch 12"),
        (LLAMA, "--mesh cp=2 --lora 2"),
        (LLAMA | {"tie_word_embeddings": True}, "--mesh fsdp=2"),
    ],
)
def test_the_fused_loss_passes_the_check(config, options, tmp_path, monkeypatch):
    monkeypatch.setattr(projected_loss, "LEAST_LOGITS", 0)
    monkeypatch.setattr("spmd.rules.ops.gemm.LEAST_LOSS_ROWS", 9)
    write_json(path := tmp_path / "config.json", config | {"vocab_size": 259})
    line = f"{path} --seq 16 {options}"
    assert facts(f"train {line} --data {DEMO_TEXT} --steps 1 --virtual --check --sample-tokens 0")["check"]["ok"]
    ops = {step.get("op") for step in facts(f"plan {line} --ops")["steps"]}
    assert "projected_loss" in ops and "cross_entropy" not in ops


@pytest.mark.parametrize("product", [half_products.by_packing, half_products.by_instructions])
def test_a_product_of_bfloat16_has_float32_sums(product):
    rng = np.random.default_rng(0)
    for (m, k, n), left, right in itertools.product([(1163, 37, 33), (199, 517, 1043)], "CF", "CF"):
        x, y = (
            rng.integers(-8, 9, shape).astype(bfloat16, order) for shape, order in (((m, k), left), ((k, n), right))
        )
        product(IMMEDIATE, x, y, out := np.empty((m, n), bfloat16))
        np.testing.assert_array_equal(out, (x.astype(np.float32) @ y.astype(np.float32)).astype(bfloat16))


def test_kernels_round_to_bfloat16_as_numpy_does():
    bits = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.array([0, 1, 0x7FFF, 0x8000, 0x8001], np.uint32)
    (commands := CpuCommands()).copy(x := bits.view(np.float32), out := np.empty(bits.shape, bfloat16))
    commands.calls[0]()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(out.astype(np.float32), x.astype(bfloat16).astype(np.float32))
