"""The one matcher. It finds patterns in a traced program before its gradient, and in a lowered plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from spmd.graph.ir import Node, Var
from spmd.graph.patterns import Apply, Either, Name, Number, Pattern, Term, first_ops
from spmd.mesh.reductions import is_float
from spmd.rules.op import OPS

# A node's index, then 0 for that node or a count for what has been put after it.
Position = tuple[int, int]


class Match(NamedTuple):
    """The result takes the place of `nodes`, by index, and goes right after the node `after`.

    `values` has the variable of each name; `found` has handles on them, and the named attributes.
    """

    pattern: Pattern
    values: Mapping[str, Var]
    found: Mapping[str, Any]
    roots: tuple[Var, ...]
    nodes: frozenset[int]
    after: int


class _Partial(NamedTuple):
    values: dict[str, Var]
    attrs: dict[str, Any]
    nodes: frozenset[int]


class Matcher:
    """wanted: the variables that are used outside these nodes.
    handle: what a pattern's functions see of a variable.
    constant: a variable's value if it is one known number, else None.
    same: for a variable that only renames another, that one.
    early: put each result as early as its operands allow, instead of where the last matched node was.
    """

    def __init__(
        self,
        nodes: Mapping[int, Node],
        wanted: Collection[Var],
        handle: Callable[[Var], Any],
        constant: Callable[[Var], Any],
        same: Mapping[Var, Var] | None = None,
        early: bool = False,
    ) -> None:
        self.nodes, self.handle, self.constant, self.same, self.early = nodes, handle, constant, same or {}, early
        self.wanted = {self.same.get(var, var) for var in wanted}
        self.makers = {var: index for index, node in nodes.items() for var in node.outputs}
        self.made: dict[Var, Position] = {var: (index, 0) for var, index in self.makers.items()}
        self.reads: defaultdict[Var, list[Position]] = defaultdict(list)
        self.by_op: defaultdict[str, list[int]] = defaultdict(list)
        for index, node in nodes.items():
            self.by_op[_built_in(node)].append(index)
            for var in self._inputs(index):
                self.reads[var].append((index, 0))
        self.taken: set[int] = set()

    def matches(self, patterns: Iterable[Pattern]) -> list[Match]:
        """No two share a node. An earlier pattern has the first pick."""
        found: list[Match] = []
        for pattern in patterns:
            if not all(self._may_occur(root) for root in pattern.roots):
                continue
            for index in sorted(i for name in first_ops(pattern.roots[0]) for i in self.by_op[name]):
                root = self.nodes[index].outputs[0]
                for first in self._match(pattern.roots[0], root, _Partial({}, {}, frozenset())):
                    options = self._other_roots(pattern.roots[1:], (root,), first)
                    if match := next(filter(None, (self._accept(pattern, *x, len(found)) for x in options)), None):
                        found.append(match)
                        break
        return found

    def _may_occur(self, term: Term) -> bool:
        """A quick look at whether the program has the ops at all."""
        if isinstance(term, Apply):
            return bool(self.by_op[term.op]) and all(map(self._may_occur, term.operands))
        if isinstance(term, Either):
            return any(map(self._may_occur, term.options))
        return not (isinstance(term, Name) and term.definition) or self._may_occur(term.definition)

    def _inputs(self, index: int) -> list[Var]:
        return [self.same.get(var, var) for var in self.nodes[index].inputs]

    def _match(self, term: Term, var: Var, so_far: _Partial) -> Iterator[_Partial]:
        if isinstance(term, Apply):
            yield from self._match_op(term, var, so_far)
        elif isinstance(term, Either):
            for option in term.options:
                yield from self._match(option, var, so_far)
        elif isinstance(term, Number):
            if (value := self.constant(var)) is not None and _is_number(value, term.value):
                yield so_far
        elif term.name not in so_far.values:
            bound = so_far._replace(values=so_far.values | {term.name: var})
            yield from self._match(term.definition, var, bound) if term.definition else (bound,)
        elif so_far.values[term.name] == var:
            yield so_far

    def _match_op(self, term: Apply, var: Var, so_far: _Partial) -> Iterator[_Partial]:
        if (index := self.makers.get(var)) is None or index in self.taken:
            return
        node = self.nodes[index]
        if _built_in(node) != term.op or node.outputs[0] != var or len(node.inputs) != len(term.operands):
            return
        attrs, actual = dict(so_far.attrs), dict(node.attrs)
        for name, wanted in term.attrs:
            if actual[name] != (attrs.setdefault(wanted.name, actual[name]) if isinstance(wanted, Name) else wanted):
                return
        inputs, so_far = self._inputs(index), _Partial(so_far.values, attrs, so_far.nodes | {index})
        for order in (inputs, inputs[::-1]) if node.op.commutative else (inputs,):
            yield from self._match_all(term.operands, order, so_far)

    def _match_all(self, terms: Sequence[Term], values: Sequence[Var], so_far: _Partial) -> Iterator[_Partial]:
        if not terms:
            yield so_far
            return
        for partial in self._match(terms[0], values[0], so_far):
            yield from self._match_all(terms[1:], values[1:], partial)

    def _other_roots(
        self, terms: Sequence[Term], roots: tuple[Var, ...], so_far: _Partial
    ) -> Iterator[tuple[tuple[Var, ...], _Partial]]:
        if not terms:
            yield roots, so_far
            return
        for var in sorted(self._places(terms[0], so_far) - {*roots}):
            for partial in self._match(terms[0], var, so_far):
                yield from self._other_roots(terms[1:], (*roots, var), partial)

    def _places(self, term: Term, so_far: _Partial) -> set[Var]:
        """The variables that could match, found by going forward from the values that are matched already."""
        if isinstance(term, Name) and term.name in so_far.values:
            return {so_far.values[term.name]}
        if isinstance(term, Either):
            return {var for option in term.options for var in self._places(option, so_far)}
        if isinstance(term, Apply):
            operands = {var for operand in term.operands for var in self._places(operand, so_far)}
            readers = (self.nodes[index] for var in operands for index, is_new in self.reads[var] if not is_new)
            return {node.outputs[0] for node in readers if _built_in(node) == term.op}
        return self._places(term.definition, so_far) if isinstance(term, Name) and term.definition else set()

    def _accept(self, pattern: Pattern, roots: tuple[Var, ...], partial: _Partial, count: int) -> Match | None:
        """The match, unless an inner value is used elsewhere, it has no one place, or the constraint fails."""
        nodes, inner = set[int](), set[Var]()
        for index in sorted(partial.nodes):
            # A view of an operand costs nothing, so it may stay for its other readers.
            node = self.nodes[index]
            if not node.op.view or node.outputs[0] in roots or not inner.isdisjoint(self._inputs(index)):
                nodes.add(index)
                inner.update(node.outputs)
        outside = {var: [at for at in self.reads[var] if at[1] or at[0] not in nodes] for var in inner}
        if any(outside[var] or var in self.wanted for var in inner.difference(roots)):
            return None
        operands = {var for index in partial.nodes for var in self._inputs(index)} - inner
        ready = max((self.made[var][0] for var in operands if var in self.made), default=-1)
        position = max(ready, min(nodes) if self.early else max(nodes)), count + 1
        if len({self.nodes[i].loops for i in nodes}) > 1 or any(at < position for x in roots for at in outside[x]):
            return None
        found = {name: self.handle(var) for name, var in partial.values.items()} | partial.attrs
        if not pattern.where(found):
            return None
        self.taken |= nodes
        self.made |= dict.fromkeys(roots, position)
        for var in operands:
            self.reads[var].append(position)
        return Match(pattern, partial.values, found, roots, frozenset(nodes), position[0])


def _built_in(node: Node) -> str:
    """The op's name, unless it is a user's, who may have given it the name of one of ours."""
    return node.op.name if OPS.get(node.op.name) is node.op else ""


def _is_number(constant: Any, number: float) -> bool:
    """Whether it is what that number becomes in its dtype."""
    array = np.asarray(constant)
    if not is_float(array.dtype):
        return array.dtype.kind != "c" and array.item() == number
    with np.errstate(over="ignore"):
        return array.tobytes() == np.asarray(float(number)).astype(array.dtype).tobytes()
