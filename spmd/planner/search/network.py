"""The decisions of a search, as decisions joined by links. A link costs the reshard between its two ends.

    maker -> SHARED -> readers in the forward pass
               |
              KEPT -> LATE -> readers in the backward pass
                       ^
    operands' LATE -> AGAIN

SHARED is the one layout from which a value's readers are served, so a gather that they share is paid once. KEPT is
the layout in which the value waits for the backward pass, if it does. LATE takes it from there, or from AGAIN, a
second run of its op, or from the argument that it is. Decisions with nothing to decide are left out.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from spmd.graph.ir import Layers, Var
from spmd.graph.repeats import numbered, places_in_layers, repeats
from spmd.planner.problem import Problem
from spmd.rules.strategies import Call

CHOICE, AGAIN, SHARED, KEPT, LATE = "choice", "again", "shared", "kept", "late"
# An op's ports are its operands, then its results. Other decisions have port 0, and LATE has these two for its sources.
FROM_KEPT, FROM_MAKER = 1, 2
# What a link holds: its source, if it has a target or if it has none; its source unless that is reduced at once; or
# a target that differs from its source.
PLAIN, SOURCE, UNREAD, WAITING, COPY = range(5)


class Decision(NamedTuple):
    """`choice` is the op, or the maker of `var`. An `optional` decision may be absent from a plan."""

    kind: str
    choice: int
    var: Var = -1
    optional: bool = False


Port = tuple[int, int]


class Link(NamedTuple):
    """`reader` is the choice on whose behalf the value travels. With no `rounds` it only holds memory."""

    source: Port
    target: Port
    var: Var
    rounds: int
    reader: int


class Use(NamedTuple):
    """A port that reads a value: at the earliest when choice `time` runs, and if it is `sure`, then.

    One that is not sure reads it no later than at `latest`, if it is there at all.
    """

    port: Port
    reader: int
    time: int
    sure: bool = True
    optional: bool = False
    latest: float = math.inf


class Span(NamedTuple):
    """The value at a port is sure to be held while choices `first` to `last` run.

    With a `kind` it is what the link to that port holds, from its feed or from `source`.
    That depends on the layouts at both of its ends.
    """

    port: Port
    var: Var
    first: int
    last: int
    kind: int = PLAIN
    source: Port | None = None


class Network:
    """The first decisions are the problem's choices. `after` lists those that are filled once a choice has run."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.choices = problem, problem.choices
        self.decisions = [Decision(CHOICE, index) for index in range(len(self.choices))]
        self.links: list[Link] = []
        self.after: dict[int, list[int]] = {}
        self.spans: list[Span] = []
        self.crossing: set[Var] = set()
        self._backward = {index for index, choice in enumerate(self.choices) if choice.node and choice.node.backward}
        self._last_backward = max(self._backward, default=len(self.choices))
        self.roles = roles_of(problem)
        self._recomputable = recomputable(problem, self.roles)
        self._demands: dict[Var, list[Use]] = {}
        self.carried = {var for loop in problem.graph.scans for c in loop.carries for var in (c.start, c.next)}
        for index in reversed(range(len(self.choices))):
            self._route_results(index)
        self.feeds = {link.target: link for link in self.links if link.rounds}

    def can_wait(self, link: Link) -> bool:
        """Whether it can wait for others to share its messages: a new gradient can, and so can a result.

        Not so in a loop, since each round sends its own.
        """
        if self._scope(link.reader)[0]:
            return False
        is_last = self.decisions[link.target[0]].kind == CHOICE and not self.choices[link.reader].writes
        return link.reader > self._last_backward and (link.source[0] in self._backward or is_last)

    def can_hide(self, link: Link) -> bool:
        """An argument can travel while earlier ops run, and a gradient while the backward pass goes on."""
        maker = self.problem.makers[link.var][0]
        if link.reader > self._last_backward:
            return maker in self._backward
        return self.choices[maker].node is None

    def _decision(self, kind: str, choice: int, var: Var = -1, optional: bool = False) -> int:
        self.decisions.append(Decision(kind, choice, var, optional))
        return len(self.decisions) - 1

    def layers_of(self, decision: int) -> Layers | None:
        """Those that each make this decision for themselves, if any do."""
        choice = self.decisions[decision].choice
        aliases = self.problem.aliases[choice] if self.decisions[decision].kind == CHOICE else (choice,)
        scope, *others = {self._scope(alias)[1] for alias in aliases}
        return None if others else scope

    def _scope(self, index: int) -> tuple[tuple[int, ...], Layers | None]:
        """The loops that a choice lies in, and its layers. All scans over the same layers count as one."""
        choice, graph = self.choices[index], self.problem.graph
        if choice.loops and (layers := graph.scans[choice.loops[-1]].layers):
            return choice.loops[:-1], layers
        return choice.loops, None if choice.reads or choice.node else graph.layered.get(choice.writes[0])

    def _join(self, source: Port, uses: list[Use], var: Var) -> None:
        self.links += [Link(source, x.port, var, self.choices[x.reader].rounds, x.reader) for x in uses]

    def _route_results(self, index: int) -> None:
        choice, wanted = self.choices[index], []
        for slot, var in enumerate(choice.writes, len(choice.call.types)):
            if use := self._route(var, (index, slot)):
                wanted.append((slot, var, use))
        if not wanted:
            return
        optional, time = all(use.optional for *_, use in wanted), min(use.time for *_, use in wanted)
        again, latest = self._decision(AGAIN, index, optional=optional), min(use.latest for *_, use in wanted)
        for slot, var, use in wanted:
            self._join((again, slot), [use], var)
        for slot, var in enumerate(choice.reads):
            self._demands.setdefault(var, []).append(Use((again, slot), index, time, False, optional, latest))

    def _route(self, var: Var, made: Port) -> Use | None:
        """Links a value to its readers. Returns the port, if any, that a second run of its op would feed."""
        maker, demands = made[0], self._demands.pop(var, [])
        uses = [Use(port, port[0], port[0], latest=port[0]) for port in self.problem.readers[var]]
        if var in self.carried:
            self._join(made, uses + demands, var)
            return None
        if self.problem.graph.scans and any(self._scope(use.reader) != self._scope(maker) for use in uses):
            self._share(var, made, uses, demands, always=True)
            return None
        is_backward = maker in self._backward
        across = [use for use in uses if (use.reader in self._backward) != is_backward]
        backward = [] if is_backward else across
        if not (backward or demands):
            self._share(var, made, uses, always=bool(across))
            return None
        self.crossing.add(var)
        turn = min(use.time for use in backward + demands)
        early, late = [use for use in uses if use.time < turn], [use for use in uses if use.time >= turn]
        if self.choices[maker].node is None:
            self._share(var, made, [use for use in late if use not in backward])
            late = backward
        return self._serve_late(var, made, self._share(var, made, early), early, late + demands)

    def _share(
        self, var: Var, made: Port, uses: list[Use], demands: list[Use] | None = None, always: bool = False
    ) -> Port:
        """Serves the uses, and returns the port at which the value is when the last of them is done."""
        maker = made[0]
        if not uses:
            return made
        windowed = any(signature.rule.windows for signature in self.choices[uses[0].reader].call.signatures)
        if len(uses) == 1 and not always and not (windowed and var in self.crossing):
            self._join(made, uses, var)
            if var not in self.crossing:
                self.spans.append(Span(uses[0].port, var, maker + 1, uses[0].time - 1, WAITING))
            return uses[0].port
        shared = self._decision(SHARED, maker, var), 0
        self.links.append(Link(made, shared, var, self.choices[maker].rounds, uses[0].reader))
        uses = self._without_products(var, shared, uses) if maker in self._backward and not always else uses
        self._join(shared, uses + (demands or []), var)
        # An argument is resharded when it is first needed, unless a loop would then repeat that.
        if always or self.choices[maker].node:
            self.after.setdefault(maker, []).append(shared[0])
        self.spans.append(Span(shared, var, maker + 1, uses[-1].time - 1))
        return shared

    def _without_products(self, var: Var, shared: Port, uses: list[Use]) -> list[Use]:
        """Gives the products that read a gradient one decision of their own, and returns the uses that are left.

        So they can share a gather while a residual sum takes the gradient as it was made.
        """
        products = [use for use in uses if self.choices[use.reader].call.op.flops]
        if not 1 < len(products) < len(uses):
            return uses
        theirs = self._decision(SHARED, self.problem.makers[var][0], var), 0
        self._join(theirs, products, var)
        return [use._replace(port=theirs) if use in products else use for use in uses if use not in products[1:]]

    def _serve_late(self, var: Var, made: Port, left: Port, early: list[Use], late: list[Use]) -> Use | None:
        maker, node = made[0], self.choices[made[0]].node
        first, optional = min(late, key=lambda use: use.time), all(use.optional for use in late)
        remade = node is None or var in self._recomputable
        # A view costs nothing to make again, and keeping it would count its base's memory twice.
        keepable = not (remade and node.op.view) if node else bool(early)
        entry = first = first._replace(latest=min([use.latest for use in late if use.sure], default=math.inf))
        if len(late) > 1 or (remade and keepable):
            entry = first._replace(port=(self._decision(LATE, maker, var, optional), 0), optional=optional)
            self._join(entry.port, late, var)
            if sure := [use.time for use in late if use.sure]:
                self.spans.append(Span(entry.port, var, min(sure), max(sure) - 1))
                if (early_use := min(late, key=lambda use: use.latest)).latest < min(sure):
                    self.spans.append(Span(early_use.port, var, int(early_use.latest), min(sure) - 1, SOURCE))
        if keepable:
            kept, time = self._decision(KEPT, maker, var, optional or remade), early[-1].time if early else maker
            self.links.append(Link(left, (kept, 0), var, self.choices[maker].rounds, first.reader))
            self._join((kept, 0), [entry._replace(port=(entry.port[0], FROM_KEPT)) if remade else entry], var)
            self.after.setdefault(time, []).append(kept)
            self.spans.append(Span((kept, 0), var, time + 1, first.time - 1))
            sooner, *others = sorted(late, key=lambda use: use.time)
            if sooner.optional and others and others[0].sure:
                self.links.append(Link((kept, 0), sooner.port, var, 0, sooner.reader))
                self.spans.append(Span(sooner.port, var, sooner.time, others[0].time - 1, UNREAD, (kept, 0)))
            entry = entry._replace(port=(entry.port[0], FROM_MAKER), optional=True)
        if node is None:
            self._join(made, [entry], var)
        return entry if node and remade else None


