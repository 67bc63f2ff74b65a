"""A traced value acts as the array or the number that it stands for, or refuses."""

import copy
import functools
import inspect
import json
import math
import pickle
import warnings
from collections.abc import Iterable, Sequence
from numbers import Real

import numpy as np
import pytest
from numpy.testing.overrides import get_overridable_numpy_array_functions

import spmd

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.arange(1.0, 5)
A = np.arange(1.0, 7).reshape(2, 3)
HERE = r"test_array_interface.py:\d+: .*"


def result(function, *args, **options):
    return spmd.plan(function, *args, mesh="x=2", **options)(*args)


def assert_same(found, expected):
    if isinstance(expected, tuple | list):
        assert len(found) == len(expected)
        return [*map(assert_same, found, expected)]
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return np.testing.assert_allclose(found, expected, 1e-6, 1e-9)


def agrees(function, *args):
    """False if it is refused, which must be at the user's line."""
    expected = function(*(theirs := copy.deepcopy(args)))
    try:
        found = result(function, *(ours := copy.deepcopy(args)))
    except spmd.Error as error:
        assert error.source.file == __file__
        return False
    assert_same((found, *ours), (expected, *theirs))
    return True


def writing(view):
    """Writes through what `view` gives, and then to its base. Both must show in the other just as in NumPy."""

    def function(a):
        base = a.copy("K")
        part = view(base)
        part = part[0] if isinstance(part, tuple | list) else part
        base += 10
        seen = part + 0
        if isinstance(part, np.ndarray):
            part[...] = 0
        return base, seen, part

    return function


def following(view):
    def function(a):
        part = view(base := a.copy("K"))
        base += 10
        return base, part

    return function


def sets_shape(x):
    c = x.copy()
    c.shape = (2, 1)
    return c - x


def sets(name, value):
    return lambda x: setattr(c := x.copy(), name, value) or c


def writes_imag(z):
    z = z.copy()
    z.imag[:] = 0
    return z


def catches(attempt):
    def function(x):
        try:
            s = attempt(x)
        except Exception:
            s = 1.0
        return x / s

    return function


def raises_inside(x):
    with np.errstate(divide="raise"):
        return 1 / x


def shuffles(x):
    np.random.default_rng(0).shuffle(rows := np.array([[1.0, 2], [3, 4], [5, 6]]))
    return rows * x[0]


def writes_behind_a_librarys_view(x):
    total = np.zeros(4)
    seen = np.lib.stride_tricks.as_strided(total, (4,), (8,))
    total += x
    return seen + x


MASKED = np.ma.array(X, mask=[0, 0, 1, 1])
REFUSED = {
    "shape": (sets_shape, [X[:2]], "x.reshape"),
    "dtype": (sets("dtype", np.int64), [X], "astype"),
    "strides": (sets("strides", (0,)), [X], "sliding_window_view"),
    "flat": (sets("flat", 0), [X], "x.ravel"),
    "caught-float": (catches(lambda x: float(x.max())), [X], "Python number.*The function caught this"),
    "caught-attribute": (catches(lambda x: x.flags.c_contiguous + 1), [X], "ndarray.flags"),
    "caught-mask": (catches(lambda x: len(x[x > 2])), [X], "mask's values"),
    "caught-round": (catches(lambda x: round(x.max())), [X], "Python number"),
    "caught-pickle": (catches(lambda x: pickle.loads(pickle.dumps(x))), [X], "pickled"),
    "caught-buffer": (catches(lambda x: len(memoryview(x))), [X], "real array.*The function caught this"),
    "caught-method": (catches(lambda x: np.ndarray.sum(x)), [X], "real array"),
    "caught-json": (catches(lambda x: len(json.dumps(x.sum()))), [X], "real array"),
    "iterable": (lambda x: x * isinstance(x[0], Iterable), [X], "np.ndim"),
    "in-a-list": (lambda x: print([x]) or x, [X], "Return it, and print"),
    "memory-order": (lambda a: a.T.ravel("K"), [A], "order='C' or"),
    "any-order": (lambda a: a.T.reshape(-1, order="A"), [A], "order='C' or"),
    "flatten": (lambda a: a.T.flatten("K"), [A], "order='C' or"),
    "masked": (lambda x: (x * MASKED).sum(), [X], "MaskedArray would lose"),
    "masked-in-a-list": (lambda x: np.concatenate([x, MASKED]), [X], "MaskedArray would lose"),
    "masked-without-rule": (lambda x: np.kron(x, MASKED), [X], "MaskedArray would lose"),
    "matrix": (lambda a: a * np.matrix(A.T), [A], "matrix would lose"),
    "errstate": (raises_inside, [X - 1], "around the call of the plan"),
    "frompyfunc": (lambda x: np.frompyfunc(abs, 1, 1)(x), [X], "Python objects.*spmd.op"),
    "printed": (lambda x: print(f"{x.sum():.2f}") or x, [X], "Return it, and print"),
    "text": (lambda x: x * len(str(x)), [X], "Return it, and print"),
    "shares-memory": (lambda x: x * np.shares_memory(x, x[1:]), [X], "Ask outside"),
    "shuffle": (shuffles, [X], "rng.permutation"),
    "library-view": (writes_behind_a_librarys_view, [X], "would not see the write"),
}


