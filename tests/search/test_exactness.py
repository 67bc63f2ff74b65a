"""The search against brute force, on small random graphs."""

import functools
import heapq
import itertools
import math

import numpy as np
import pytest

import spmd
from spmd.frontend.numpy.function import trace
from spmd.mesh.cluster import Cluster, Device, Link
from spmd.mesh.process_mesh import parse_mesh
from spmd.planner.chosen import Chosen, unfused
from spmd.planner.costs import op_seconds, total_seconds, work
from spmd.planner.given import pose
from spmd.planner.lower import lower
from spmd.planner.memory import memory_of
from spmd.planner.program import Compute
from spmd.planner.propagate import stages_of
from spmd.planner.search.assigning import assignment_of
from spmd.planner.search.footprint import Footprint
from spmd.planner.search.messages import Messages
from spmd.planner.search.model import Model, copied_results
from spmd.planner.search.prices import Reshards
from spmd.planner.search.solve import SMALL, _Search, search
from spmd.rules.ops.elementwise import copy
from spmd.rules.strategies import Call, legal_strategies

STEPS = {
    "matmul": lambda x, y: x @ y if x.shape[1] == y.shape[0] else x @ x.T,
    "add": lambda x, y: x + y if x.shape == y.shape else x + x,
    "multiply": lambda x, y: x * y if x.shape == y.shape else x * x,
    "tanh": lambda x, y: np.tanh(x),
    "transpose": lambda x, y: x.T,
    "sum": lambda x, y: x.sum(0, keepdims=True),
    "max": lambda x, y: x.max(1, keepdims=True),
    "cumsum": lambda x, y: np.cumsum(x, 0),
}
MOST_PLANS = 400


def random_problem(seed, meshes, most_ops):
    """Returns the problem, and a cluster on which ops and collectives take comparable times."""
    rng = np.random.default_rng(seed)
    mesh = parse_mesh(rng.choice(meshes))
    m, k, n = rng.choice([5, 8, 12], 3).tolist()
    steps = [(rng.choice(list(STEPS)), rng.random()) for _ in range(rng.integers(1, most_ops + 1))]

    def function(x, w):
        values = [w, x]
        for name, other in steps:
            values.append(STEPS[name](values[-1], values[int(other**2 * len(values))]))
        return values[-1]

    graph = trace(function, {"x": spmd.ArraySpec((m, k)), "w": spmd.ArraySpec((k, n))}).graph
    choices = [None, "_,_", f"{mesh.names[0]},_", f"_,{mesh.names[-1]}"]
    layouts = {"x": choices[rng.integers(4)], "w": choices[rng.integers(1, 4)]}
    cluster = random_cluster(rng)
    return pose(graph, mesh, layouts, choices[rng.integers(4)]), cluster


def random_cluster(rng):
    rates = 10 ** rng.uniform(0, 2, 4)
    return Cluster(Link(rng.random(), rates[0]), Link(2, rates[1]), 2, Device(0.1, 10 * rates[2], *[rates[3]] * 3))


def random_gradient(seed):
    """A chain that widens and narrows, so that what it saves is worth dropping. One rank leaves room for more ops."""
    rng = np.random.default_rng(seed)
    mesh, wide = parse_mesh(f"x={1 + seed % 2}"), np.linspace(0, 1, rng.integers(3, 9), dtype=np.float32)[:, None]
    steps = [spmd.nn.gelu, np.exp, spmd.nn.relu, lambda x: x * x, lambda x: spmd.nn.gelu(x * wide).sum(0)]
    picks = rng.integers(3, size=2) if mesh.size > 1 else rng.integers(len(steps), size=rng.integers(2, 4))

    def loss(x):
        return functools.reduce(lambda x, pick: steps[pick](x), picks, x).sum()

    graph = trace(spmd.grad(loss), {"x": spmd.ArraySpec((int(rng.choice([5, 8, 12])),))}).graph
    layouts = [str(rng.choice(["_", "x"])) for _ in range(2)]
    return pose(graph, mesh, {"x": layouts[0]}, layouts[1]), random_cluster(rng)


