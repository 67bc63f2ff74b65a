"""transformers' mixtures of experts, from the files that it writes."""

import architectures
import numpy as np
import pytest
import torch
import transformers
from commands import facts, refusal

from spmd.mesh.process_mesh import parse_mesh
from spmd.train.data.tokens import DEMO_TEXT
from spmd.train.hub.sources import BYTE_LEVEL, find_model
from spmd.train.hub.weights import file_reader
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from spmd.train.trainer import Trainer
from support import cli_json

MESHES = [("ep=2", None), ("ep=2,tp=2", "zero+tp+sp"), ("pp=2,ep=2", None), ("dp=2,tp=2", "fsdp+tp+sp+ep+ep:tp")]
TRAIN = f"--data {DEMO_TEXT} --seq 8 --steps 2 --check --sample-tokens 0"


def saved(name, folder, **changes):
    model, _ = architectures.built(name, vocab_size=259, **{BYTE_LEVEL: True}, **changes)
    for buffer in (x for key, x in model.named_buffers() if "correction" in key):
        buffer.normal_(0, 0.1)
    model.save_pretrained(folder)
    return model


def assert_as_transformers(model, folder, mesh, strategy):
    source, ids = find_model(str(folder), True), torch.randint(259, (4, 9), generator=torch.Generator().manual_seed(0))
    batch = {"ids": ids[:, :-1].int().numpy(), "labels": ids[:, 1:].int().numpy()}
    step, read = TrainStep(source.model, 4, 8, keep_grads=True), file_reader(source.model, source.weights, np.float32)
    trainer = Trainer(step, parallelism(strategy, parse_mesh(mesh)), read)
    before, found = trainer.snapshot(), trainer.step(batch).loss
    assert trainer.check(before, batch) < 1e-4
    model.zero_grad()
    # The balancing loss is that of each micro-batch.
    parts = ids.chunk(max(trainer.definition.micro_batches, 1))
    wanted = sum(model(x[:, :-1], labels=x[:, 1:], shift_labels=x[:, 1:].contiguous()).loss for x in parts) / len(parts)
    wanted.backward()
    assert found == pytest.approx(wanted.item(), rel=1e-5)
    largest = max(x.grad.abs().max() for x in model.parameters())
    for name, x in model.named_parameters():
        np.testing.assert_allclose(trainer.results["grads"][name], x.grad, atol=1e-5 * largest, err_msg=name)
    return trainer.plan


@pytest.mark.parametrize("name", architectures.EXPERTS)
def test_the_loss_and_gradients_are_transformers(name, tmp_path):
    model = saved(name, tmp_path)
    for mesh, strategy in MESHES[1:2] if name == "gpt_oss" else MESHES[: 3 + (name == "qwen3_moe")]:
        plan = assert_as_transformers(model, tmp_path, mesh, strategy)
        assert any(c.kind in ("all_to_all", "exchange") and len(c.shape) == 3 for c in plan.collectives)
    with torch.no_grad():
        for key, x in model.state_dict().items():
            # Every token's first feature is then large, and the routers read that one alone.
            if "embed_tokens" in key:
                x[:, 0] = 20
            elif key.endswith(("gate.weight", "router.weight")):
                x.zero_()[:, 0] = torch.linspace(1, -1, len(x))
    model.save_pretrained(tmp_path)
    choices = []
    experts = model.model.layers[-1].mlp.experts
    experts.register_forward_pre_hook(lambda _, arguments: choices.append(arguments[1]))
    assert_as_transformers(model, tmp_path, *MESHES[name == "gpt_oss"])
    assert choices[0].flatten().bincount().max() == len(choices[0])


def test_a_run_on_mpi_exports_what_transformers_loads(tmp_path):
    model = saved("deepseek_v3", tmp_path / "start")
    line = f"train {tmp_path / 'start'} {TRAIN} --mesh ep=2 --backend torch --export {tmp_path / 'end'}"
    assert cli_json(*line.split())["check"]["ok"]
    trained, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "end", output_loading_info=True)
    assert not any(report.values())
    for (name, old), new in zip(model.state_dict().items(), trained.state_dict().values(), strict=True):
        assert torch.equal(old, new) == ("correction" in name) and torch.allclose(old, new, atol=1e-3), name


def test_a_sweep_has_the_figures_of_its_plans(tmp_path):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 5, "max_position_embeddings": 2048}
    architectures.config_of("deepseek_v3", **sizes).to_json_file(config := tmp_path / "config.json")
    rows = facts(f"sweep {config} --gpus 8 --mesh pp=2,tp=1 --batch 8 --seq 2048 --dtype fp8")["rows"]
    assert {row["ep"] for row in rows} == {1, 2, 4}
    row = next(row for row in rows if row["ep"] == 4)
    plan = facts(row["command"].removeprefix("spmd "))
    assert (row["step_s"], row["peak_bytes"]) == pytest.approx((plan["step_s"], plan["peak_bytes"]), rel=0.06)


def test_ep_needs_experts():
    assert "this one has none" in refusal("plan demo --mesh ep=2")
