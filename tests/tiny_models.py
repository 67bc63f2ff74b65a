"""Small Hugging Face folders, made without transformers."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from spmd.train.hub.sources import find_model

WORDS = ["<unk>", "<s>", "</s>", "a", "b", "c", "d", "e"]
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 6,
    "num_attention_heads": 2,
    "vocab_size": len(WORDS),
    "eos_token_id": 2,
}
TEXT = "a b c d e a a c b e d d a e c b b a"
RECORDS = "".join(json.dumps({"text": TEXT[start : start + 9]}) + "\n" for start in range(0, 24, 2))
QUICK = "--batch 1 --seq 4 --sample-tokens 0"


def write_json(path, content):
    path.write_text(json.dumps(content))


def write_tokenizer(folder, template=None, words=WORDS):
    """One token for each word."""
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))


def write_model(folder, config=LLAMA, template=None):
    folder.mkdir(parents=True)
    write_json(folder / "config.json", config)
    rng, weights = np.random.default_rng(0), find_model(str(folder / "config.json"), False).model.weights()
    tensors = {name: rng.normal(x.mean, 0.3, x.shape).astype("float32") for name, x in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder, template)
    return folder


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
