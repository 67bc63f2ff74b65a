"""Records a NumPy call on sharded arrays. Ufuncs, slices and writes, which make up most programs, need no trace."""

from __future__ import annotations

import math
import operator
import sys
import warnings
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import FrameType
from typing import Any

import numpy as np

from spmd.api.lazy.calls import Call, Kind, Outcome, Result, call_of, outcome_of, template_of
from spmd.api.lazy.forms import MOST_MEMOIZED, Form, Viewed, form_of, viewed
from spmd.api.lazy.replay import ASSIGN
from spmd.api.lazy.tape import LISTENERS, Lazy, Tape, refuse_write
from spmd.errors import Error, NoRuleWarning, SlowLoopWarning, is_user_file, user_line
from spmd.frontend.numpy.fallback import WRITERS, no_rule
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.block import Array, Block, Shape
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import Factor
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import DType, is_float, native
from spmd.rules.ops.elementwise import UFUNCS
from spmd.rules.recorder import RECORDER
from spmd.runtime.arrays import SAME_ARRAYS, blocks_of, copy_axes, gathered, own_blocks

COPY = call_of(np.copy)
# A loop is called slow after it has read or written this many single elements, with no large op between them.
MANY_ELEMENTS = 64
# Where a call needs the values of a plain array, one of up to this size becomes part of the call.
MOST_FIXED = 64
_NUMBERS = (int, float, complex)
_warned: weakref.WeakSet[Any] = weakref.WeakSet()


def root_of(x: Lazy) -> Lazy:
    return x if x._base is None else x._base


def is_numeric(dtype: DType) -> bool:
    return dtype.kind in "biufc" or is_float(dtype)


