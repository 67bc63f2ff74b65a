"""Conversations and LoRA, held against transformers and PEFT."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from commands import facts, printed, refusal
from data_files import FORMATS, written
from safetensors.numpy import load_file
from tiny_models import LLAMA, WORDS, write_json, write_model, write_tokenizer

import spmd
from spmd.api.team import Team
from spmd.mesh.block import Block
from spmd.sim.virtual import VirtualCommunicator
from spmd.train.checkpoints.state import newest_whole
from spmd.train.data import chat
from spmd.train.data.packing import Conversations
from spmd.train.data.records import Reading, Record
from spmd.train.data.tokenizer import Tokenizer
from spmd.train.hub.sources import find_model
from spmd.train.inference import logits
from spmd.train.lora import adapted

TEMPLATE = (
    "{% for m in messages %}{{ bos_token if m.role == 'user' else 'e' }} {{ m.content }} {{ eos_token }} {% endfor %}"
    "{{ 'e ' if add_generation_prompt }}"
)
SIZES = {"num_hidden_layers": 3, "num_key_value_heads": 2, "num_attention_heads": 4, "hidden_size": 16}
GPT2 = {"model_type": "gpt2", "n_layer": 3, "n_embd": 8, "n_head": 2, "vocab_size": len(WORDS), "n_positions": 32}
CONFIGS = {
    "llama": LLAMA | SIZES,
    "gpt2": GPT2 | dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0.0),
    "qwen3": LLAMA | SIZES | {"model_type": "qwen3", "head_dim": 4},
}
TRAIN = "train model --data a.jsonl --seq 16 --batch 4 --sample-tokens 0 --virtual"


def talk(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


TALKS = [talk("a", "b c"), talk("d", "a"), talk("b b", "d", "c", "a a"), talk("c", "c d a"), talk("a d", "b")]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(Path("a.jsonl"), [{"messages": messages} for messages in TALKS])


def chat_model(name="llama", template=TEMPLATE):
    folder = write_model(Path("model"), CONFIGS[name])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": template})


def theirs(folder="model"):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    return AutoModelForCausalLM.from_pretrained(folder)


def their_examples(folder, talks):
    """Each record's ids, and whether each token is the assistant's: what its turn adds to the prompt before it."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    for messages in talks:

        def ids(count, prompts=False, messages=messages):
            return tokenizer.apply_chat_template(messages[:count], add_generation_prompt=prompts)["input_ids"]

        counts = np.zeros(len(ids(None)), bool)
        for place in (n for n, x in enumerate(messages) if x["role"] == "assistant"):
            counts[len(ids(place, True)) : len(ids(place + 1))] = True
        yield ids(None), counts.tolist()


def saved_state():
    checkpoint, state = newest_whole(Path("run"), team()), {}
    for path, (_, kind) in checkpoint.index.tensors.items():
        part, _, name = path.partition(".")
        state.setdefault(part, {})[name] = checkpoint.read(path, Block.whole(kind.shape))
    return state


def team():
    return Team(mesh := spmd.ProcessMesh(x=2), VirtualCommunicator(mesh.ranks))


def our_data(model, seq, path="a.jsonl"):
    source = find_model(model, True)
    shared = Tokenizer(source.tokenizer), source.model.vocab, team(), Reading()
    return Conversations([Path(path)], *shared, source.end_token, chat.template_of(source.tokenizer), seq, True)


def our_examples(model, seq):
    for batch in our_data(model, seq).in_order(1, seq):
        starts = np.flatnonzero(batch["positions"][0] == 0)[1:]
        parts = np.split(batch["ids"][0], starts), np.split(np.roll(batch["labels"][0], 1) != -100, starts)
        yield from ((ids.tolist(), counts.tolist()) for ids, counts in zip(*parts) if counts.any())


def test_a_real_template_gives_the_ids_and_the_mask_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    talks = [talk("Hi", "Hello, caf\u00e9 \U0001f600"), [{"role": "system", "content": "Be brief."}, *talk(*"1234")]]
    written(Path("a.jsonl"), [{"messages": messages} for messages in talks])
    assert sorted(our_examples(name, 128)) == sorted(their_examples(name, talks))


@pytest.mark.parametrize(
    ("name", "mesh"),
    [("llama", "cp=2,tp=2"), ("llama", "pp=2,fsdp=2"), ("gpt2", "dp=2,tp=2 --strategy tp+sp"), ("qwen3", "pp=2,tp=2")],
)
def test_packed_records_have_the_loss_that_transformers_gives_them_alone(name, mesh):
    import torch

    chat_model(name)
    model, total, count = theirs(), 0, 0
    for ids, counts in their_examples("model", TALKS):
        labels = torch.where(torch.tensor([counts]), ids := torch.tensor([ids]), -100)
        total, count = total + model(ids, labels=labels).loss.item() * sum(counts), count + sum(counts)
    assert find_model("model", False).model.can_pack() and len(our_data("model", 16)) == 3 * 16
    report = facts(f"{TRAIN} --mesh {mesh} --steps 1 --lr 0 --check --eval-data a.jsonl")
    assert [*report["losses"], report["eval_loss"]] == pytest.approx([total / count] * 2, 1e-5)


def test_an_architecture_whose_tokens_meet_outside_attention_is_not_packed():
    config = CONFIGS["qwen3"] | {"model_type": "lfm2", "layer_types": ["conv", "full_attention", "conv"]}
    write_json(Path("config.json"), config)
    assert not find_model("config.json", False).model.can_pack()


