"""What a function reads and writes besides its arrays: a plan's call does the same, or refuses."""

import builtins
import collections
import contextvars
import cProfile
import dataclasses
import datetime
import decimal
import enum
import functools
import importlib
import io
import itertools
import logging
import math
import os
import random
import sys
import textwrap
import time
import types
import warnings
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from numpy import zeros

import spmd
from support import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*traces it again")
X = np.arange(1.0, 5)
SCALE, TABLE, COUNT = 1.0, np.ones(4), 0
HERE = r"test_outside_state.py:\d+: .*"


def planned(function, *args, **options):
    return spmd.plan(function, *(args or [X]), mesh="x=2", **options)


def values(x):
    return np.asarray(x).tolist()


@pytest.fixture
def work(monkeypatch):
    """Counts the traces, and the times that layouts are chosen."""
    origin, counts = importlib.import_module("spmd.api.origin"), collections.Counter()

    def counting(name, function):
        return lambda *args, **kwargs: counts.update([name]) or function(*args, **kwargs)

    for name in ("trace", "choose_whole"):
        monkeypatch.setattr(origin, name, counting(name.partition("_")[0], getattr(origin, name)))
    return counts


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Imports code from a folder that counts as site-packages."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.setattr("spmd.errors._INSTALLED", (*spmd.errors._INSTALLED, str(folder)))
    monkeypatch.syspath_prepend(folder)

    def install(code):
        (folder / "installed_helper.py").write_text("import numpy as np\n" + textwrap.dedent(code))
        return importlib.import_module("installed_helper")

    yield install
    sys.modules.pop("installed_helper", None)


RNG, LEGACY, PYTHON_RNG = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
DRAWS = {
    "global": lambda x: x + np.random.normal(size=4),
    "generator": lambda x: x + RNG.normal(size=4),
    "bound-method": lambda x, draw=RNG.uniform: x + draw(),
    "legacy": lambda x: x + LEGACY.rand(4),
    "python": lambda x: x + random.random(),
    "python-instance": lambda x: x + PYTHON_RNG.gauss(),
    "unseeded": lambda x: x + np.random.default_rng().normal(size=4),
    "unseeded-python": lambda x: x + random.Random().random(),
    "spawned": lambda x: x + RNG.spawn(1)[0].random(),
    "system": lambda x: x + int.from_bytes(os.urandom(6)),
    "clock": lambda x: x + time.perf_counter(),
    "bound-clock": lambda x, now=functools.partial(time.perf_counter_ns): x + now(),  # noqa: B008
    "date": lambda x: x + datetime.datetime.now().timestamp(),
}


@pytest.mark.parametrize("function", DRAWS.values(), ids=DRAWS)
def test_random_numbers_and_clocks_are_read_anew(function):
    plan = planned(function)
    assert len({tuple(values(plan(X))) for _ in range(4)}) == 4


def test_a_generator_gives_the_numbers_that_calls_would_get_and_planning_and_checks_take_none():
    rng, twin = np.random.default_rng(3), np.random.default_rng(3)
    plan = planned(lambda x: x + rng.normal(size=4))
    for _ in range(3):
        plan.check(X)
        assert values(plan(X)) == values(X + twin.normal(size=4))


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random])
def test_a_generator_that_is_seeded_inside_is_traced_once(make, work):
    plan = planned(lambda x: x + make(5).random())
    for _ in range(3):
        np.random.normal()
        assert values(plan(X)) == values(X + make(5).random())
    assert work["trace"] == 1


def test_ranks_that_draw_alike_agree_and_others_are_pointed_to_our_random():
    script = """
import numpy as np, spmd
x = np.zeros(4)
for seed in (0, spmd.rank()):
    rng = np.random.default_rng(seed)
    plan = spmd.plan(lambda x: x + rng.normal(size=4), x, mesh="x=2", layouts={"x": "x"})
    try:
        assert [np.asarray(plan(x)).tolist() for _ in range(2)] == np.random.default_rng(0).normal(size=(2, 4)).tolist()
    except spmd.Error as error:
        print(f"refused {'spmd.nn.Random' in str(error)};", end="")
"""
    done = run_ranks(2, "-c", script)
    assert (done.returncode, done.stdout) == (0, "refused True;" * 2), done.stderr