LONGEST_CHAIN = 24
# Smaller graphs are searched as they are. A repeat must have this many rounds, and save this many ops.
LARGE, FEWEST_ROUNDS, FEWEST_SAVED = 100, 3, 16


def recomputable(problem: Problem, roles: list[int]) -> set[Var]:
    """All but the checkpoints, which bound how much is made again at once.

    A checkpoint is a fork that is most of what the forward pass still has to read, as a residual stream is
    between sub-blocks. Where there is no such fork, one ends each long chain. What is a checkpoint in one
    layer is one in the layers after it.
    """
    choices, types = problem.choices, problem.graph.types
    last = max((index for index, choice in enumerate(choices) if choice.node and choice.node.backward), default=0)
    found: set[Var] = set()
    checkpoints: set[int] = set()
    chains: dict[Var, int] = {}
    waiting: dict[Var, tuple[int, float]] = {}
    for index, choice in enumerate(choices[:last]):
        if (node := choice.node) is None or node.backward:
            continue
        for var in choice.reads:
            if var in waiting and waiting[var][0] == index:
                del waiting[var]
        forks = set()
        for var in choice.writes:
            ahead = [i for i, _ in problem.readers[var] if i < last and not choices[i].node.backward]  # type: ignore[union-attr]
            if ahead:
                waiting[var] = max(ahead), math.prod(types[var].shape) * types[var].itemsize
            if len(set(ahead)) > 1 and not node.op.view:
                forks.add(var)
        chain = max((chains.get(var, 0) for var in choice.reads), default=0) + (not node.op.view)
        for var in choice.writes:
            is_checkpoint = var in forks and 2 * waiting[var][1] > sum(size for _, size in waiting.values())
            if is_checkpoint or chain > LONGEST_CHAIN or roles[index] in checkpoints:
                checkpoints.add(roles[index])
            elif len(problem.aliases[index]) == 1:
                found.add(var)
                chains[var] = chain
    return found


