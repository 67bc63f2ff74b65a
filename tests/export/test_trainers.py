"""Exports to Megatron-LM and torchtitan. `tests/peers/test_trainers.py` loads them in the trainers themselves."""

import ast
import json
import re
import subprocess

import pytest
from commands import facts, printed, refusal

from spmd.train.defaults import PRESETS

LLAMA = "llama3-8b --cluster h100 --batch 64 --seq 4096"


def flags(line):
    """Each of Megatron-LM's flags, with its values."""
    words = " ".join(facts(f"export {line} --to megatron")["arguments"])
    return dict(x.strip().partition(" ")[::2] for x in words.split("--")[1:])


def config(folder, **values):
    (path := folder / "config.json").write_text(json.dumps(values))
    return path


def test_megatron_gets_the_degrees_the_batches_and_the_model():
    given = flags(f"{LLAMA} --mesh pp=2,dp=4,cp=2,tp=4 --strategy zero+tp+sp --accumulate 8 --recompute full")
    expected = {"pipeline-model-parallel-size": "2", "context-parallel-size": "2", "tensor-model-parallel-size": "4"}
    expected |= {"micro-batch-size": "2", "global-batch-size": "64", "seq-length": "4096"}
    expected |= {"sequence-parallel": "", "use-distributed-optimizer": "", "bf16": "", "recompute-method": "uniform"}
    expected |= {"num-layers": "32", "num-query-groups": "8", "rotary-base": "500000", "rope-scaling-factor": "8.0"}
    assert expected.items() <= given.items()
    assert not {"use-megatron-fsdp", "num-experts", "use-tp-pp-dp-mapping"} & given.keys()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--mesh dp=2,fsdp=8 --strategy hsdp", {"num-distributed-optimizer-instances": "2", "use-megatron-fsdp": ""}),
        ("--mesh zero=2,fsdp=8", {"outer-dp-sharding-strategy": "optim"}),
        ("--mesh dp=4,pp=4,tp=2", {"use-tp-pp-dp-mapping": ""}),
        ("--mesh pp=2 --recompute alternate", {"recompute-method": "block", "recompute-num-layers": "8"}),
        ("--mesh pp=3 --stage-layers 0,32,0", {"pipeline-model-parallel-layout": "E|t*32|L"}),
        ("--mesh pp=7 --interleave 2 --accumulate 16", {"microbatch-group-size-per-virtual-pipeline-stage": "8"}),
        ("--mesh dp=8 --dtype fp8 --dropout 0.1", {"fp8-format": "hybrid", "bf16": "", "attention-dropout": "0.1"}),
    ],
)
def test_each_option_reaches_megatron(options, expected):
    assert expected.items() <= flags(f"{LLAMA} --accumulate 4 {options}").items()


@pytest.mark.parametrize(("strategy", "ep", "expert_tp"), [("tp+sp", "4", "2"), ("tp+sp+ep:tp", "8", "1")])
def test_experts_take_the_ranks_of_their_axes(strategy, ep, expert_tp):
    given = flags(f"deepseek-v3 --mesh dp=2,ep=4,tp=2 --strategy {strategy} --batch 16 --cluster h100")
    assert (given["expert-model-parallel-size"], given["expert-tensor-parallel-size"]) == (ep, expert_tp)
    assert (given["micro-batch-size"], given["moe-layer-freq"], given["kv-lora-rank"]) == ("2", "[0]*3+[1]*58", "512")


def test_torchtitan_gets_a_recipe_with_the_flavor_and_the_degrees(tmp_path):
    options = f"--mesh pp=2,dp=2,fsdp=4,tp=2 --strategy hsdp+tp+sp --accumulate 4 --out {tmp_path / 'run.py'}"
    printed(f"export {LLAMA} --to torchtitan {options}")
    calls = [x for x in ast.walk(ast.parse((tmp_path / "run.py").read_text())) if isinstance(x, ast.Call)]
    given = {x.arg: ast.unparse(x.value) for call in calls for x in call.keywords}
    expected = {"data_parallel_replicate_degree": "2", "data_parallel_shard_degree": "4", "num_pp_microbatches": "4"}
    expected |= {"num_tokens_per_microbatch_per_dp_rank": "8192", "num_tokens_per_train_step": str(64 * 4096)}
    assert expected.items() <= given.items()
    assert given["activation_remat"] == "None"
    assert [x.args[0].value for x in calls if ast.unparse(x.func) == "build_model_config"] == ["8B"]


def test_what_will_differ_from_the_plan_is_said(tmp_path):
    other = config(tmp_path, **PRESETS["llama3-8b"] | {"rope_theta": 1e4})
    assert "rope_theta=500000" in printed(f"export {other} --to torchtitan --mesh fsdp=4 --dtype bfloat16")
    assert "padded from 50257 to 50260" in printed(
        f"export {config(tmp_path, model_type='gpt2')} --to megatron --mesh tp=4"
    )
    assert "another order" in printed(f"export {LLAMA} --to megatron --mesh tp=2,dp=4")
    assert not facts(f"export {LLAMA} --to megatron --mesh dp=4,tp=2")["notes"]


