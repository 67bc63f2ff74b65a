"""What Python can tell of a piece of code, a class or a C function without running it."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from spmd.errors import is_user_file

# Code that uses one of these can reach attributes that it does not name.
_REFLECTION = frozenset(
    ["getattr", "setattr", "hasattr", "delattr", "vars", "dir", "__dict__", "attrgetter", "methodcaller",
     "__getattribute__", "__setattr__", "__reduce_ex__", "dumps", "eval", "exec"]
)  # fmt: skip
_PURE_MODULES = frozenset(
    ["builtins", "math", "cmath", "numpy", "ml_dtypes", "_operator", "itertools", "_functools", "functools", "_abc",
     "_collections", "collections", "re", "_sre", "_bisect", "_heapq", "_struct", "_json", "_string", "_weakref",
     "_statistics", "decimal", "_decimal", "unicodedata", "_codecs", "binascii", "zlib", "_hashlib", "_blake2",
     "_contextvars", "_thread", "_random", "_typing", "types", "sys", "datetime", "_datetime", "array", "_imp"]
)  # fmt: skip
_C_METHODS = (types.MethodDescriptorType, types.ClassMethodDescriptorType)
_EFFECTS = frozenset(
    ["print", "input", "open", "breakpoint", "now", "utcnow", "today", "fromfile", "tofile", "dump", "exit",
     "start_new_thread", "start_joinable_thread"]
)  # fmt: skip


class Names(NamedTuple):
    """What a piece of code names, each with its first line."""

    globals: dict[str, int]
    attributes: dict[str, int]
    cells: dict[str, int]
    imports: dict[str, int]
    reflects: bool
    compares_identity: bool
    catches: bool


@functools.lru_cache(maxsize=1 << 12)
def names_in(code: types.CodeType) -> Names:
    found = Names({}, {}, {}, {}, False, False, False)
    kinds = {"GLOBAL": found.globals, "NAME": found.globals, "DEREF": found.cells, "CLOSURE": found.cells}
    instructions = [*dis.get_instructions(code)]
    for x in instructions:
        line = (x.positions and x.positions.lineno) or code.co_firstlineno
        if x.opname == "IMPORT_NAME":
            found.imports.setdefault(x.argval, line)
        elif x.opcode in dis.hasname or x.opcode in dis.hasfree:
            kinds.get(x.opname.rpartition("_")[2], found.attributes).setdefault(x.argval, line)
    opnames = {x.opname for x in instructions}
    in_format = {"format", "format_map"} & found.attributes.keys() and any("." in str(x) for x in code.co_consts)
    compared = (last for last, x in itertools.pairwise(instructions) if x.opname == "IS_OP")
    return found._replace(
        reflects="MATCH_CLASS" in opnames or bool(in_format) or not _REFLECTION.isdisjoint(code.co_names),
        compares_identity="id" in found.globals or any(x.opname != "LOAD_CONST" for x in compared),
        catches="PUSH_EXC_INFO" in opnames,
    )


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_standard(space: Mapping[str, Any]) -> bool:
    """Whether these are the globals of NumPy or of the standard library, whose own state changes no result."""
    package, file = package_of(space.get("__name__")), space.get("__file__")
    is_installed = not isinstance(file, str) or not is_user_file(file)
    return package in ("numpy", "ml_dtypes") or (package in sys.stdlib_module_names and is_installed)


def is_standard_class(kind: type) -> bool:
    return is_standard(getattr(sys.modules.get(kind.__module__), "__dict__", {}))


def storage_of(kind: type) -> tuple[tuple[str, ...], bool]:
    """The slots of a class, and whether its objects keep more than those and a dict, where only C can see it."""
    members = [item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    slots = tuple(name for name, x in members if isinstance(x, types.MemberDescriptorType))
    pointers = len(slots) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return slots, kind.__basicsize__ > object.__basicsize__ + pointers * np.dtype(np.intp).itemsize


def has_effect(function: Any) -> bool:
    """Whether a C function may do, or depend on, more than its arguments show."""
    owner = function.__self__
    kind = owner if isinstance(owner, type) else type(owner)
    name = function.__name__
    definer = next((base for base in kind.__mro__ if isinstance(vars(base).get(name), _C_METHODS)), kind)
    module = function.__module__ or (owner.__name__ if isinstance(owner, types.ModuleType) else definer.__module__)
    return name in _EFFECTS or (package_of(module) not in _PURE_MODULES and name != "fspath")
