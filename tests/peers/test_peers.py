"""Exports, applied in the frameworks themselves. `make test-peers` installs each in an environment of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from spmd.mesh.notation import parse_layout
from spmd.mesh.process_mesh import parse_mesh
from support import ROOT, cli_json

PEERS = Path(os.environ.get("SPMD_PEERS", ROOT / ".venv" / "peers")).absolute()
SIZES = {"num_hidden_layers": 2, "max_position_embeddings": 64, "vocab_size": 512}
CONFIGS = {
    "llama": {
        "hidden_size": 256,
        "intermediate_size": 704,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        **SIZES,
    },
    # Biases, a tied head, and sizes that no axis divides.
    "qwen2": {"hidden_size": 144, "intermediate_size": 203, "num_attention_heads": 9, "num_key_value_heads": 3, **SIZES}
    | {"vocab_size": 515, "num_hidden_layers": 1, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 128, "n_head": 4, "n_layer": 1, "vocab_size": 515, "n_positions": 64},
}
TORCH = {
    2: [("llama", "--mesh x=2 --for torch --seq 16"), ("llama", "--mesh x=2 --for torch --batch 64 --seq 32")],
    4: [
        ("llama", "--mesh dp=2,tp=2 --for torch --batch 16 --seq 32"),
        ("llama", "--mesh fsdp=2,tp=2 --strategy fsdp+tp+sp --seq 16"),
        ("llama", "--mesh dp=2,tp=2 --strategy zero+tp --seq 16"),
        ("qwen2", "--mesh a=2,b=2 --for torch --batch 3 --seq 15"),
        ("gpt2", "--mesh a=2,b=2 --for torch --batch 2 --seq 16"),
    ],
}


def export(folder, model, options, framework):
    """Returns the folder of the model's config, the export's file, and its contents."""
    (config := folder / model).mkdir(exist_ok=True)
    (config / "config.json").write_text(json.dumps({"model_type": model, **CONFIGS[model]}))
    out = folder / f"{len(list(folder.iterdir()))}.json"
    return config, out, cli_json("export", config, "--to", framework, "--out", out, *options.split())


def run_in(peer, *args, **environment):
    environment |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    # The PyTorch helper plans, so it runs beside the whole of spmd.
    line = [sys.executable if peer == "torch" else PEERS / peer / "bin" / "python", *map(str, args)]
    done = subprocess.run(line, env=os.environ | environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout.splitlines()[-1])


def our_blocks(entry, mesh="dp=2,tp=2"):
    layout = parse_layout(entry["layout"], grid := parse_mesh(mesh), tuple(entry["shape"]))
    return [[[x.start, x.stop] for (x,) in layout.block(rank).dims] for rank in grid.ranks]


def entries(content):
    return content["parameters"] | content["optimizer"] | content["inputs"] | content["activations"]


@pytest.mark.parametrize("ranks", TORCH)
def test_dtensor_gives_the_unsharded_loss_and_gradients_of_transformers_models(tmp_path, ranks):
    cases = [export(tmp_path, *case, "torch") for case in TORCH[ranks]]
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks
    results = run_in("torch", *launch, Path(__file__).parent / "in_torch.py", *(x for case in cases for x in case[:2]))
    for (_, _, content), result in zip(cases, results, strict=True):
        print(f"largest relative difference {result['error']:.1e}")
        assert result["error"] < 1e-4
        assert result["placements"] == {name: entries(content)[name]["placements"] for name in result["placements"]}
        for kind in ("parameters", "optimizer"):
            assert content[kind].keys() & result["placements"].keys()
        assert any("Shard" in str(placements) for placements in result["placements"].values())


def test_jax_gives_the_same_result_on_four_devices_which_hold_our_blocks(tmp_path):
    config, out, content = export(tmp_path, "llama", "--mesh dp=2,tp=2 --for jax --batch 16 --seq 32", "jax")
    mlp = cli_json("export", "examples/mlp.py:mlp", "--for", "jax", "--mesh", "dp=2,tp=2", "--out", tmp_path / "mlp")
    script = Path(__file__).parent / "in_jax.py"
    result = run_in("jax", script, config / "config.json", out, tmp_path / "mlp", JAX_NUM_CPU_DEVICES="4")
    print(f"largest relative difference {result['error']:.1e}")
    assert result["error"] < 1e-5
    assert result["blocks"] == {name: our_blocks(entry) for name, entry in content["parameters"].items()}
    assert result["out"] == our_blocks(mlp["outputs"]["out"])


def test_paddle_accepts_the_placements_and_its_ranks_hold_our_blocks(tmp_path):
    _, out, content = export(tmp_path, "llama", "--mesh dp=2,tp=2 --for paddle --seq 16", "paddle")
    # Whatever the search picks, two axes on one dim are tried in both orders.
    for order, layout in ((0, "dp+tp"), (1, "tp+dp")):
        placements = [f"Shard(0, shard_order={order})", f"Shard(0, shard_order={1 - order})"]
        content["inputs"][layout] = {"shape": [8], "layout": layout, "placements": placements}
    out.write_text(json.dumps(content))
    result = run_in("paddle", Path(__file__).parent / "in_paddle.py", out)
    assert result == {name: our_blocks(entry) for name, entry in entries(content).items()}
