"""For the same folder and text, the tokens, the loss and the gradients are those of transformers."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from commands import facts, printed, refusal
from safetensors.numpy import load_file, save_file
from tiny_models import LLAMA, TEXT, WORDS, write_json, write_model
from tokenizers import normalizers, pre_tokenizers, processors

from spmd.train.data.tokens import DEMO_TEXT
from spmd.train.hub.sources import find_model

NO_DROPOUT = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0.0)
GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": len(WORDS), "n_positions": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ODD_TEXT = "It's  12345 cafe\u0301s,\n\n\t<s> <x><pad> y</s>\u4e2d\u6587\u3002 <|endoftext|>The  END <x> .\n"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)


def their_model(folder="model"):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)


def their_tokens(text, folder="model"):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)(text).input_ids


def their_loss(model, ids):
    import torch

    return model(ids := torch.tensor([ids]), labels=ids).loss


def made_by_transformers(config):
    """The folder keeps the config as it is given, with the keys that it leaves out."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = write_model(Path("model"))
    write_json(folder / "config.json", config)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    model.save_pretrained(folder)
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    if config["model_type"] == "qwen2":
        # Transformers builds a BPE for this type, and gives it an end token.
        words = {word.replace("<unk>", "<|endoftext|>"): number for number, word in enumerate(WORDS)}
        tokenizers.Tokenizer(tokenizers.models.BPE(words, [])).save("model/tokenizer.json")
    return folder


def assert_trains_alike(more=""):
    """With this large an epsilon, Adam's first step is the gradient."""
    ids, model = their_tokens(f"{TEXT}\n"), their_model()
    (loss := their_loss(model, ids)).backward()
    run = f"--batch 1 --seq {len(ids) - 1} --dtype float64 --lr 1e9 --epsilon 1e9 --weight-decay 0 --clip 0"
    report = facts(f"train model --data text.txt {run} --steps 1 --sample-tokens 0 --export out {more}")
    assert report["losses"] == pytest.approx([loss.item()], rel=1e-5)
    before, after = dict(model.named_parameters()), dict(their_model("out").named_parameters())
    assert before.keys() == after.keys()
    for name, x in before.items():
        np.testing.assert_allclose((x - after[name]).detach(), x.grad, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "config",
    [
        LLAMA | {"pad_token_id": 3},
        LLAMA | {"pad_token_id": -1, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        LLAMA | {"model_type": "mistral", "num_key_value_heads": 1, "attention_bias": True, "head_dim": 6},
        LLAMA | {"model_type": "qwen2", "num_attention_heads": 64, "hidden_size": 128, "pad_token_id": 4},
        LLAMA | {"rope_scaling": LLAMA3, "max_position_embeddings": 32, "rope_theta": 50.0},
        LLAMA
        | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 99}, "original_max_position_embeddings": 8},
        LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 20.0}, "rope_theta": 5.0},
        GPT2 | NO_DROPOUT | {"num_attention_heads": 4, "tie_word_embeddings": False, "pad_token_id": 3},
    ],
    ids=["pad", "tied-pad", "mistral", "qwen2", "llama3", "llama3-context", "linear", "gpt2-alias"],
)
def test_the_loss_and_the_gradients_are_those_of_transformers(config):
    made_by_transformers(config)
    assert_trains_alike()


@pytest.mark.parametrize("mesh", ["tp=2 --strategy tp+sp", "dp=2 --strategy fsdp", "pp=2"])
def test_the_pad_row_gets_no_gradient_on_any_mesh(mesh):
    made_by_transformers(LLAMA | {"pad_token_id": 3, "num_hidden_layers": 2})
    assert_trains_alike(f"--virtual --mesh {mesh}")


