"""Finds the key of a `config.json` that was meant for one that a model reads, and which would silently do nothing."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from spmd.errors import Error


class Consulted(dict[str, Any]):
    """A config that notes which keys are asked of it. Real ones have many keys that no model reads."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__({key: Consulted(x) if isinstance(x, dict) else x for key, x in values.items()})
        self.asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)

    def refuse_misspellings(self, origin: str) -> None:
        absent = self.asked - self.keys()
        for key, value in self.items():
            # A word more or less makes another key, such as use_sliding_window beside sliding_window.
            alike = sorted(other for other in absent if abs(len(other) - len(key)) <= 2 and key not in self.asked)
            # Configs have many of these, and they differ by a letter or two.
            alike *= not key.endswith("_token_id")
            if meant := difflib.get_close_matches(key.lower(), alike, n=1, cutoff=0.82):
                raise Error(f"{origin} has the unknown key {key!r}. Did you mean {meant[0]!r}? Correct or remove it.")
            if isinstance(value, Consulted):
                value.refuse_misspellings(f"{origin}: {key}")