def emit(model, picks):
    return lower(assignment_of(model, picks), model.cluster)


def searched(problem, cluster, cap=None):
    return search(problem, cluster, cap, 30.0, unfused)


def least_over_legal_strategies(problem, cluster):
    """A table with one dim for each choice. A value with several readers serves them from the best one layout."""
    options, total = [], np.zeros([1] * len(problem.choices))

    def along(index, values):
        return np.reshape(values, [-1 if i == index else 1 for i in range(total.ndim)])

    for choice in problem.choices:
        legal = [choice.fixed] if choice.fixed else legal_strategies(choice.call, problem.mesh)
        options.append([x for x in legal if choice.node or not x.outputs[0].partial])
    if math.prod(map(len, options)) > 300_000:
        return None
    for index, (choice, legal) in enumerate(zip(problem.choices, options)):
        call = Call(copy, choice.call.types) if index in copied_results(problem) else choice.call
        total = total + along(index, [strategy_seconds(call, x, cluster) for x in legal])
    for var, (maker, result) in problem.makers.items():
        hubs, seconds = quickest_reshards(problem.graph.types[var], problem.mesh, cluster)
        made = [x.outputs[result] for x in options[maker]]
        needs = [(index, [x.inputs[slot] for x in options[index]]) for index, slot in problem.readers[var]]
        if len(needs) == 1:
            times = [[seconds(a, b) for b in needs[0][1]] for a in made]
            total = total + np.reshape(
                times, [len(x) if i in (maker, needs[0][0]) else 1 for i, x in enumerate(options)]
            )
        elif needs:
            least = np.inf
            for hub in hubs:
                out = sum(along(i, [seconds(hub, b) for b in wanted]) for i, wanted in needs)
                least = np.minimum(least, out + along(maker, [seconds(a, hub) for a in made]))
            total = total + least
    return total.min()


@functools.lru_cache(16)
def quickest_reshards(kind, mesh, cluster):
    """All the layouts of a tensor, and the time from one to another."""
    table = Reshards((x.outputs[0] for x in legal_strategies(Call(copy, (kind,)), mesh)), kind.dtype.itemsize, cluster)

    @functools.cache
    def seconds(a, b):
        table.settle(*(pair := (table.index[a], table.index[b])))
        return table.seconds[pair]

    return table.layouts, seconds


def strategy_seconds(call, strategy, cluster):
    if strategy.staged:
        return total_seconds(lower(stages_of(call, strategy), cluster, owned=False))
    return op_seconds(call, *work(call, layouts := strategy.inputs + strategy.outputs), layouts, cluster)


def every_plan(problem, cluster):
    """The time and the true peak of each plan that the search could return, found by lowering it."""
    model = Model(problem, cluster)
    domains, footprint = [range(len(x.ports[0].layouts)) for x in model.variables], Footprint(model)
    if math.prod(map(len, domains)) > MOST_PLANS:
        return []
    found = []
    for picks in map(np.array, itertools.product(*domains)):
        if model.seconds(picks) < np.inf:
            plan = emit(model, picks[model.classes])
            found.append((total_seconds(plan), memory_of(plan).peak_bytes))
            assert footprint.over_time(picks[model.classes]).max() <= found[-1][1]
    return found