def outer_frame() -> FrameType:
    """The innermost one outside spmd."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("spmd."):
        frame = frame.f_back
    return frame


def warn(message: str, category: type[Warning]) -> None:
    frame = outer_frame()
    while frame.f_back and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(
        f"{user_line()}: {message}", category, frame.f_code.co_filename, frame.f_lineno, registry=registry
    )


def default_layout(mesh: ProcessMesh, shape: Shape) -> DistAttr:
    """All axes split the first dim that shares out well, or else the longest."""
    even = (dim for dim, size in enumerate(shape) if size >= 4 * mesh.size or (size and not size % mesh.size))
    split = next(even, shape.index(max(shape)) if shape else 0)
    return DistAttr(mesh, tuple((Factor(size, mesh.names * (dim == split)),) for dim, size in enumerate(shape)))


def distributed(tape: Tape, whole: Array, layout: DistAttr | None = None) -> Any:
    """From an array that every rank has. Only the blocks are read."""
    layout, dtype = layout or default_layout(tape.mesh, whole.shape), native(whole.dtype)
    blocks = {rank: np.array(x, dtype, order="C") for rank, x in blocks_of(whole, layout, tape.communicator).items()}
    x = tape.kind(layout, dtype, blocks, tape.communicator, tape.mesh)
    strides = [abs(stride) for stride, size in zip(whole.strides, whole.shape) if size > 1]
    x._tape, x._form = tape, form_of(whole.shape, dtype, strides == sorted(strides, reverse=True))
    return x


def copied(x: Lazy, frame: FrameType | None = None) -> Any:
    return root_of(x)._tape.add(COPY, (x,), [form_of(x._form.shape, x._dtype, True)], frame or outer_frame())[0]


def stored(x: Lazy) -> Any:
    """It, or if it is a view a copy, once the ops that it waits for have run."""
    own_blocks(x := x if x._base is None else copied(x))
    return x


def whole(x: Lazy) -> Array:
    """A copy that every rank has."""
    layout = (x := stored(x))._layout
    for listener in LISTENERS if layout.split_axes and x._form.shape else ():
        least = min(math.prod(layout.block(rank).shape) for rank in layout.mesh.ranks)
        listener.moved(user_line(), "gather", (math.prod(layout.shape) - least) * x._dtype.itemsize)
    return gathered(x)


def scalar(x: Lazy) -> Any:
    """The only element of an array with no dims."""
    step, root = x._form.step, root_of(x)
    with root._tape.lock:
        if x._base is None or (len(x._form.skeleton) == 1 and not isinstance(step, Viewed) and _is_plain(root)):
            return _element(root, step) if _is_plain(root) else whole(x)[()]
        return whole(x)[()]


def _is_plain(root: Lazy) -> bool:
    own_blocks(root)
    return not root._layout.partial and root._layout.mesh == root._mesh


def _position(block: Block, index: Sequence[Any]) -> tuple[int, ...] | None:
    found = []
    for rest, ranges in zip(index, block.dims):
        position, stride = 0, 1
        for size, start, stop in reversed(ranges):
            rest, digit = divmod(rest, size)
            if not start <= digit < stop:
                return None
            position, stride = position + (digit - start) * stride, stride * (stop - start)
        found.append(position)
    return tuple(found)


def _element(root: Lazy, index: Any) -> Any:
    layout, communicator = root._layout, root._communicator
    places = ((rank, block, _position(layout.block(rank), index)) for rank, block in own_blocks(root).items())
    own = [(rank, block[place]) for rank, block, place in places if place is not None]
    if not (communicator.checks and layout.split_axes):
        return own[0][1]
    if not communicator.checks.compare("a read of one element", hash((root._serial, index))):
        raise Error(f"The ranks read different elements. {SAME_ARRAYS}")
    # Added up as integers, the one rank's bits arrive as they are.
    part, total = np.zeros((2, -(-root._dtype.itemsize // 8)), np.int64)
    if own and not any(layout.mesh.coords(own[0][0])[axis] for axis in copy_axes(layout)):
        part.view(root._dtype)[0] = own[0][1]
    (rank,) = communicator.ranks
    communicator.combine(tuple(layout.mesh.ranks), {rank: part}, {rank: total}, "sum")
    return total.view(root._dtype)[0]


def count_element(tape: Tape) -> None:
    tape.elements += 1
    if not tape.elements % MANY_ELEMENTS and (code := outer_frame().f_code) not in _warned:
        _warned.add(code)
        tape.elements = 1
        advice = "Work on slices or whole arrays, or gather the array once with np.asarray."
        warn(f"This loop reads or writes a sharded array element by element, which is slow. {advice}", SlowLoopWarning)


def as_operand(tape: Tape, x: Any) -> Any:
    """An array with no dims is a number, and one that lies on other ranks is gathered."""
    if not isinstance(x, Lazy):
        return x
    if not x._form.shape:
        return scalar(x)
    own = root_of(x)._tape
    is_near = own is tape or (own.communicator.checks is tape.communicator.checks and own.mesh.size == tape.mesh.size)
    return x if is_near else whole(x)


def assign(target: Lazy, new: Any, frame: FrameType | None) -> None:
    root, form = root_of(target), target._form
    tape, new = root._tape, as_operand(root._tape, new)
    if isinstance(new, Lazy):
        if root_of(new) is root and new._form is form:
            return refuse_write(target)
    elif not (isinstance(new, np.ndarray) and new.ndim and is_numeric(new.dtype)):
        converted = np.empty(np.shape(new), form.dtype)
        converted[...] = new
        new = converted[()]
    if (shape := new.shape) and shape != form.shape:
        lead = max(len(shape) - len(form.shape), 0)
        if any(size not in (1, own) for size, own in zip(shape[::-1], (*form.shape[::-1], *[1] * lead))):
            raise ValueError(f"could not broadcast input array from shape {shape} into shape {form.shape}")
    with tape.lock:
        is_element = not form.shape and not shape and len(form.skeleton) == 1 and not isinstance(form.step, Viewed)
        if is_element and root._number is None and not root._is_borrowed and _is_plain(root):
            refuse_write(target)
            for rank, block in own_blocks(root).items():
                if (place := _position(root._layout.block(rank), form.step)) is not None:
                    block[place] = new
            tape.unchecked = hash((tape.unchecked, form.step, zlib.crc32(np.complex128(new).data)))
        else:
            tape.add(ASSIGN, (target, new), (), frame, written=(0,))


_APPLIED: dict[tuple[Any, ...], tuple[Call, list[Form], tuple[tuple[int, Any], ...]]] = {}


def apply_ufunc(tape: Tape, ufunc: np.ufunc, operands: Sequence[Any], frame: FrameType) -> Any:
    """NotImplemented unless it is an ordinary call of a ufunc that has one result and a rule."""
    key = (ufunc, *[x._form if isinstance(x, Lazy) and x._tape is tape else type(x) for x in operands])
    if (found := _APPLIED.get(key)) is None:
        recurs = all(
            x._tape is tape and x.ndim if isinstance(x, Lazy) else isinstance(x, (*_NUMBERS, np.generic))
            for x in operands
        )
        operands = [np.asarray(x) if type(x) in (list, tuple) else as_operand(tape, x) for x in operands]
        operands = [x[()] if type(x) is np.ndarray and not x.ndim else x for x in operands]
        if not any(isinstance(x, Lazy) for x in operands):
            return ufunc(*operands)
        if (found := _applied(ufunc, operands)) is None:
            return NotImplemented
        if recurs:
            if len(_APPLIED) >= MOST_MEMOIZED:
                _APPLIED.clear()
            _APPLIED[key] = found
    call, forms, casts = found
    if casts:
        operands = [*operands]
        try:
            for place, cast in casts:
                operands[place] = cast(operands[place])
        except OverflowError:
            return NotImplemented
    return tape.add(call, operands, forms, frame)[0]


def _applied(ufunc: np.ufunc, operands: Sequence[Any]) -> tuple[Call, list[Form], tuple[tuple[int, Any], ...]] | None:
    kinds, shapes, is_ordered = list[Any](), list[Any](), True
    for x in operands:
        if type(x) in _NUMBERS or type(x) is bool:
            kinds.append(np.dtype(bool) if type(x) is bool else type(x))
        elif (isinstance(x, Lazy | np.generic) or type(x) in (np.ndarray, np.memmap)) and is_numeric(x.dtype):
            kinds.append(x.dtype)
            is_ordered = is_ordered and (x._form.is_ordered if isinstance(x, Lazy) else not x.flags.fnc)
        else:
            return None
        shapes.append(getattr(x, "shape", ()))
    if ufunc is np.matmul and all(0 < len(shape) <= 2 for shape in shapes):
        if shapes[0][-1] != shapes[1][0]:
            raise ValueError(f"matmul: shapes {shapes[0]} and {shapes[1]} are not aligned")
        shape, is_ordered = shapes[0][:-1] + shapes[1][1:], True
    elif ufunc in UFUNCS and ufunc.nout == 1:
        shape = max(shapes) if len({*shapes} - {()}) == 1 else np.broadcast_shapes(*shapes)
    else:
        return None
    loop = _loop(ufunc, *kinds)
    # An integer to a negative power fails.
    if not shape or (ufunc is np.power and loop[-1].kind in "iu"):
        return None
    casts = tuple((place, dtype.type) for place, (dtype, own) in enumerate(zip(loop, shapes)) if not own)
    return call_of(ufunc), [form_of(shape, loop[-1], is_ordered)], casts


@lru_cache(maxsize=1 << 10, typed=True)
def _loop(ufunc: np.ufunc, *kinds: Any) -> tuple[DType, ...]:
    return ufunc.resolve_dtypes((*kinds, None))


def apply(tape: Tape, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Any call. One that cannot be recorded runs at once, on gathered operands."""
    given = leaves((tuple(args), dict(kwargs))).values()
    has_rule = all(_is_recordable(tape, x) for x in given) and not RECORDER.get()
    for is_operand in (_varies, _is_array) if has_rule else ():
        operands: list[Any] = []
        fixed = (
            (args, kwargs) if is_operand is _varies else map_leaves(lambda _, x: as_operand(tape, x), (args, kwargs))
        )
        template = template_of(tuple(fixed), is_operand, operands)
        kinds = tuple(map(_kind, operands))
        if not any(isinstance(x, Lazy) for x in operands):
            break
        if (outcome := outcome_of(call_of(function, template), kinds)) is None:
            continue
        if any(not isinstance(operands[place], Lazy) for place in outcome.written):
            return on_gathered(tape, function, args, kwargs, is_expected=True)
        # The numbers among the arguments of a view are part of it.
        if is_operand is _is_array or len(operands) == 1 or not any(_is_view(x) for x in outcome.results):
            return _recorded(
                tape, function, template, operands, outcome, has_order="F" in (x for x in given if isinstance(x, str))
            )
    return on_gathered(tape, function, args, kwargs, is_expected=all(not x.ndim for x in given if isinstance(x, Lazy)))