@pytest.mark.parametrize("body", [lambda rng, log: rng.normal(), lambda rng, log: log.append(1) or 1.0])
def test_the_function_of_a_loop_may_change_nothing_outside_it(body):
    def function(x):
        rng, log = np.random.default_rng(0), []
        return spmd.optim.accumulate(lambda row: row * body(rng, log), x)

    with pytest.raises(spmd.Error, match=HERE + "once for all its rounds.*spmd.nn.Random"):
        planned(function)


def test_an_outside_array_is_read_at_each_call_and_planned_for_twice_at_most(work):
    k = np.ones(4)
    plan = planned(lambda x: x * k + (k * 2).sum() - k[::-1], layouts={"*": "x"})
    for value in range(1, 6):
        k[1:] = value
        assert values(plan(X)) == values(X * k + (k * 2).sum() - k[::-1])
        plan.check(X)
    assert work == {"trace": 5, "choose": 2}


def test_a_large_outside_array_is_not_copied(monkeypatch):
    monkeypatch.setattr("spmd.frontend.numpy.outside.MAX_COPIED_BYTES", 8)
    k = np.ones((2, 4))
    plan = planned(lambda x: x * k[1] + k.sum())
    for value in (2, 3):
        k[:] = value
        assert values(plan(X)) == values(X * value + 8 * value)
    with pytest.raises(spmd.Error, match="read-only"):
        planned(lambda x: k.fill(0) or x)
    assert k.flags.writeable and k.min() == 3


def scaled(x):
    return x * SCALE


@pytest.mark.parametrize("function", [scaled, lambda x: scaled(x), spmd.grad(lambda x: (scaled(x * x) / 2).sum())])
def test_a_changed_global_is_traced_again(function, monkeypatch):
    plan = planned(function)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert values(plan(X)) == values(3 * X)


class Settings:
    shared = 1

    def __init__(self):
        self.own, self.nested, self.unread = 1, {"a": [1, np.ones(1)]}, 0

    @property
    def doubled(self):
        return 2 * self.own

    def __call__(self, x):
        return x * self.own


@dataclasses.dataclass(slots=True)
class Slotted:
    k: float = 1


VARIABLE = contextvars.ContextVar("k", default=1)


def changes():
    """Pairs of a way to read something, and a change of that."""

    class Child(Settings):
        pass

    s, slotted, queue, members = Settings(), Slotted(), collections.deque([1]), {1}
    space, module, k = types.SimpleNamespace(k=1), types.ModuleType("settings"), 1
    child, adam, module.k = Child(), spmd.optim.Adam(groups={"*": {"lr": 0.5}}), 1

    kinds, text, context = enum.Enum("Kinds", {"A": [1]}), io.StringIO("a"), decimal.Context(prec=2)

    def rebind():
        nonlocal k
        k = 3

    def helper(k=1):
        return k

    def stepped():
        params = {"w": np.zeros(4)}
        return adam.update(params, {"w": np.ones(4)}, adam.init(params))[0]["w"]

    return {
        "cell": (lambda: k, rebind),
        "attribute": (lambda: s.own, lambda: setattr(s, "own", 3)),
        "property": (lambda: s.doubled, lambda: setattr(s, "own", 3)),
        "call": (lambda: s(1), lambda: setattr(s, "own", 3)),
        "class": (lambda: child.shared, lambda: setattr(Child, "shared", 3)),
        "shadowed": (lambda: s.shared, lambda: setattr(s, "shared", 3)),
        "new-attribute": (lambda: getattr(s, "ne" + "w", 1), lambda: setattr(s, "new", 3)),
        "in-a-list": (lambda: s.nested["a"][0], lambda: s.nested["a"].insert(0, 3)),
        "in-an-array": (lambda: s.nested["a"][1].item(), lambda: s.nested["a"][1].fill(3)),
        "new-key": (lambda: s.nested.get("b", 1), lambda: s.nested.update(b=3)),
        "slot": (lambda: slotted.k, lambda: setattr(slotted, "k", 3)),
        "asdict": (lambda: dataclasses.astuple(slotted)[0], lambda: setattr(slotted, "k", 3)),
        "namespace": (lambda: space.k, lambda: setattr(space, "k", 3)),
        "module": (lambda: module.k, lambda: setattr(module, "k", 3)),
        "deque": (lambda: queue[-1], lambda: queue.append(3)),
        "set": (lambda: len(members), lambda: members.add(3)),
        "default": (helper, lambda: setattr(helper, "__defaults__", (3,))),
        "method": (lambda: child(1), lambda: setattr(Child, "__call__", lambda self, x: 3)),
        "context": (VARIABLE.get, lambda: VARIABLE.set(VARIABLE.get() + 1)),
        "environment": (lambda: len(os.getenv("K", "")), lambda: os.environ.update(K="abc")),
        "enum": (lambda: kinds["A"].value[0], lambda: kinds.A.value.insert(0, 3)),
        "builtin": (lambda: BUILT_IN, lambda: setattr(builtins, "BUILT_IN", 3)),  # noqa: F821
        "text": (lambda: len(text.getvalue()), lambda: text.write("abc")),
        "decimal": (lambda: float(decimal.Decimal(1) / 3), lambda: setattr(decimal.getcontext(), "prec", 3)),
        "decimal-context": (lambda: float(context.divide(1, 3)), lambda: setattr(context, "prec", 3)),
        "optimizer": (stepped, lambda: adam.groups["*"].update(lr=0.25)),
    }


