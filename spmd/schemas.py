"""Holds what was read from a file against its typed schema."""

from __future__ import annotations

import re
from typing import Annotated, Any, TypeVar

import msgspec

from spmd.errors import Error, suggest

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
T = TypeVar("T")


class Schema(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """An unknown key is refused, since it is most often a mistyped one."""


def validated(content: Any, schema: type[T], advice: str, at: str = "") -> T:
    """`at` is the path of `content` in its file."""
    try:
        return msgspec.convert(content, schema)
    except (msgspec.ValidationError, UnicodeError) as error:
        fault, _, path = str(error).partition(" - at `$")
    place = (at + path.rstrip("`")).lstrip(".")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", fault, re.DOTALL):
        keys = {key: 0 for x in msgspec.json.schema(schema)["$defs"].values() for key in x.get("properties", ())}
        raise Error(f"{place or 'It'} has the unknown key {unknown[1][:40]!r}. {suggest(unknown[1][:40], keys)}")
    raise Error(f"{place}{': ' * bool(place)}{fault}. {advice}")
