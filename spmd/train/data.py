"""Text as batches of tokens."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array
from spmd.train.files import read_text
from spmd.train.sources import hub_library

DEMO_TEXT = Path(__file__).with_name("demo.txt")


def read_tokens(path: Path, tokenizer: Path | None, vocab: int) -> Array:
    # Blank lines around the text depend on the editor, and must not change the batches.
    text = read_text(path).strip() + "\n"
    if tokenizer is None:
        tokens = np.frombuffer(text.encode(), np.uint8).astype(np.int32)
    else:
        library, description = hub_library("tokenizers"), read_text(tokenizer)
        try:
            encoder = library.Tokenizer.from_str(description)
        except Exception as error:
            raise Error(f"Cannot read the tokenizer {tokenizer} ({error}). Fetch or save it again.") from None
        encoder.no_truncation()
        encoder.no_padding()
        tokens = np.array(encoder.encode(text, add_special_tokens=False).ids, np.int32)
    if tokens.max(initial=0) >= vocab:
        raise Error(
            f"{path} gives token id {tokens.max()}, past the model's vocabulary of {vocab}. "
            "Use the model's own tokenizer, or a larger vocab_size."
        )
    return tokens


class Batches:
    """The text in windows of `seq` tokens, shuffled anew for each pass. A batch depends only on its step."""

    def __init__(self, tokens: Array, batch: int, seq: int, seed: int) -> None:
        self.tokens, self.batch, self.seq, self.seed = tokens, batch, seq, seed
        self.windows = (len(tokens) - 1) // seq
        if self.windows < batch:
            raise Error(
                f"The text has {len(tokens)} tokens, but one batch of {batch} x {seq} needs {batch * seq + 1}. "
                "Give a longer text, or a smaller --batch or --seq."
            )

    def __getitem__(self, step: int) -> dict[str, Array]:
        epoch, number = divmod(step, self.windows // self.batch)
        order = np.random.default_rng([self.seed, epoch]).permutation(self.windows)
        places = order[number * self.batch : (number + 1) * self.batch, None] * self.seq + np.arange(self.seq)
        return {"ids": self.tokens[places], "labels": self.tokens[places + 1]}