@pytest.mark.parametrize("name", changes())
def test_whatever_the_function_reads_is_guarded(name, monkeypatch):
    monkeypatch.setenv("K", "a")
    monkeypatch.setattr(builtins, "BUILT_IN", 1, raising=False)
    read, change = changes()[name]
    with decimal.localcontext():
        plan, before = planned(lambda x: x * read()), values(X * read())
        assert values(plan(X)) == before
        change()
        assert values(plan(X)) == values(X * read()) != before


@pytest.mark.parametrize("read", [next, lambda stream: stream.readline()], ids=["next", "readline"])
@pytest.mark.parametrize("kind", ["file", "memory"])
def test_planning_takes_no_line_from_a_stream(kind, read, tmp_path):
    (path := tmp_path / "lines").write_bytes(b"2\n3\n")
    with path.open("rb") if kind == "file" else io.BytesIO(path.read_bytes()) as stream:
        plan = planned(lambda x: x * int(read(stream)))
        assert [values(plan(X)), values(plan(X))] == [values(2 * X), values(3 * X)]


def test_a_pipe_is_refused_and_a_buffer_gets_only_the_writes_of_calls():
    (reading, writing), log = os.pipe(), io.StringIO()
    with open(reading) as pipe, open(writing, "w"), pytest.raises(spmd.Error, match=HERE + "takes items from pipe"):
        planned(lambda x: x * int(pipe.readline()))
    planned(lambda x: x * log.write("a"))(X)
    assert log.getvalue() == "a"


def test_numpys_error_state_is_set_by_calls_alone():
    def quieten(x):
        np.seterr(divide="ignore")
        return x + 1

    plan = planned(quieten)
    for _ in range(3):
        assert np.geterr()["divide"] == "warn"
        with np.errstate():
            plan(X)
            assert np.geterr()["divide"] == "ignore"


def test_an_array_that_is_passed_twice_is_one_object():
    def function(a, b):
        return a + b if a is b else a - b

    plan = planned(function, X, X)
    for b in (X, X.copy(), X):
        assert values(plan(X, b)) == values(function(X, b))
    with pytest.raises(spmd.Error, match=HERE + "compares objects by identity"):
        planned(lambda a: function(a, TABLE))(TABLE)


def test_a_file_is_read_at_each_call(tmp_path):
    np.save(path := tmp_path / "k.npy", 1.0)
    plan = planned(lambda x: x * np.load(path))
    np.save(path, 3.0)
    assert values(plan(X)) == values(3 * X)
    assert plan.check(X) == 0


def test_what_the_function_does_not_read_may_change_freely(work, monkeypatch):
    s, log, options = Settings(), logging.getLogger("quiet"), Slotted()

    def function(x):
        log.debug("shape %s", x.shape)
        if s.own > 5:
            print(time.time(), file=sys.stderr)
        return x * s.own * math.sqrt(options.k) + zeros(4) + isinstance(s, collections.abc.Mapping)

    plan = planned(function)
    for step in range(4):
        s.unread = step
        s.own = 1
        monkeypatch.setitem(globals(), "shape", step)
        assert values(plan(X)) == values(X)
    assert work["trace"] == 1


