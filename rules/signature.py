"""The signature notation: `... m k, k n -> ... m n` names the factors of every operand's dims."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from spmd.errors import Error
from spmd.mesh.block import Shape
from spmd.mesh.factors import Span
from spmd.rules.symbols import same

Dim = tuple[str, ...]
Dims = tuple[Dim, ...]
Names = str | Iterable[str]

BATCH = "..."
MAX_OPERAND_FACTORS = 200
_NAME = r"[A-Za-z][A-Za-z0-9_]*|[0-9]{1,18}"


class Window(NamedTuple):
    """Ties an operand's factor to the result's factor `of`.

    Result i reads the operand at `start + step*i`, over `width`. If `lands`, it is the other way round:
    operand i reaches the result there. Only the results `within` a range read it, if one is given.
    """

    of: str
    start: int
    step: int = 1
    width: int = 1
    lands: bool = False
    within: Span | None = None

    def reach(self, span: Span, size: int) -> Span:
        """The range of the operand that a range of the result depends on."""
        low, high = (max(span[0], self.within[0]), min(span[1], self.within[1])) if self.within else span
        if low >= high:
            return 0, 0
        if not self.lands:
            ends = sorted((self.start + self.step * low, self.start + self.step * (high - 1)))
            first, last = ends[0], ends[1] + self.width - 1
        else:
            near, far = low - self.start - self.width + 1, high - 1 - self.start
            near, far = (near, far) if self.step > 0 else (far, near)
            first, last = -(-near // self.step), far // self.step
        first, last = max(first, 0), min(last, size - 1)
        return (first, last + 1) if first <= last else (0, 0)


@dataclass(frozen=True)
class Rule:
    """A signature, and the role of each factor that is not simply passed through.

    reduced: splitting these leaves a partial `reduction` in the results that lack them.
    staged: these can be split through the op's decomposition.
    whole: these cannot be split; nor can a factor that a result lacks and that has no role.
    aligned: these can be split only at the given indices.
    broadcast: any dim of size 1 stretches, not only those under `...`.
    """

    text: str
    reduced: Names = ""
    reduction: str = "sum"
    staged: Names = ""
    whole: Names = ""
    sizes: Mapping[str, int] = field(default_factory=dict)
    windows: Mapping[str, Window] = field(default_factory=dict)
    aligned: Mapping[str, Sequence[int]] = field(default_factory=dict)
    broadcast: bool = False


@dataclass(frozen=True, eq=False)
class Signature:
    """A rule bound to shapes. A dim of size 1 may have no factor."""

    inputs: tuple[Dims, ...]
    outputs: tuple[Dims, ...]
    sizes: Mapping[str, int]
    reduced: frozenset[str]
    staged: frozenset[str]
    splittable: tuple[str, ...]
    rule: Rule

    def shape(self, dims: Dims) -> Shape:
        return tuple(math.prod(self.sizes[name] for name in dim) for dim in dims)

    def __str__(self) -> str:
        def text(dims: Dims) -> str:
            return " ".join(dim[0] if len(dim) == 1 else f"({' '.join(dim)})" if dim else "1" for dim in dims)

        return f"{', '.join(map(text, self.inputs))} -> {', '.join(map(text, self.outputs))}".strip()


def names(count: int, prefix: str = "d") -> list[str]:
    """Factor names for rules that are written for any number of dims."""
    return [f"{prefix}{index}" for index in range(count)]


def spell(inputs: Iterable[Iterable[str]], *outputs: Iterable[str]) -> str:
    """The text of a signature. A 0-D operand is written `()`."""
    left, right = (", ".join(" ".join(dims) or "()" for dims in side) for side in (inputs, outputs))
    return f"{left} -> {right}"


def replaced(dims: Sequence[str], axis: int, *new: str) -> list[str]:
    return [*dims[:axis], *new, *dims[axis + 1 :]]


def factors_in(dims: Dims) -> list[str]:
    return [name for dim in dims for name in dim]


@lru_cache(maxsize=1 << 12)
def parse(text: str) -> tuple[tuple[Dims, ...], tuple[Dims, ...]]:
    sides = text.split("->")
    if len(sides) != 2:
        raise Error(f"The signature {text!r} needs one '->', as in 'm k, k n -> m n'.")
    inputs = tuple(_operand(part, text) for part in sides[0].split(",")) if sides[0].strip() else ()
    return inputs, tuple(_operand(part, text) for part in sides[1].split(","))


def _operand(part: str, text: str) -> Dims:
    dims = []
    for token in re.findall(r"\([^()]*\)|\.\.\.|\w+|\S", part):
        words = token[1:-1].split() if len(token) > 1 and token[0] == "(" else [token]
        if token != BATCH and not all(re.fullmatch(_NAME, word) for word in words):
            raise Error(f"Cannot read {token!r} in the signature {text!r}. Write names, (a b), sizes or '...'.")
        if words:
            dims.append(tuple(word for word in words if word != "1"))
    used = factors_in(tuple(dims))
    if len(used) > MAX_OPERAND_FACTORS:
        raise Error(f"An operand of {text!r:.80} has more than the limit of {MAX_OPERAND_FACTORS} factors. Merge some.")
    if twice := [name for name in used if used.count(name) > 1 and not name.isdigit()]:
        raise Error(f"The signature {text!r} has {twice[0]!r} twice in one operand. Rename one.")
    return tuple(dims)


def bind(rule: Rule, shapes: Sequence[Shape]) -> Signature:
    inputs, outputs = parse(rule.text)
    if len(inputs) != len(shapes):
        raise Error(f"The signature {rule.text!r} has {len(inputs)} operands, but {len(shapes)} were given.")
    pool = [len(shape) - len(dims) + 1 for dims, shape in zip(inputs, shapes) if (BATCH,) in dims]
    batch = names(max(pool, default=0), "i")
    if clash := {*batch} & {name for dims in inputs + outputs for name in factors_in(dims)}:
        raise Error(f"The signature {rule.text!r} uses {min(clash)!r}, which names a dim of '...'. Rename it.")
    inputs = tuple(_expand(dims, batch, len(shape) - len(dims) + 1) for dims, shape in zip(inputs, shapes))
    outputs = tuple(_expand(dims, batch, len(batch)) for dims in outputs)
    for dims, shape in zip(inputs, shapes):
        if len(dims) != len(shape):
            raise Error(f"Shape {shape} has the wrong number of dimensions for the signature {rule.text!r}.")
    inputs = _stretch(inputs, shapes, None if rule.broadcast else batch)
    sizes = _sizes(rule, inputs, outputs, shapes)
    reduced, staged, whole = (_role(role, batch) for role in (rule.reduced, rule.staged, rule.whole))
    if unknown := (reduced | staged | whole) - {*sizes}:
        raise Error(f"The signature {rule.text!r} has no factor {min(unknown)!r}. Name one that it has.")
    passed = set(sizes).intersection(*(factors_in(dims) for dims in outputs))
    free = (passed | reduced | staged) - whole - {*rule.windows}
    splittable = tuple(name for name in sizes if name in free and not name.isdigit())
    return Signature(inputs, outputs, sizes, reduced, staged, splittable, rule)


def _role(role: Names, batch: list[str]) -> frozenset[str]:
    words = role.split() if isinstance(role, str) else role
    return frozenset(name for word in words for name in (batch if word == BATCH else [word]))


def _expand(dims: Dims, batch: list[str], count: int) -> Dims:
    if (BATCH,) not in dims:
        return dims
    at = dims.index((BATCH,))
    return (*dims[:at], *((name,) for name in batch[len(batch) - max(count, 0) :]), *dims[at + 1 :])


def _stretch(inputs: tuple[Dims, ...], shapes: Sequence[Shape], only: list[str] | None) -> tuple[Dims, ...]:
    """Takes the factor off each dim of size 1 that is broadcast."""
    pairs = [list(zip(dims, shape)) for dims, shape in zip(inputs, shapes)]
    long = {name for operand in pairs for dim, size in operand if not same(size, 1) for name in dim}
    long = long if only is None else long & {*only}
    return tuple(
        tuple(() if same(size, 1) and long.intersection(dim) else dim for dim, size in operand) for operand in pairs
    )


def _sizes(rule: Rule, inputs: tuple[Dims, ...], outputs: tuple[Dims, ...], shapes: Sequence[Shape]) -> dict[str, int]:
    order = list(dict.fromkeys(name for dims in inputs + outputs for name in factors_in(dims)))
    sizes = {name: int(name) for name in order if name.isdigit()} | dict(rule.sizes)
    pairs = [pair for dims, shape in zip(inputs, shapes) for pair in zip(dims, shape)]
    for dim, size in sorted(pairs, key=lambda pair: len(pair[0])) * 2:
        unknown = [name for name in dim if name not in sizes]
        known = math.prod(sizes[name] for name in dim if name in sizes)
        if len(unknown) == 1:
            sizes[unknown[0]] = 1 if same(known, 0) else size // known
        elif not unknown and not same(known, size) and known != size:
            raise Error(
                f"Shapes {', '.join(map(str, shapes))} do not fit the signature {rule.text!r}: "
                f"a dimension of size {size} should have size {known}."
            )
    if missing := [name for name in order if name not in sizes]:
        raise Error(f"No operand of {rule.text!r} tells the size of {missing[0]!r}. Give it in sizes=.")
    return {name: sizes[name] for name in order}