@lru_cache(maxsize=1 << 12)
def _likeness(call: Call) -> Hashable:
    """All that strategies and their costs depend on. Attributes such as a random key are not part of it."""
    return call.op, call.types, call.results, call.flops_per_point, repr([x.rule for x in call.signatures])


def roles_of(problem: Problem) -> list[int]:
    """A number for each choice, the same for those that are alike and in the same place in their layers."""
    choices = problem.choices
    if len(problem.graph.nodes) < LARGE or problem.graph.layered:
        return list(range(len(choices)))
    likenesses = {call: _likeness(call) for call in {choice.call for choice in choices}}
    numbers = dict(zip(likenesses, numbered(likenesses.values())))
    tokens = numbered(
        (numbers[x.call], x.fixed, *((x.node.source, x.node.backward, x.node.loops) if x.node else (x.reads, x.writes)))
        for x in choices
    )
    roles: list[Hashable] = [*range(len(tokens))]
    for start, period, stop in repeats(tokens, FEWEST_SAVED, FEWEST_ROUNDS):
        if places := places_in_layers(tokens[start:stop], period):
            roles[start:stop] = [(start, x) for x in places]
            continue
        stop -= (stop - start) % period
        roles[start:stop] = roles[start : start + period] * ((stop - start) // period)
    for index, choice in enumerate(choices):
        if choice.node is None:
            ends = problem.readers[choice.writes[0]] if choice.writes else [problem.makers[choice.reads[0]]]
            around = tuple((roles[other] if choices[other].node else None, slot) for other, slot in ends)
            roles[index] = numbers[choice.call], choice.fixed, bool(choice.writes), around
    return numbered(roles)