def test_a_change_may_alter_the_program_and_its_results():
    mode = {"twice": False}
    plan = planned(lambda x: (x.sum(), -x) if mode["twice"] else x + 1, layouts={"x": "x"})
    mode["twice"] = True
    assert [values(x) for x in plan(X)] == [10, values(-X)]
    mode["twice"] = False
    assert values(plan(X)) == values(X + 1)


def test_a_plan_of_symbolic_sizes_follows_changes_too():
    k = [1]
    plan = planned(lambda x: x * k[0], spmd.ArraySpec(("n",), float))
    for k[0], size in itertools.product((1, 2, 3), (2, 4)):
        assert values(plan(X[:size])) == values(X[:size] * k[0])


def test_tracing_at_every_call_is_pointed_out():
    plan = planned(lambda x: x + time.time())
    with pytest.warns(spmd.RetraceWarning, match=HERE + "calls time, so the plan traces it again") as found:
        for _ in range(8):
            plan(X)
    assert len(found) == 1


def test_an_iterator_from_outside_is_refused_before_it_loses_an_item():
    batches = iter([1, 2])
    with pytest.raises(spmd.Error, match=HERE + "batches, an iterator.*pass it as an argument"):
        planned(lambda x: x * next(batches))
    assert [*batches] == [1, 2]


@dataclasses.dataclass
class State:
    u: np.ndarray
    dt: float
    steps: int = 1
    name: str = "heat"

    def scaled(self):
        return self.u * self.dt * self.steps


def test_a_dataclass_is_a_tree_of_arguments(work):
    state = State(X, 1.0)
    plan = planned(State.scaled, state, layouts={"self.u": "x"})
    state.dt = 5.0
    assert values(plan(state)) == values(X * 5)
    assert values(plan(State(-X, 2))) == values(X * -2)
    assert (str(plan.layouts["self.u"]), work["trace"]) == ("x", 1)
    assert values(plan(State(X, 1.0, steps=3))) == values(X * 3)


def test_a_dataclass_may_be_returned_and_passed_back():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Frozen:
        u: np.ndarray
        dt: float
        name: str

    state = Frozen(X, 0.5, "a")
    plan = planned(lambda s: dataclasses.replace(s, u=s.u + s.dt), state, donate="s.u")
    state = plan(plan(state))
    assert (type(state), values(state.u), state.name) == (Frozen, values(X + 1), "a")
    plan.check(state)


def test_containers_keep_their_classes_and_their_order():
    class Pair(NamedTuple):
        a: np.ndarray
        b: float

    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    def function(pair, d, attributes):
        first, second = d.values()
        return Pair(pair.a * pair.b + first - second + attributes.w, pair.b)

    plan = planned(function, Pair(X, 1.0), collections.OrderedDict(p=X, q=X), Attributes(w=X))
    args = Pair(X, 2.0), collections.OrderedDict(q=X, p=3 * X), Attributes(w=-X)
    assert values(plan(*args).a) == values(function(*args).a)


def test_any_other_object_among_the_arguments_is_read_at_each_call():
    first, second = (types.SimpleNamespace(u=X.copy(), dt=dt) for dt in (1.0, 2.0))
    plan = planned(lambda s, x: s.u * s.dt + x, first, X)
    first.u[0] = 9
    assert [values(plan(s, X)) for s in (first, second)] == [values(s.u * s.dt + X) for s in (first, second)]


class Simulation:
    def __init__(self):
        self.u, self.time, self.history = np.zeros(4), 0, []

    def step(self, f):
        self.u = self.u + f
        self.time += 1
        self.history.append({"energy": self.u.sum()})
        return self.u


def test_a_method_changes_its_object_at_each_call_and_not_while_planning_or_checking():
    simulation = Simulation()
    plan = planned(simulation.step, layouts={"f": "x"})
    plan.check(X)
    assert (type(simulation.u), values(simulation.u), simulation.time, simulation.history) == (
        np.ndarray,
        [0] * 4,
        0,
        [],
    )
    plan(X)
    assert values(plan(X)) == values(simulation.u) == values(2 * X)
    assert (simulation.time, simulation.history) == (2, [{"energy": 10}, {"energy": 20}])
    assert (type(simulation.u), type(simulation.history[0]["energy"])) == (np.ndarray, np.float64)


