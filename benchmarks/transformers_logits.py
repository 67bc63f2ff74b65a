"""Compares our logits with those of transformers: on real weights, on folders that it saved, and on our exports.

    python benchmarks/transformers_logits.py TEXT [MODEL ...]

Each model is compared as it is, and again after `spmd train --export`. Small random models from transformers cover
the Llama family's options, saved in several files. The peer's environment is $PEERS/torch (default ~/peers).
The last line is JSON: each largest difference over the largest logit.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from contest import peer_python

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
BOUND, SEQ = 1e-4, 48
SMALL = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 300}
SMALL |= {"num_attention_heads": 6, "num_key_value_heads": 3, "initializer_range": 0.2, "pad_token_id": None}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
VARIANTS = {
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": SEQ}),
    "qwen2": ("qwen2", {}),
}


def token_ids():
    return np.random.default_rng(0).integers(SMALL["vocab_size"], size=(2, SEQ))


def as_peer(folder, names):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    for name, (family, changes) in VARIANTS.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SMALL, **changes))
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder / name, max_shard_size="50KB")
        (folder / name / "tokenizer.json").touch()
    for number, name in enumerate([*names, *(str(folder / name) for name in VARIANTS)]):
        model, loading = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
        assert not any(loading.values()) or not Path(name).is_dir(), loading
        if name in names:
            assert AutoTokenizer.from_pretrained(name)("Hello world").input_ids
        with torch.no_grad():
            np.save(folder / f"{number}.npy", model.eval()(torch.tensor(token_ids())).logits.numpy())


def our_logits(name):
    """On two ranks, under tp+sp."""
    import spmd
    from spmd.mesh.block import Block
    from spmd.train.hub.sources import find_model
    from spmd.train.hub.weights import file_reader
    from spmd.train.inference import logits
    from spmd.train.strategies import parallelism

    source, parallel = find_model(name, with_weights=True), parallelism("tp+sp", spmd.ProcessMesh(tp=2))
    model, read = source.model, file_reader(source.model, source.weights, np.dtype(np.float32))
    args = {key: read(key, Block.whole(x.shape)) for key, x in model.weights().items()}, token_ids()
    layouts = parallel.layouts(model, {}, (1, 1))
    plan = spmd.plan(lambda params, batch: logits(model, params, batch), *args, mesh=parallel.mesh, layouts=layouts)
    return np.asarray(plan(*args))


def main(text, models):
    python = peer_python("torch")
    with tempfile.TemporaryDirectory() as scratch:
        exports = {f"{model}, exported": str(Path(scratch) / f"export{n}") for n, model in enumerate(models)}
        for model, folder in zip(models, exports.values()):
            train = ["train", model, "--data", text, "--mesh", "tp=2", "--strategy", "tp+sp", "--steps", "2"]
            subprocess.run([sys.executable, "-m", "spmd", *train, "--seq", "32", "--export", folder], check=True)
        names = dict(zip(models, models)) | exports
        subprocess.run([python, __file__, "--peer", scratch, *names.values()], check=True, stdout=subprocess.DEVNULL)
        report = {}
        for number, (label, name) in enumerate((names | {x: str(Path(scratch) / x) for x in VARIANTS}).items()):
            expected = np.load(Path(scratch) / f"{number}.npy")
            report[label] = float(np.abs(our_logits(name) - expected).max() / np.abs(expected).max())
            print(f"{label:48} {report[label]:.1e}", flush=True)
    print(json.dumps({"ok": (ok := max(report.values()) < BOUND), "differences": report}))
    sys.exit(not ok)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--peer":
        as_peer(Path(sys.argv[2]), sys.argv[3:])
    else:
        main(sys.argv[1], sys.argv[2:] or MODELS)