def _is_recordable(tape: Tape, x: Any) -> bool:
    if isinstance(x, Lazy):
        return not x._form.shape or as_operand(tape, x) is x
    if isinstance(x, np.ndarray):
        return type(x) in (np.ndarray, np.memmap) and is_numeric(x.dtype)
    return isinstance(x, slice) or type(x).__hash__ is not None


def _kind(x: Any) -> Kind:
    if isinstance(x, np.ndarray):
        return x.shape, native(x.dtype), x.flags.c_contiguous
    return x._form.kind if isinstance(x, Lazy) else type(x)


def _varies(x: Any) -> bool:
    return isinstance(x, Lazy | np.ndarray | np.floating) or type(x) is float


def _is_array(x: Any) -> bool:
    return isinstance(x, Lazy) or (isinstance(x, np.ndarray) and x.size > MOST_FIXED)


def _is_view(x: Any) -> bool:
    return isinstance(x, Result) and x.of is not None and not x.is_operand


def _recorded(tape: Tape, function: Any, template: Any, operands: list[Any], outcome: Outcome, has_order: bool) -> Any:
    values, made, doubtful = [*outcome.results], dict[int, Form](), dict[int, Lazy]()
    for number, result in enumerate(outcome.results):
        if not isinstance(result, Result):
            continue
        base: Any = None if result.of is None else operands[result.of]
        is_view = isinstance(base, Lazy) and not result.is_operand and not result.is_scalar
        shares = is_view and (_shares(base, function, result, has_order) if len(operands) == 1 else None)
        if result.is_operand:
            values[number] = base
        elif shares:
            step = Viewed(call_of(function, template).results, number)
            values[number] = view_of(base, viewed(base._form, step, result.shape, result.dtype, result.is_read_only))
        else:
            is_ordered = result.in_c_order or (is_view and shares is False)
            made[number] = form_of(result.shape, result.dtype, is_ordered)
            doubtful |= {number: base} if shares is None else {}
    if made or outcome.written:
        call = call_of(function, template, tuple(made))
        results = tape.add(call, operands, [*made.values()], outer_frame(), outcome.written, outcome.may_fail)
        for number, x in zip(made, results):
            result = outcome.results[number]
            values[number] = scalar(x).item() if result.is_python_number else scalar(x) if result.is_scalar else x
            if number in doubtful:
                _may_share(x, doubtful[number])
    return map_leaves(lambda _, number: values[number], outcome.nesting)


