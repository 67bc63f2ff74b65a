"""A pattern: a source written as Python expressions over ops, a constraint, and the result to put in its place."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import spmd.rules.ops  # noqa: F401  (declares the ops that a source names)
from spmd.errors import Error, suggest
from spmd.rules.op import OPS, Op

MAX_SOURCE = 1 << 12
OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
}
OPERATORS |= {ast.MatMult: "matmul", ast.USub: "negative"}


class Name(NamedTuple):
    """Any value, or one that fits `definition`. It is the same value wherever the name stands."""

    name: str
    definition: Term | None = None


class Number(NamedTuple):
    value: float


class Apply(NamedTuple):
    """The op's first result. An attribute must equal a constant, or is given to a `Name`."""

    op: str
    operands: tuple[Term, ...]
    attrs: tuple[tuple[str, Any], ...] = ()


class Either(NamedTuple):
    options: tuple[Term, ...]


Term = Name | Number | Apply | Either


@dataclass(frozen=True)
class Pattern:
    """`roots` are the values that `result` replaces. It and `where` take what a match found, by name."""

    name: str
    roots: tuple[Term, ...]
    result: Callable[..., Any]
    where: Callable[..., Any]


def pattern(
    source: str, where: Callable[..., Any] | None = None, *, name: str = ""
) -> Callable[[Callable[..., Any]], Pattern]:
    """Declares that what matches `source` may be replaced by the decorated function's result.

    source: an expression over the ops that a plan lists, such as `"x / (1 + exp(-x))"`. `a | b` matches either,
        lines such as `z = x @ w` name inner values, and `max(x, axis=axis)` names an attribute.
    where: a constraint on shapes, dtypes and attributes.

    Both functions take the source's names that they need. A name that the match did not use is None.
    """
    reader = _Reader(source)

    def declare(result: Callable[..., Any]) -> Pattern:
        for function in filter(None, (result, where)):
            for asked in inspect.signature(function).parameters.values():
                if asked.name not in reader.names and asked.kind is not asked.VAR_KEYWORD:
                    raise Error(f"The pattern's source has no {asked.name!r}. {suggest(asked.name, reader.names)}")
        asks = (_given_by_name(function, reader.names) for function in (result, where or (lambda: True)))
        return Pattern(name or result.__name__, reader.roots, *asks)

    return declare


def _given_by_name(function: Callable[..., Any], names: Iterable[str]) -> Callable[[Mapping[str, Any]], Any]:
    parameters = inspect.signature(function).parameters
    wanted = [*(names if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else parameters)]
    return lambda found: function(**{name: found.get(name) for name in wanted})


def first_ops(term: Term) -> set[str]:
    """The ops that can make a value which matches. The empty name stands for any value."""
    if isinstance(term, Either):
        return {name for option in term.options for name in first_ops(option)}
    if isinstance(term, Name) and term.definition:
        return first_ops(term.definition)
    return {term.op if isinstance(term, Apply) else ""}


class _Reader:
    """Reads the source's syntax tree. Nothing in it is run."""

    def __init__(self, source: str) -> None:
        if not isinstance(source, str) or len(source) > MAX_SOURCE:
            raise Error(f"A pattern's source is text of at most {MAX_SOURCE} characters, such as 'x * sigmoid(x)'.")
        self.names: dict[str, Name] = {}
        try:
            *lines, last = ast.parse(textwrap.dedent(source).strip()).body
            for line in lines:
                match line:
                    case ast.Assign([ast.Name(name)], value) if name not in self.names:
                        self.names[name] = Name(name, self._term(value))
                    case _:
                        raise Error(f"Cannot read {ast.unparse(line)!r} in a pattern. Define each name once, first.")
            if not isinstance(last, ast.Expr):
                raise Error("A pattern's source must end with the value to replace.")
            self.roots = tuple(map(self._term, last.value.elts if isinstance(last.value, ast.Tuple) else [last.value]))
        except (SyntaxError, ValueError, RecursionError) as error:
            raise Error(f"Cannot read the pattern {source[:80]!r} ({error}). Write it like 'x * sigmoid(x)'.") from None
        if any("" in first_ops(root) for root in self.roots):
            raise Error(f"The pattern {source[:80]!r} would match any value. End it with an op.")

    def _term(self, node: ast.expr) -> Term:
        match node:
            case ast.Name(name):
                return self.names.setdefault(name, Name(name))
            case ast.Constant(int() | float()) | ast.UnaryOp(ast.USub(), ast.Constant(int() | float())):
                return Number(ast.literal_eval(node))
            case ast.BinOp(left, ast.BitOr(), right):
                return Either((self._term(left), self._term(right)))
            case ast.BinOp(left, ast.Pow(), ast.Constant(2)):
                return Apply("square", (self._term(left),))
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                return Apply(OPERATORS[type(operator)], (self._term(left), self._term(right)))
            case ast.UnaryOp(ast.USub(), operand):
                return Apply(OPERATORS[ast.USub], (self._term(operand),))
            case ast.Call(ast.Name(name), operands, keywords):
                if name not in OPS:
                    raise Error(f"A pattern names {name!r}, which is no built-in op. {suggest(name, OPS)}")
                attrs = tuple(self._attribute(OPS[name], keyword) for keyword in keywords)
                return Apply(name, tuple(map(self._term, operands)), attrs)
        raise Error(f"Cannot read {ast.unparse(node)!r} in a pattern. Write names, numbers, arithmetic, | and op(...).")

    def _attribute(self, op: Op, keyword: ast.keyword) -> tuple[str, Any]:
        if (name := keyword.arg or "**") not in op.attributes:
            raise Error(f"{op} has no attribute {name!r}. {suggest(name, op.attributes)}")
        is_name = isinstance(keyword.value, ast.Name)
        return name, self._term(keyword.value) if is_name else ast.literal_eval(keyword.value)
