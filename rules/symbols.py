"""Sizes that have a name instead of a value, and the integer arithmetic that shapes need.

A `Symbolic` stands in for an `int` wherever a shape holds one. A comparison is answered as if every
symbol were large and unrelated to the others, and the answer is noted as a guard: a trace holds for
the sizes that satisfy its guards.
"""

from __future__ import annotations

import math
import operator
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from spmd.errors import Error
from spmd.rules.recorder import recorder


class Quotient(NamedTuple):
    """A floor division that does not simplify."""

    top: Any
    bottom: Any

    def __str__(self) -> str:
        return f"(({self.top})//({self.bottom}))"


Monomial = tuple[str | Quotient, ...]
Terms = dict[Monomial, int]


class Guard(NamedTuple):
    compare: Callable[[Any, Any], bool]
    difference: Symbolic
    answer: bool

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return self.compare(self.difference.value(sizes), 0) == self.answer


GUARDS: ContextVar[list[Guard] | None] = ContextVar("guards", default=None)


def symbol(name: str) -> Any:
    return Symbolic({(name,): 1})


def _terms(size: Any) -> Terms:
    return size.terms if isinstance(size, Symbolic) else {(): operator.index(size)} if size else {}


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Any:
    total: Terms = {}
    for monomial, coefficient in terms:
        key = tuple(sorted(monomial, key=str))
        total[key] = total.get(key, 0) + coefficient
    total = {monomial: coefficient for monomial, coefficient in total.items() if coefficient}
    return Symbolic(total) if any(total) else total.get((), 0)


def _add(a: Any, b: Any) -> Any:
    return _collect([*_terms(a).items(), *_terms(b).items()])


def _multiply(a: Any, b: Any) -> Any:
    return _collect((m + n, c * d) for m, c in _terms(a).items() for n, d in _terms(b).items())


def _floor_divide(top: Any, bottom: Any) -> Any:
    def leading(size: Any) -> tuple[Monomial, int]:
        return max(_terms(size).items(), key=lambda term: (len(term[0]), [str(atom) for atom in term[0]]))

    if not _terms(bottom):
        raise ZeroDivisionError("integer division by zero")
    (divisor, scale), quotient, rest = leading(bottom), 0, top
    while isinstance(rest, Symbolic):
        monomial, coefficient = leading(rest)
        atoms = list(monomial)
        if Fraction(coefficient, scale).denominator > 1 or any(
            atoms.count(atom) < divisor.count(atom) for atom in divisor
        ):
            break
        for atom in divisor:
            atoms.remove(atom)
        term = _collect([(tuple(atoms), coefficient // scale)])
        quotient, rest = quotient + term, rest - term * bottom
    if not isinstance(rest, Symbolic) and (not rest or not isinstance(bottom, Symbolic)):
        return quotient + (rest and rest // bottom)
    return quotient + Symbolic({(Quotient(rest, bottom),): 1})


def _arithmetic(exact: Callable[[Any, Any], Any] | None, inexact: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator and its reflection. Where the result is no size, the symbol becomes a traced number."""

    def apply(a: Any, b: Any) -> Any:
        if exact and all(isinstance(x, int | np.integer | Symbolic) for x in (a, b)):
            return exact(a, b)
        return inexact(*(x.traced() if isinstance(x, Symbolic) else x for x in (a, b)))

    return apply, lambda a, b: apply(b, a)


def _comparison(compare: Callable[[Any, Any], bool]) -> Any:
    def apply(a: Symbolic, b: Any) -> Any:
        if not isinstance(b, int | np.integer | Symbolic):
            return compare(a.traced(), b) if isinstance(b, float) else NotImplemented
        difference = a - b
        if not isinstance(difference, Symbolic):
            return compare(difference, 0)
        answer = compare(difference.value(_LargeSizes()), 0)
        if (guards := GUARDS.get()) is not None:
            guards.append(Guard(compare, difference, answer))
        return answer

    return apply


class _LargeSizes(dict[str, int]):
    def __missing__(self, name: str) -> int:
        return math.factorial(12) * (2**32 + zlib.crc32(name.encode()))


class Symbolic:
    """A polynomial in named sizes."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    def value(self, sizes: Mapping[str, int]) -> int:
        def of(atom: str | Quotient) -> int:
            return sizes[atom] if isinstance(atom, str) else bound(atom.top, sizes) // bound(atom.bottom, sizes)

        return sum(scale * math.prod(map(of, monomial)) for monomial, scale in self.terms.items())

    def traced(self) -> Any:
        return recorder().number(self)

    __add__, __radd__ = _arithmetic(_add, operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: _add(a, _multiply(b, -1)), operator.sub)
    __mul__, __rmul__ = _arithmetic(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_divide, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - _floor_divide(a, b) * b, operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(None, operator.truediv)
    __pow__, __rpow__ = _arithmetic(None, operator.pow)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*(x.traced() if isinstance(x, Symbolic) else x for x in inputs), **options)

    def __index__(self) -> int:
        raise Error(
            f"The size {self} is symbolic, so Python cannot count with it. Use it in NumPy calls "
            "(x.shape[0] for len(x), np.sqrt for math.sqrt), or give this dimension a number."
        )

    def __repr__(self) -> str:
        terms = sorted(self.terms.items(), key=lambda term: (-len(term[0]), str(term[0])))
        parts = ("*".join([str(c)] * (c != 1 or not m) + [str(atom) for atom in m]) for m, c in terms)
        return "+".join(parts).replace("+-", "-").replace("-1*", "-")


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal whatever the symbols are. It notes no guard."""
    if isinstance(a, Symbolic) or isinstance(b, Symbolic):
        return _terms(a) == _terms(b)
    return a == b


def same_shape(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_symbolic(sizes: Iterable[Any]) -> bool:
    return any(isinstance(size, Symbolic) for size in sizes)


def as_size(size: Any) -> int:
    return size if isinstance(size, Symbolic) else operator.index(size)  # type: ignore[return-value]


def bound(thing: Any, sizes: Mapping[str, int]) -> Any:
    """`thing` with numbers in place of its symbols, also inside tuples."""
    if isinstance(thing, Symbolic):
        return thing.value(sizes)
    if isinstance(thing, tuple):
        items = [bound(item, sizes) for item in thing]
        return type(thing)(*items) if hasattr(thing, "_fields") else tuple(items)
    return thing


def binder(thing: Any) -> Callable[[Mapping[str, int]], Any]:
    """`bound`, for many sets of sizes."""
    if isinstance(thing, Symbolic):
        return operator.itemgetter(name) if (name := repr(thing)).isidentifier() else thing.value
    if not isinstance(thing, tuple) or not has_symbol(thing):
        return lambda sizes: thing
    items, make = [*map(binder, thing)], getattr(thing, "_make", tuple)
    return lambda sizes: make([item(sizes) for item in items])


def has_symbol(nested: tuple[Any, ...]) -> bool:
    return is_symbolic(nested) or any(isinstance(item, tuple) and has_symbol(item) for item in nested)