def test_the_printed_cuts_are_even_and_can_be_planned(tmp_path):
    model = config(tmp_path, model_type="gpt2", n_layer=4, n_embd=8, n_head=2, vocab_size=16, n_positions=8)
    (cuts,) = re.findall(r"--stage-layers (\S+)", printed(f"export {model} --to megatron --mesh pp=3"))
    assert cuts == "1,2,1"
    assert "stage" in printed(f"plan {model} --mesh pp=3 --stage-layers {cuts}")


def test_bash_reads_the_arguments_that_json_lists_and_runs_no_text_of_the_user(tmp_path):
    profile = tmp_path / "x\necho run $(echo run).json"
    profile.write_text(json.dumps({"base": "h100"}))
    made = facts(f"export demo --to megatron --mesh tp=2,dp=2,pp=2 --cluster '{profile}' --out {tmp_path / 'run.sh'}")
    assert "echo run" in made["text"]
    script = 'source run.sh; printf "%s\\n" "${MEGATRON_ARGS[@]}"'
    assert subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True).splitlines() == made["arguments"]


def test_a_row_of_a_sweep_is_exported():
    text = printed("sweep demo --gpus 2 --batch 8 --mesh tp=2 --top 1 --export 1 -- --to megatron")
    assert "--tensor-model-parallel-size 2\n  --sequence-parallel" in text


@pytest.mark.parametrize("trainer", ["megatron", "torchtitan"])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--mesh dp=2 --auto", "cannot take --auto"),
        ("--mesh dp=2 --strategy auto", "cannot take --auto"),
        ("--mesh dp=2 --for torch", "cannot take --for"),
        ("--mesh dp=2 --freeze lm_head.*", "cannot take --freeze"),
        ("--mesh dp=2 --no-fuse", "cannot take --no-fuse"),
        ("", "needs a mesh"),
        ("--mesh dp=3", "multiple of 3"),
        ("--mesh tp=16", "8 key heads"),
        ("--mesh sp=2,tp=2", "tp+sp"),
        ("--mesh ep=2", "this one has none"),
        ("--mesh fsdp=2,cp=2 --seq 4094", "4094 tokens into 4"),
        ("--mesh tp=8,fsdp=8", "tp groups would span 1 nodes, not 8. Give --mesh fsdp=8,tp=8"),
        ("--mesh fsdp=8,dp=8", "Give --mesh dp=8,fsdp=8"),
        ("--mesh pp=2 --stage-layers 16,15", "Give the model's 32"),
        ("--mesh pp=3 --interleave 2 --accumulate 16", "5 unequal groups"),
        ("--mesh dp=2 --dtype float64", "float64"),
    ],
)
def test_what_neither_trainer_can_express_is_refused(tmp_path, trainer, options, words):
    assert words in refusal(f"export {LLAMA} --to {trainer} {options} --out {tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("examples/mlp.py:mlp --to megatron --mesh dp=2", "cannot take a function"),
        ("demo --to megatrn --mesh dp=2", "megatron"),
        (f"{LLAMA} --to megatron --mesh dp=2 --recompute selective", "--recompute none, alternate or full"),
        (f"{LLAMA} --to megatron --mesh pp=2 --stage-layers 12,20 --recompute alternate", "equal and even"),
        (f"{LLAMA} --to megatron --mesh pp=2,fsdp=2", "Use zero"),
        ("mixtral-8x7b --to megatron --mesh ep=2,tp=2", "Add tp+sp"),
        ("mixtral-8x7b --to megatron --mesh ep=2,cp=8 --cluster h100", "ep:cp"),
        ("gpt-oss-120b --to megatron --mesh ep=2,tp=2 --strategy tp+sp", "ep:tp"),
        (f"{LLAMA} --to torchtitan --mesh dp=2 --strategy zero", "Use fsdp"),
        (f"{LLAMA} --to torchtitan --mesh dp=2,cp=2", "Add fsdp"),
        (f"{LLAMA} --to torchtitan --mesh pp=4 --accumulate 2", "at least 4"),
        (f"{LLAMA} --to torchtitan --mesh dp=2 --recompute alternate", "every other layer"),
        (f"{LLAMA} --to torchtitan --mesh dp=2 --dtype fp8", "MXFP8"),
        (f"{LLAMA} --to torchtitan --mesh dp=2 --dropout 0.1", "--dropout 0"),
        ("mixtral-8x7b --to torchtitan --mesh dp=2", "none of llama3, qwen3, deepseek_v3, gpt_oss"),
        ("qwen3-30b-a3b --to torchtitan --mesh fsdp=2,tp=2 --dtype bfloat16", "ep:tp"),
    ],
)
def test_what_one_trainer_lacks_is_refused_with_the_way_out(line, words):
    assert words in refusal(f"export {line}")


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"model_type": "deepseek_v3", "q_lora_rank": None}, "q_lora_rank"),
        ({"model_type": "gemma"}, "this is a gemma"),
        ({"model_type": "llama", "hidden_act": "gelu"}, "--to torch"),
        ({"model_type": "llama", "mlp_bias": True}, "attention_bias and mlp_bias"),
        ({"model_type": "llama", "rope_theta": 100.5}, "rope_theta=100.5"),
        ({"model_type": "gpt2", "embd_pdrop": 0.0}, "one --dropout"),
        ({"model_type": "mixtral", "sliding_window": 16}, "sliding_window"),
    ],
)
def test_an_architecture_is_never_changed_to_suit_megatron(tmp_path, values, words):
    assert words in refusal(f"export {config(tmp_path, **values)} --to megatron --mesh dp=2")