def test_counters_and_prints_happen_once_for_each_call(capsys, monkeypatch):
    monkeypatch.setitem(globals(), "COUNT", 0)
    calls = np.zeros(1)

    def function(x):
        global COUNT
        COUNT += 1
        calls[0] += 1
        print("call", COUNT)
        return x * COUNT

    plan = planned(function)
    capsys.readouterr()
    assert [values(plan(X))[0] for _ in range(3)] == [1, 2, 3]
    assert (COUNT, calls[0], capsys.readouterr().out) == (3, 3, "call 1\ncall 2\ncall 3\n")


def test_a_refused_function_leaves_its_object_as_it_was():
    simulation = Simulation()
    with pytest.raises(spmd.Error, match="decide a branch"):
        planned(lambda x: simulation.step(x).sum() > 0 and x)
    assert (type(simulation.u), simulation.time, simulation.history) == (np.ndarray, 0, [])


def advance(s):
    s["u"] = s["u"] * 2
    s["t"] += 0.5


def test_a_dict_among_the_arguments_is_updated_without_tracing_again(work):
    s = {"u": X, "t": 0.0}
    plan = planned(advance, s)
    assert s == {"u": X, "t": 0.0}
    plan.check(s), plan(s), plan(s)
    assert (values(s["u"]), s["t"], type(s["u"]), type(s["t"])) == (values(4 * X), 1.0, np.ndarray, float)
    assert work["trace"] == 1


def test_an_updated_argument_stays_sharded_if_it_was():
    s = {"u": spmd.from_local([X[:2], X[2:]], "x=2", "x"), "t": 0.0}
    plan = planned(advance, s, donate="s.u")
    plan(s), plan(s)
    assert (str(s["u"].layout), values(s["u"])) == ("x", values(4 * X))


def test_lists_and_dataclasses_among_the_arguments_are_updated():
    def function(state, pair, log):
        state.u, state.steps = state.u + state.dt, state.steps + 1
        pair[0], pair[1] = pair[1], pair[0] + pair[1]
        log.append((state.steps, state.u.max()))

    ours, theirs = ((State(X, 0.5), [X, -2 * X], []) for _ in range(2))
    plan = planned(function, *ours)
    for _ in range(3):
        plan(*ours), function(*theirs)
    np.testing.assert_equal([vars(ours[0]), *ours[1:]], [vars(theirs[0]), *theirs[1:]])


def test_an_argument_that_can_also_be_reached_from_outside_may_not_be_changed():
    x, s = X.copy(), {"u": X, "t": 0.0}

    def writes(y):
        y += 1
        return y * x

    for function, argument in (writes, x), (lambda d: advance(d) or s["u"], s):
        with pytest.raises(spmd.Error, match="in two ways"):
            planned(function, argument)(argument)
    assert values(x) == values(s["u"]) == values(X)


def test_a_stored_view_is_refused():
    kept = []
    with pytest.raises(spmd.Error, match=HERE + r"stores a view in kept.*\.copy\(\)"):
        planned(lambda x: kept.append(x[1:]))
    assert kept == []


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(4)])
@pytest.mark.parametrize("run", [lambda f: planned(f)(X), lambda f: spmd.grad(lambda x: (f(x) * x).sum() / 2)(X)])
def test_a_cached_helper_works_in_the_plan_and_outside_it(cache, run):
    grid = cache(lambda n: np.arange(n) * 0.5)
    assert values(run(lambda x: x * grid(4))) == [0, 1, 3, 6]
    assert (type(grid(4)), values(grid(4))) == (np.ndarray, [0, 0.5, 1, 1.5])


def test_a_cache_is_read_at_each_call(monkeypatch):
    grid = functools.cache(lambda n: np.ones(n) * SCALE)
    plan = planned(lambda x: x * grid(4))
    plan(X), plan(X)
    grid(4)[:] = 2
    assert values(plan(X)) == values(2 * X)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    grid.cache_clear()
    assert values(plan(X)) == values(3 * X)


def test_a_cache_of_the_users_own_gets_real_arrays_and_then_needs_no_more_traces(work):
    class Model:
        @functools.cached_property
        def grid(self):
            return np.arange(4) * 0.5

    model, tables = Model(), {}
    plan = planned(lambda x: x * model.grid + tables.setdefault(4, np.ones(4)))
    assert (vars(model), tables) == ({}, {})
    assert [values(plan(X)) for _ in range(6)] == [[1, 2, 4, 7]] * 6
    assert (type(model.grid), type(tables[4]), work["trace"]) == (np.ndarray, np.ndarray, 3)