@pytest.mark.parametrize("config", [LLAMA | {"tie_word_embeddings": True}, GPT2 | NO_DROPOUT], ids=["llama", "gpt2"])
@pytest.mark.parametrize("head", ["own", "equal", "alone"])
def test_a_tied_config_with_a_head_in_the_file_is_read_as_by_transformers(config, head):
    tensors = load_file(file := made_by_transformers(config) / "model.safetensors")
    name = next(name for name in tensors if re.search("wte|embed_tokens", name))
    tensors["lm_head.weight"] = tensors.pop(name) if head == "alone" else tensors[name] * (-2 if head == "own" else 1)
    save_file(tensors, file, {"format": "pt"})
    assert_trains_alike("--save run")
    assert facts("train model --data text.txt --resume run --steps 1 --sample-tokens 0")["first_step"] == 2


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mistral", "qwen2"])
def test_keys_that_are_left_out_have_the_defaults_of_transformers(model_type):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    write_json(Path("config.json"), {"model_type": model_type})
    ours, config = find_model("config.json", False).model, AutoConfig.for_model(model_type)
    config.save_pretrained("full")
    assert ours == find_model("full/config.json", False).model
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(config)
    assert {name: x.shape for name, x in ours.weights().items()} == {n: x.shape for n, x in theirs.named_parameters()}


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": False},
        {"layer_types": ["sliding_attention"]},
        {"per_layer_config": {"0": {"rms_norm_eps": 1.0}}},
        {"transformers_weights": "other.safetensors"},
        {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
        {"pad_token_id": 99},
        {"eos_token_id": "2"},
        {"attention_dropout": 1.5},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(changes, monkeypatch):
    """Without transformers, which would take some of these."""
    monkeypatch.setitem(sys.modules, "transformers", None)
    write_json(Path("config.json"), LLAMA | changes)
    assert next(iter(changes)) in refusal("plan config.json --mesh dp=1")


@pytest.mark.parametrize("key", [*NO_DROPOUT, None])
def test_each_dropout_of_the_config_falls_where_it_does_in_transformers(key):
    """The masks differ, so the distributions of the loss are compared."""
    import torch

    made_by_transformers(GPT2 | (NO_DROPOUT | {key: 0.5} if key else {}))
    ids, model = their_tokens(TEXT), their_model().train()
    run = f"train model --data text.txt --batch 1 --seq {len(ids) - 1} --lr 0 --sample-tokens 0"
    with torch.no_grad():
        logits = model(rows := torch.tensor([ids] * 400)).logits[:, :-1].transpose(1, 2)
        theirs = torch.nn.functional.cross_entropy(logits, rows[:, 1:], reduction="none").mean(1).numpy()
        plain = their_loss(model.eval(), ids).item()
    ours = np.array(facts(f"{run} --steps 400")["losses"])
    assert abs(ours.mean() - theirs.mean()) < 4 * theirs.std() * (2 / 400) ** 0.5
    assert ours.std() == pytest.approx(theirs.std(), rel=0.2)
    assert facts(f"{run} --steps 1 --dropout 0")["losses"] == pytest.approx([plain], rel=1e-5)


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(
    "config", [LLAMA, {k: x for k, x in LLAMA.items() if k != "eos_token_id"}], ids=["eos", "default"]
)
def test_a_record_has_its_special_tokens_and_one_end_token(config, template):
    write_model(Path("model"), config, template)
    Path("data.jsonl").write_text('{"text": "a a"}\n' * 2)
    report = facts("train model --data data.jsonl --batch 1 --seq 7 --steps 1 --prompt b --sample-tokens 1")
    ids = [WORDS.index(word) for word in ["<s>", "a", "a", "</s>"] * 2]
    assert report["losses"] == pytest.approx([their_loss(their_model(), ids).item()], rel=1e-5)
    assert report["sample"].startswith("<s> b ")


def trained_tokenizer(style):
    """A BPE of the three common styles, with truncation and padding stored in it."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    if style == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif style == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=WORDS[:3], show_progress=False)
    tokenizer.train_from_iterator([*DEMO_TEXT.read_text().split(". "), ODD_TEXT], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=7, pad_token="<pad>")
    return tokenizer


@pytest.mark.parametrize("style", ["bytes", "prepend"])
def test_a_long_text_has_the_tokens_of_the_whole(style):
    folder = write_model(Path("model"), LLAMA | {"vocab_size": 320})
    trained_tokenizer(style).save(str(folder / "tokenizer.json"))
    text = " ".join(np.random.default_rng(0).choice(DEMO_TEXT.read_text().split(), 130_000)) + "\n"
    Path("text.txt").write_text(text)
    assert len(text) > 600_000
    output = printed("train model --data text.txt --seq 4 --steps 1 --sample-tokens 0")
    assert f"on {len(their_tokens(text)):,} tokens" in output


ADDED = {"content": "<x>", "lstrip": True, "rstrip": True, "normalized": False, "special": False}


@pytest.mark.parametrize("style", ["bytes", "metaspace", "prepend"])
@pytest.mark.parametrize(
    ("model_type", "files"),
    [
        *((model_type, {}) for model_type in ("gpt2", "llama", "mistral", "qwen2")),
        ("gpt2", {"tokenizer_config": {"add_prefix_space": True, "pad_token": "<pad>", "add_bos_token": False}}),
        ("gpt2", {"tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": True}}),
        ("llama", {"tokenizer_config": {"tokenizer_class": "LlamaTokenizerFast", "add_eos_token": True}}),
        ("llama", {"tokenizer_config": {"tokenizer_class": "LlamaTokenizer", "legacy": True}}),
        ("llama", {"tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": {"300": ADDED}}}),
        ("llama", {"tokenizer_config": {"tokenizer_class": "GPTNeoXTokenizer"}}),
        ("llama", {"special_tokens_map": {"sep_token": ADDED}, "added_tokens": {"<pad>": 300}}),
        ("mistral", {"tokenizer_config": {"tokenizer_class": "LlamaTokenizer", "additional_special_tokens": ["<x>"]}}),
        ("qwen2", {"tokenizer_config": {"tokenizer_class": "LlamaTokenizer", "image_token": "<x>"}}),
    ],
)
def test_the_tokens_are_those_of_transformers_wherever_a_text_is_cut(monkeypatch, style, model_type, files):
    from spmd.train.data import tokenizer

    write_json(Path("config.json"), {"model_type": model_type})
    trained_tokenizer(style).save("tokenizer.json")
    for name, content in files.items():
        write_json(Path(f"{name}.json"), content)
    monkeypatch.setattr(tokenizer, "PIECE", 200)
    text = ODD_TEXT.join(DEMO_TEXT.read_text().split(". ")) + "a" * 2000
    assert tokenizer.Tokenizer(find_model("config.json", True).tokenizer).encode(text).tolist() == their_tokens(
        text, "."
    )


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_tokenizer_gives_the_tokens_of_transformers_and_all_its_files_go_along(name):
    from spmd.train.data.tokenizer import Tokenizer
    from spmd.train.hub.companions import companions

    files, text = find_model(name, True).tokenizer, ODD_TEXT + DEMO_TEXT.read_text()
    assert Tokenizer(files).encode(text).tolist() == their_tokens(text, files.path.parent)
    along, left_out = companions(files)
    assert ({"merges.txt", "vocab.json", "tokenizer_config.json"} - along.keys(), left_out) == (set(), [])


def test_a_tokenizer_of_words_beside_a_gpt2_config_keeps_its_words_and_is_exported_so():
    write_model(Path("model"), GPT2, "<s> $A")
    output = printed("train model --data text.txt --batch 1 --seq 4 --steps 1 --sample-tokens 0 --export out")
    ids = [1, *map(WORDS.index, TEXT.split())]
    assert (f"on {len(ids)} tokens" in output, their_tokens(TEXT, "out")) == (True, ids)
    assert json.loads(Path("out/config.json").read_text())["tie_word_embeddings"]