def fastest_plans(problem, cluster):
    """The plans in order of time, whatever their memory: the cheapest partial choice of picks is always extended."""
    model = Model(problem, cluster)
    if len(decisions := model.network.decisions) > SMALL:
        return
    for table in {edge.ports[0].table for edge in model.edges}:
        for pair in itertools.permutations(range(table.absent), 2):
            table.settle(*pair)
    own, order = [x.seconds() for x in model.variables], Messages(model).order
    heap = [(sum(x.min() for x in own), 0, ())]
    while heap:
        seconds, _, taken = heapq.heappop(heap)
        picks = dict(zip(order, taken))
        if len(taken) == len(order):
            plan = emit(model, np.array([picks[number] for number in model.classes]))
            assert Chosen(plan, plan).objective == pytest.approx(seconds)
            yield plan
            continue
        new = order[len(taken)]
        picks[new] = np.arange(len(own[new]))
        total = seconds - own[new].min() + own[new]
        for edge in (x for x in model.edges if x.rounds and new in x.ends and picks.keys() >= {*x.ends}):
            total = total + edge.ports[0].table.seconds[edge.entry(picks)]
            # A value that is kept or made again for no reader is no plan of its own.
            outgoing = [x for x in model.edges if x.rounds and x.ends[0] == edge.ends[0]]
            if decisions[model.folding.members[edge.ends[0]][0]].optional and all(x.ends[1] in picks for x in outgoing):
                read = sum(x.entry(picks)[1] != x.ports[1].table.absent for x in outgoing)
                total = np.where((picks[edge.ends[0]] < len(own[edge.ends[0]]) - 1) & (read == 0), np.inf, total)
        for pick in np.flatnonzero(total < np.inf).tolist():
            heapq.heappush(heap, (round(total[pick], 10), -len(taken), (*taken, pick)))


def recomputes(plan):
    made = [
        plan.slots[x.writes[0]].var for x in plan.steps if isinstance(x, Compute) and x.op is not copy and not x.is_view
    ]
    return len(set(made)) < len(made)


def relaxed_bound(problem, cluster, cap):
    """What message passing alone proves, before anything clips it to the plan that was found."""
    state = _Search(Model(problem, cluster), cap, 30.0, unfused)
    state.relaxation.is_exact = False
    state._converge(cap, cap)
    return state.bound


def test_with_a_backward_pass_the_search_equals_brute_force():
    compared = recomputing = 0
    for seed in range(30):
        (problem, cluster), least = random_gradient(seed), math.inf
        for plan in itertools.islice(fastest_plans(problem, cluster), 60):
            if (cap := memory_of(plan).peak_bytes) < least:
                chosen, best, least = searched(problem, cluster, cap), Chosen(plan, plan).objective, cap
                assert chosen.memory.peak_bytes <= cap, seed
                assert (chosen.objective, chosen.lower_bound) == pytest.approx((best, best), rel=1e-7), seed
                assert relaxed_bound(problem, cluster, cap) <= best * (1 + 1e-7), seed
                compared, recomputing = compared + 1, recomputing + recomputes(chosen.lowered)
    assert compared >= 45 and recomputing >= 15


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_without_a_cap_the_search_equals_brute_force(first):
    compared = 0
    for seed in range(first, first + 100):
        problem, cluster = random_problem(seed, ["x=2", "x=3", "x=4", "x=2,y=2"], most_ops=4)
        if (best := least_over_legal_strategies(problem, cluster)) is not None:
            chosen, compared = searched(problem, cluster), compared + 1
            assert (chosen.objective, chosen.lower_bound) == pytest.approx((best, best), rel=1e-7), seed
    assert compared >= 70


@pytest.mark.parametrize("first", range(1000, 1240, 80))
def test_under_a_cap_the_search_equals_brute_force(first):
    compared = binding = 0
    for seed in range(first, first + 80):
        problem, cluster = random_problem(seed, ["x=2", "x=3"], most_ops=3)
        if not (plans := every_plan(problem, cluster)):
            continue
        peaks = sorted({peak for _, peak in plans})
        assert searched(problem, cluster, peaks[0] - 1).memory.peak_bytes == peaks[0], seed
        for cap in {peaks[0], max(peaks[0], min(plans)[1] - 1)}:
            chosen, best = searched(problem, cluster, cap), min(time for time, peak in plans if peak <= cap)
            assert chosen.memory.peak_bytes <= cap, seed
            assert (chosen.objective, chosen.lower_bound) == pytest.approx((best, best), rel=1e-7), seed
            assert relaxed_bound(problem, cluster, cap) <= best * (1 + 1e-7), seed
            binding += best > min(plans)[0]
        compared += 1
    assert compared >= 55 and binding >= 15