def test_an_eager_gradient_stores_real_arrays():
    losses = []
    assert values(spmd.grad(lambda x: losses.append((x * x).sum()) or losses[-1])(X)) == values(2 * X)
    assert (losses, type(losses[0])) == ([30], np.float64)


def test_a_library_fills_its_own_new_array_and_reads_its_own_settings(library):
    helper = library("""
        from numpy import empty
        SCALE = 1

        def allocate():
            return np.zeros(4), empty(4)

        def reverse(x):
            out, other = allocate()
            other[:] = SCALE
            for i in range(4):
                out[i] = x[3 - i]
            return out * other

        def window():
            return np.frombuffer(memoryview(np.ones(4)))
    """)
    plan = planned(lambda x: helper.reverse(x) * helper.window())
    assert values(plan(X)) == [4, 3, 2, 1]
    helper.SCALE = 2
    assert values(plan(X)) == [8, 6, 4, 2]


def test_a_module_that_is_first_imported_while_tracing_gets_real_arrays(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text(
        "from numpy import ones\nimport numpy as np\nTABLE = np.zeros(4) + ones(4)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def function(x):
        import late_module

        return x + late_module.TABLE

    plan = planned(function)
    module = sys.modules["late_module"]
    assert (type(module.TABLE), module.ones is np.ones) == (np.ndarray, True)
    module.TABLE += 1
    assert values(plan(X)) == values(X + 2)
    del sys.modules["late_module"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros(4, ml_dtypes.bfloat16),
        lambda: np.full(4, 1, dtype="bfloat16"),
        lambda: np.array([1, 2, 3, 4], ml_dtypes.bfloat16),
        lambda: np.ones_like(TABLE),
        lambda: np.zeros((2, 2), order="F").reshape(4).copy(),
        lambda: zeros(4),
        lambda: importlib.import_module("numpy").empty(4),
    ],
)
def test_new_arrays_can_be_filled(make):
    def function(x):
        (out := make())[:] = x
        return out

    found = np.asarray(planned(function)(X))
    assert (found.dtype, found.tolist()) == (make().dtype, values(X))


def test_tracing_leaves_nothing_behind_and_keeps_a_profiler():
    before, xp = dict(globals()), np
    with cProfile.Profile() as profile:
        plan = planned(lambda x: (x + zeros(4)) * (xp is np) * (type(x) is np.ndarray))
        assert sys.getprofile() in (profile, None) and math.lgamma(1) == 0
    assert any("lgamma" in str(entry.code) for entry in profile.getstats())
    assert values(plan(X)) == values(X)
    assert type(np) is types.ModuleType and globals().keys() == before.keys()
    assert all(x is before[name] for name, x in globals().items())


def test_a_saved_plan_has_the_outside_values_of_the_time_of_saving(tmp_path):
    k = np.ones(4)
    plan = planned(lambda x, h: x * k if h > 0 else x, X, 1.0)
    k[:] = 2
    plan.save(path := tmp_path / "plan.json")
    assert values(spmd.load_plan(path)(X, 1.0)) == values(2 * X)
    with pytest.raises(spmd.Error, match=r"h was 1\.0 when"):
        spmd.load_plan(path)(X, -1.0)
    for function, args in (DRAWS["generator"], [X]), (DRAWS["clock"], [X]), (advance, [{"u": X, "t": 0.0}]):
        with pytest.raises(spmd.Error, match="which a saved plan cannot"):
            planned(function, *args).save(path)


def test_a_function_that_numpy_calls_back_may_not_outlive_what_it_reads():
    def function(x):
        for k in (2, 3):
            x = np.apply_along_axis(lambda row: row * k, 0, x)  # noqa: B023
        return x

    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(spmd.Error, match=HERE + "reads k, which changes"):
            planned(function)
        with pytest.raises(spmd.Error, match=HERE + "cannot change RNG"):
            planned(lambda x: np.apply_along_axis(lambda row: row * RNG.random(), 0, x))


def test_nested_results_are_not_taken_for_a_shape_and_a_dtype():
    (a, b), c = planned(lambda x: ((x + 1, x + 2), x + 3))(X)
    assert [values(a), values(b), values(c)] == [values(X + n) for n in (1, 2, 3)]