def _shares(base: Lazy, function: Any, result: Result, has_order: bool) -> bool | None:
    """Whether NumPy would give a view. None if that cannot be told."""
    if not result.is_ambiguous:
        return True
    if (model := base._form.model) is None or has_order:
        return None
    if function is not np.reshape:
        return False if function in (np.ravel, np.ascontiguousarray) else None
    try:
        model.reshape(result.shape, copy=False)
    except ValueError:
        return False
    return True


def _may_share(x: Lazy, base: Lazy) -> None:
    root = root_of(base)
    x._maybe_shared = (weakref.ref(root),)
    root._maybe_shared = (*(other for other in root._maybe_shared if other() is not None), weakref.ref(x))


def view_of(base: Lazy, form: Form) -> Any:
    (root := base if base._base is None else base._base)._has_views = True
    return root._tape.new(form, root)


def on_gathered(
    tape: Tape, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], is_expected: bool = False
) -> Any:
    """Runs it on every rank. Unless that `is_expected`, it warns, and its results are sharded again."""
    given = leaves((tuple(args), dict(kwargs))).values()
    arrays = {id(x): x for x in given if isinstance(x, Lazy)}
    if any(isinstance(x, str) and x in ("K", "A") for x in given) and not all(
        x._form.is_ordered for x in arrays.values()
    ):
        raise Error(
            "This order follows the strides, which an array that is spread over ranks does not have. Say 'C' or 'F'."
        )
    is_writer = function in (*WRITERS, operator.setitem) or getattr(function, "writes", function.__name__ == "at")
    written = {id(x) for x in leaves((kwargs.get("out"), args[:1] if is_writer else ())).values()} & arrays.keys()
    if written and RECORDER.get():
        raise Error("A traced function cannot write to a sharded array from outside it. Pass that as an argument.")
    wholes = {key: whole(x) for key, x in arrays.items()}
    for key, x in wholes.items():
        # A write to a gathered copy would be lost.
        x.flags.writeable = key in written
    plain, options = map_leaves(lambda _, x: wholes.get(id(x), x), (tuple(args), dict(kwargs)))
    returned, is_expected = function(*plain, **options), is_expected or bool(RECORDER.get())
    for key in written:
        assign(arrays[key], wholes[key], outer_frame())
    if not is_expected:
        warn(no_rule(function, sum(x.nbytes for x in wholes.values())), NoRuleWarning)

    def sharded(_: str, x: Any) -> Any:
        if same := [key for key, own in wholes.items() if own is x]:
            return arrays[same[0]]
        if is_expected or type(x) is not np.ndarray or not x.ndim or not is_numeric(x.dtype):
            return x
        result = distributed(tape, x)
        for key in (key for key, own in wholes.items() if np.may_share_memory(own, x)):
            _may_share(result, arrays[key])
        return result

    return map_leaves(sharded, returned) if isinstance(returned, np.ndarray | tuple | list) else returned
