"""Compares the first loss and every gradient of a sharded GPT-2 with Hugging Face transformers.

    python benchmarks/transformers_gpt2.py MODEL TEXT [--mesh tp=2]

Transformers runs from $PEERS/torch (by default ~/peers/torch), in float32 and in float64. Errors are the
largest difference over the largest magnitude. Its own float32 run against its float64 run shows how much of
a difference is rounding.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from contest import peer_python


def in_transformers(name, folder):
    import torch
    from transformers import AutoModelForCausalLM

    batch = {key: torch.from_numpy(x).long() for key, x in np.load(folder / "batch.npz").items()}
    for dtype in ("float32", "float64"):
        model = AutoModelForCausalLM.from_pretrained(name).to(getattr(torch, dtype)).eval()
        loss = torch.nn.functional.cross_entropy(model(batch["ids"]).logits.flatten(0, 1), batch["labels"].flatten())
        loss.backward()
        grads = {key: parameter.grad.numpy() for key, parameter in model.named_parameters()}
        np.savez(folder / dtype, loss=loss.detach().numpy(), **grads)


def in_spmd(name, text, mesh):
    from spmd.mesh.process_mesh import parse_mesh
    from spmd.train.data.tokenizer import Tokenizer
    from spmd.train.hub.sources import find_model
    from spmd.train.hub.weights import file_reader
    from spmd.train.step import TrainStep
    from spmd.train.strategies import parallelism
    from spmd.train.trainer import Trainer

    source = find_model(name, with_weights=True)
    tokens = np.asarray(Tokenizer(source.tokenizer).encode(text.read_text()), np.int32)[: 4 * 129].reshape(4, 129)
    batch = {"ids": tokens[:, :-1], "labels": tokens[:, 1:]}
    read = file_reader(source.model, source.weights, np.dtype("float32"))
    trainer = Trainer(TrainStep(source.model, 4, 128, keep_grads=True), parallelism("tp+sp", parse_mesh(mesh)), read)
    loss = np.float32(trainer.step(batch).loss)
    return batch, {"loss": loss} | {key: np.asarray(x) for key, x in trainer.results["grads"].items()}


def errors(actual, expected):
    found = {key: float(np.abs(actual[key] - x).max() / np.abs(x).max()) for key, x in expected.items()}
    return {"loss": found.pop("loss"), "worst_gradient": max(found.values()), "gradients": len(found)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--mesh", default="tp=2")
    parser.add_argument("--peer-folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer_folder:
        return in_transformers(args.model, args.peer_folder)
    batch, ours = in_spmd(args.model, args.text, args.mesh)
    python = peer_python("torch")
    with tempfile.TemporaryDirectory() as name:
        np.savez((folder := Path(name)) / "batch", **batch)
        subprocess.run([python, __file__, args.model, args.text, "--peer-folder", folder], check=True)
        single, double = (dict(np.load(folder / f"{dtype}.npz")) for dtype in ("float32", "float64"))
    report = {"against_float32": errors(ours, single), "against_float64": errors(ours, double)}
    print(json.dumps({"loss": float(ours["loss"]), **report, "transformers_own_rounding": errors(single, double)}))


if __name__ == "__main__":
    main()