def test_each_format_gives_the_same_losses():
    chat_model()
    pairs = [{"prompt": messages[0]["content"], "completion": messages[1]["content"]} for messages in TALKS]
    kinds = [pairs, [{"messages": x[:2]} for x in TALKS], [{"prompt": x[:1], "completion": x[1:2]} for x in TALKS]]
    paths = (written(Path(name), kinds[number % 3]) for number, name in enumerate(FORMATS))
    losses = [facts(f"{TRAIN.replace('a.jsonl', str(path))} --steps 2")["losses"] for path in paths]
    assert losses == [losses[0]] * len(FORMATS)


def test_cut_records_are_counted():
    chat_model()
    text = printed(f"{TRAIN} --steps 1 --seq 7")
    assert "2 of 5 records are longer than --seq 7, and were cut." in text
    assert "Raise --seq, since 5 are longer" in refusal(f"{TRAIN} --seq 3")


def test_without_a_template_a_completion_follows_its_prompt():
    write_tokenizer(write_model(Path("model")))
    assert "no chat template" in refusal(TRAIN)
    written(Path("a.jsonl"), [{"prompt": "a b", "completion": " c"}])
    assert [*our_examples("model", 8)] == [([3, 4, 5, 2], [False, False, True, True])]


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        (
            "{% if m.role == 'user' %}U{% else %}A{% generation %}{{ m.content }}{% endgeneration %}{% endif %};",
            "bb|dd",
        ),
        # As Qwen3's, which writes the last turn differently.
        ("{{ m.role[0] }}:{{ '<t>' if loop.last and m.role != 'user' }}{{ m.content }};", "bb;|<t>dd;"),
    ],
)
def test_the_assistants_turns_are_found(body, wanted):
    source = f"{{% for m in messages %}}{body}{{% endfor %}}{{{{ 'a:' if add_generation_prompt }}}}"
    text, spans = chat.ChatTemplate(source, {}, "").spans(Record("", {"messages": talk("aa", "bb", "cc", "dd")}))
    assert "|".join(text[start:end] for start, end in spans) == wanted


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{{ 'a' * 10**12 }}", "too large"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "runs for over"),
        ("{{ raise_exception('Roles must alternate') }}", "fails on a.jsonl, line 1 .*Roles must alternate"),
        ("{% if %}", "TemplateSyntaxError"),
    ],
)
def test_a_template_stays_in_its_sandbox(template, message, monkeypatch):
    monkeypatch.setattr(chat, "MAX_SECONDS", 0.2)
    chat_model(template=template)
    with pytest.raises(spmd.Error, match=message):
        our_data("model", 16)


def test_memory_does_not_grow_with_the_conversations():
    chat_model()
    peaks = []
    for count in (10, 250, 2500):
        written(Path("a.parquet"), [{"messages": talk("a " * 30 + " " * 500, "b")}] * count)
        tracemalloc.start()
        assert our_data("model", 64, "a.parquet").records == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 1e6


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", "--mesh pp=2,tp=2 --strategy tp+sp"),
        ("llama", "--mesh fsdp=2,cp=2 --lora-targets q_proj,*.1.mlp.down_proj --lora-alpha 3"),
        ("gpt2", "--mesh zero=2,tp=2 --accumulate 2 --recompute full"),
        ("qwen3", "--mesh x=2 --auto"),
    ],
)
def test_peft_loads_the_adapter_and_gives_our_logits(name, options):
    import torch
    from peft import PeftModel

    chat_model(name)
    line = f"{TRAIN} {options} --lora 2 --steps 2 --lr 0.05"
    assert facts(f"{line} --check --save run --export adapter")["check"]["ok"]
    printed(f"{line} --resume run --export merged --merge")
    state, config = saved_state(), json.loads(Path("adapter/adapter_config.json").read_text())
    assert all(".lora_" in key for key in state["first"])
    model = adapted(find_model("model", True).model, 2, config["lora_alpha"], config["target_modules"])
    ids = torch.randint(len(WORDS), (2, 8))
    ours = logits(model, state["params"], ids.numpy())
    assert np.abs(ours - theirs()(ids).logits.detach().numpy()).max() > 0.01
    for tuned in (PeftModel.from_pretrained(theirs(), "adapter"), theirs("merged")):
        np.testing.assert_allclose(tuned(ids).logits.detach(), ours, atol=1e-4)


def test_frozen_weights_are_half_precision_and_have_no_moments():
    chat_model()
    printed(f"{TRAIN} --lora 2 --steps 1 --dtype bfloat16 --save run --export adapter")
    state = saved_state()
    assert {x.dtype.name for x in state["params"].values()} == {"bfloat16"}
    assert state["master"].keys() == state["second"].keys() == {key for key in state["params"] if ".lora_" in key}
    assert {x.dtype.name for x in load_file("adapter/adapter_model.safetensors").values()} == {"float32"}
    assert "was trained with --lora 2" in refusal(f"{TRAIN} --lora 4 --resume run")


def test_the_sweep_prices_adapters_as_the_plan_does():
    line = "llama3-8b --batch 8 --seq 512 --cluster h100 --lora 16"
    row = facts(f"sweep {line} --gpus 2 --top 1")["rows"][0]
    made = facts(row["command"].removeprefix("spmd "))
    assert "--lora 16" in row["command"] and made["peak_bytes"] < 40e9
    assert (row["step_s"], row["peak_bytes"]) == pytest.approx((made["step_s"], made["peak_bytes"]), 0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--lora 2 --lora-targets qproj", "names no linear module of the layers. They have attn.c_attn"),
        ("--lora-alpha 2", "Give their rank"),
        ("--lora 2 --export out", "Add --merge"),
        ("--merge --export out", "this run has none"),
    ],
)
def test_mistakes_with_adapters_are_refused(options, message):
    assert message in refusal(f"train demo {options}")