@pytest.mark.parametrize(("function", "args", "message"), REFUSED.values(), ids=REFUSED)
def test_what_a_traced_value_cannot_do_is_refused_with_the_way_out(function, args, message):
    with pytest.raises(spmd.Error, match=HERE + message):
        result(function, *args)


def test_a_file_is_not_overwritten_with_sample_data(tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    with pytest.raises(spmd.Error, match="save the result"):
        result(lambda x: np.save(path, x) or x, -X)
    assert np.load(path).tolist() == X.tolist()


@functools.singledispatch
def doubled(x):
    return x


doubled.register(np.ndarray, lambda x: 2 * x)


def carries_on(x):
    x = x.copy()
    for place, value in enumerate(totals := np.ones(4)):
        totals[place + 1 :] += value
    return x * totals


def changes_an_operand_later(x):
    weights = np.linspace(0, 1, 4)
    y = np.convolve(x, weights)
    weights *= 2
    return y


CLASS_OF = type
AGREED = {
    "atleast_3d": (writing(np.atleast_3d), A),
    "rot90": (writing(np.rot90), A),
    "rollaxis": (writing(lambda a: np.rollaxis(a, 1)), A),
    "dsplit": (writing(lambda a: np.dsplit(a[None], 3)), A),
    "conj": (writing(lambda a: a.conj()), A),
    "view": (writing(lambda a: a.view()), A),
    "einsum-diagonal": (following(lambda a: np.einsum("ii->i", a[:, :2])), A),
    "real": (following(lambda z: z.real), A * 1j + 1),
    "set-real": (sets("real", 7), A),
    "isinstance": (lambda x: x * 2 if isinstance(x, np.ndarray) else x, X),
    "type": (lambda x: x * 2 if type(x) is np.ndarray else x, X),
    "type-by-another-name": (lambda x: x * 2 if CLASS_OF(x) is np.ndarray else x, X),
    "dispatch": (doubled, X),
    "scalar-classes": (
        lambda x: [isinstance(x[0], k) + x for k in (np.ndarray, np.floating, float, Real, Sequence)],
        X,
    ),
    "isscalar": (lambda x: [np.isscalar(y) + 2 * hasattr(y, "__len__") + x for y in (x, x[0], x[0, ...])], X),
    "equals-none": (lambda x: (x == None, x.sum() != "auto"), X),  # noqa: E711
    "contains": (lambda x: x * (3 in np.array([[1, 2], [3, 4]])), X),
    "ravel-in-order": (lambda a: (a.ravel("K"), a.flatten("A"), a.T.flatten("F")), A),
    "iteration": (carries_on, X),
    "integer-inverse": (np.linalg.inv, np.array([[2, 1], [1, 3]])),
    "integer-solve": (lambda a: np.linalg.solve(a, a[0]), np.array([[2, 1], [1, 3]])),
    "integer-cholesky": (lambda a: np.linalg.cholesky(a), np.array([[2, 1], [1, 3]])),
    "late-change": (changes_an_operand_later, X),
    "imag": (writes_imag, X * 1j),
    "caught-as-in-numpy": (catches(lambda x: x[9]), X),
}


@pytest.mark.parametrize(("function", "x"), AGREED.values(), ids=AGREED)
def test_it_acts_as_an_array(function, x):
    assert_same(result(lambda x: function(x), x), function(x))


def safe_inverse(x, h):
    try:
        return x * (1 / h)
    except ZeroDivisionError:
        return -x


NUMBERS = [
    lambda x, h: x * ((h > 0) + (h > 1)),
    lambda x, h: x * (-(h > 0) - (h > 1) * 3) + ((h > 0) & (h < 3)),
    lambda x, h: x * 2 if h > 1 else x - h,
    lambda x, h: x * math.sqrt(abs(h)) + round(h) + int(h) + max(h, 1),
    lambda x, h: x * h**0.5,
    lambda x, h: x * (h * 1j),
    lambda x, h: x * isinstance(h, float) + h.is_integer() + {2.0: 7}.get(h, 0),
    lambda x, h: x * divmod(h, 0.75)[1] + np.float32(h),
    lambda x, h: spmd.nn.layer_norm(x, eps=abs(h) + 1),
    lambda x, h: np.percentile(x, abs(h)),
    lambda x, h: x.astype(np.result_type(x, h)),
    safe_inverse,
]


@pytest.mark.parametrize("function", NUMBERS, ids=lambda f: f"line-{f.__code__.co_firstlineno}")
def test_a_float_argument_acts_as_a_python_float(function):
    plan = spmd.plan(function, x := X.astype(np.float32), 2.0, mesh="x=2")
    for h in (2.0, 0.5, -4.0, 0.0, 2.0):
        assert_same(plan(x, h), function(x, h))


def test_a_numpy_number_in_place_of_a_float_promotes_as_in_numpy():
    plan = spmd.plan(lambda x, h: x * h, x := X.astype(np.float32), 2.0, mesh="x=2")
    assert [plan(x, h).dtype for h in (np.float64(2), 2.0)] == [np.float64, np.float32]


def test_an_argument_in_another_memory_order_is_reshaped_as_numpy_would():
    plan = spmd.plan(lambda a: a.ravel("K"), A, mesh="x=2")
    with pytest.raises(spmd.Error, match="follows the strides"):
        plan(np.asfortranarray(A))


@pytest.mark.parametrize("size", [4, 400_000])
def test_floating_point_errors_are_raised_as_the_caller_says(size):
    plan = spmd.plan(lambda x: 1 / (x - 1) + 2, x := np.arange(float(size)), mesh="x=2", layouts={"x": "x"})
    assert np.asarray(plan(x))[1] == np.inf
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        plan(x)


def test_floating_point_errors_that_the_function_ignores_give_no_warning():
    with warnings.catch_warnings(action="error"):
        assert np.asarray(result(np.errstate(divide="ignore")(lambda x: 1 / x), X - 1))[0] == np.inf


OPERANDS = {
    "matrix": np.array([[4.0, 1], [1, 3]]),
    "vector": np.array([1.0, 2, 4, 7]),
    "cube": np.arange(8).reshape(2, 2, 2),
    "complex": np.array([[4, 1j], [-1j, 3]]),
}
REST = [(), (0,), (1,), (2,), (0, 1), ((-1,),), (float,), (OPERANDS["matrix"],)]


def disagreements(calls):
    """Of the calls that NumPy accepts, those that neither agree nor are refused; and how many agree."""
    wrong, agreed = [], 0
    for name, call in calls:
        for kind, a in OPERANDS.items():
            accepted = []
            for rest in REST:
                for way in (writing, following):
                    function = way(lambda a, call=call, rest=rest: call(a, *copy.deepcopy(rest)))
                    try:
                        parts = function(a.copy())
                        is_numeric = all(np.asarray(x).dtype.kind in "biufc" for x in parts[:2])
                    except Exception:
                        continue
                    if is_numeric and len(accepted) < 2:
                        accepted.append((rest, function))
                    break
            for rest, function in accepted:
                try:
                    agreed += agrees(function, a)
                except Exception as error:
                    wrong.append(
                        f"{name}({kind}, *{rest}): {type(error).__name__} {' '.join(str(error).split())[:150]}"
                    )
    return wrong, agreed


def test_every_attribute_of_an_array_agrees_or_is_refused():
    def use(name):
        return lambda a, *rest: found(*rest) if callable(found := getattr(a, name)) else found

    names = {name for name in dir(np.ndarray) if not name.startswith("_")} - {"dump", "tofile"}
    wrong, agreed = disagreements((name, use(name)) for name in sorted(names))
    assert (wrong, agreed > 200) == ([], True)


@pytest.mark.parametrize("part", range(4))
def test_every_numpy_function_agrees_or_is_refused_and_its_views_are_views(part):
    # These give what happened to be in memory, or use files.
    left_out = ("empty", "save", "load", "genfromtxt", "fromfile", "ones", "zeros", "full", "eye", "tri", "identity")
    functions = {f"{x.__module__}.{x.__name__}": x for x in get_overridable_numpy_array_functions()}
    # Those for records and text are listed only once something has imported them.
    others = ("numpy.lib.recfunctions", "numpy.strings", "numpy.char")
    names = sorted(name for name, x in functions.items() if inspect.getmodule(x) and not name.startswith(others))
    names = [x for x in names if not x.rpartition(".")[2].startswith(left_out) or x.endswith(("s_like", "l_like"))]
    public = (functools.reduce(getattr, name.split(".")[1:], np) for name in names)
    wrong, agreed = disagreements([*zip(names, public)][part::4])
    assert (wrong, agreed > 150) == ([], True)
