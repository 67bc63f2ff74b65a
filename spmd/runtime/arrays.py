"""An array that is spread over the ranks of a mesh."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from spmd.errors import Error
from spmd.mesh.block import Array, Shape
from spmd.mesh.cluster import ONE_HOST, Cluster
from spmd.mesh.dist_attr import DistAttr, replicated
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import DType
from spmd.mesh.reshard import plan_reshard
from spmd.runtime.buffers import Loan
from spmd.runtime.collectives import Blocks, Leg
from spmd.runtime.communicator import Communicator

SAME_ARRAYS = "Every rank must use the same results in the same order; a set's order differs between processes."


class ShardedArray(NDArrayOperatorsMixin):
    """A plan's result. It feeds the next call with no copy.

    `np.asarray`, `float`, indexing and any arithmetic outside a plan gather it, so every rank must do them.
    """

    __slots__ = ("__weakref__", "_communicator", "_dtype", "_held", "_layout", "_loans", "_mesh", "_serial")

    def __init__(
        self,
        layout: DistAttr,
        dtype: DType,
        blocks: Blocks,
        communicator: Communicator,
        mesh: ProcessMesh,
        serial: int | None = None,
    ) -> None:
        self._layout, self._dtype = layout, dtype
        self._held: Blocks | None = blocks
        # The plan's mesh, which may be larger than the layout's.
        self._communicator, self._mesh = communicator, mesh
        # By this the ranks tell that they mean the same array.
        self._serial = new_serials(communicator, 1) if serial is None else serial
        # The views of its blocks that were handed out. While one lives, a donation must leave their memory alone.
        self._loans: tuple[weakref.ref[Loan], ...] = ()

    @property
    def layout(self) -> DistAttr:
        return self._layout

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self._dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def local(self) -> Array:
        """This rank's block; on virtual ranks, the first rank's."""
        for block in own_blocks(self).values():
            return self._lent([block])[0]
        raise Error(f"This rank is not on {self.layout.mesh!r}, so it holds no block. Gather with np.asarray.")

    @property
    def blocks(self) -> Blocks:
        """The blocks in this process, by rank: one under MPI, all of them on virtual ranks."""
        blocks = own_blocks(self)
        return dict(zip(blocks, self._lent(blocks.values())))

    def _lent(self, blocks: Iterable[Array]) -> list[Array]:
        loans: list[Any] = [*map(Loan, blocks)]
        self._loans = (*(loan for loan in self._loans if loan()), *map(weakref.ref, loans))
        views = [np.asarray(loan).view(self._dtype) for loan in loans]
        # A write to one copy of a block would not reach the others.
        for view in views if copy_axes(self._layout) else ():
            view.flags.writeable = False
        return views

    def __repr__(self) -> str:
        return f"ShardedArray({self.dtype}{list(self.shape)}, layout={str(self.layout)!r}, mesh={self.layout.mesh!r})"

    def __copy__(self) -> ShardedArray:
        with self._communicator.lock:
            blocks = {rank: block.copy() for rank, block in own_blocks(self).items()}
        # It may have been donated meanwhile, by a thread that runs a plan on other virtual ranks.
        own_blocks(self)
        return ShardedArray(self._layout, self._dtype, blocks, self._communicator, self._mesh, self._serial)

    def __deepcopy__(self, memo: object) -> ShardedArray:
        return self.__copy__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Ranks cannot be pickled, so it comes back as a plain array."""
        return np.asarray(self).__reduce_ex__(protocol)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("Gathering a ShardedArray always copies.")
        with self._communicator.lock:
            blocks, whole = own_blocks(self), next(iter(moved(self, replicated(self._mesh, self.shape)).values()))
            whole = np.array(whole, dtype, copy=True if any(whole is x for x in blocks.values()) else None)
        own_blocks(self)
        return whole

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, ShardedArray) for x in (inputs[:1] if method == "at" else options.get("out", ()))):
            _refuse_write()
        return getattr(ufunc, method)(*map(_gathered, inputs), **{key: _gathered(x) for key, x in options.items()})

    def __pow__(self, other: Any) -> Any:
        # NumPy's operator is not always its ufunc: it takes a square root for 0.5, which differs at -inf.
        return np.asarray(self) ** _gathered(other)

    def item(self, *index: Any) -> Any:
        # A loss is read at every step, and the way through a gather shows in the time of a tiny model's.
        layout = self._layout
        if layout.mesh is not self._mesh or layout.partial or layout.split_axes or layout.has_halo:
            return np.asarray(self).item(*index)
        value = next(iter(own_blocks(self).values())).item(*index)
        own_blocks(self)
        return value

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.ndim or self._dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        scalar: Any = np.asarray(self)[()]
        return round(scalar, digits)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        # np.iterable asks for an iterator, perhaps on one rank alone, so the gather waits for the first item.
        return (row for _ in range(min(len(self), 1)) for row in _read_only(self))

    def __contains__(self, value: object) -> bool:
        return _gathered(value) in np.asarray(self)

    def __getitem__(self, index: Any) -> Any:
        return _read_only(self)[_gathered(index)]

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse_write()


def _gathered(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, ShardedArray) else x


def _read_only(x: ShardedArray) -> Array:
    """A write through a view of the gathered copy would be lost."""
    whole = np.asarray(x)
    whole.flags.writeable = False
    return whole


def _refuse_write(*_: Any, **__: Any) -> NoReturn:
    raise Error("A ShardedArray cannot be written outside a plan. Write x = x + y, or plan the update.")


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **options: getattr(_read_only(self), name)(*args, **options)


_READING = """all any argmax argmin argpartition argsort astype choose clip compress conj conjugate copy cumprod cumsum
    diagonal dot flatten max mean min nonzero prod ravel repeat reshape round searchsorted squeeze std sum swapaxes take
    tobytes tolist trace transpose var view"""
for _name in _READING.split():
    setattr(ShardedArray, _name, _method(_name))
for _name in ("T", "mT", "real", "imag", "flat"):
    setattr(ShardedArray, _name, property(partial(lambda name, x: getattr(_read_only(x), name), _name), _refuse_write))
for _name in ("fill", "partition", "put", "resize", "sort"):
    setattr(ShardedArray, _name, _refuse_write)


class Borrowed(ShardedArray):
    """Its blocks are the user's own arrays, which others may share. So donating it gives the plan a copy."""


def new_serials(communicator: Communicator, count: int) -> int:
    return communicator.checks.serials(count) if communicator.checks else 0


def copy_axes(layout: DistAttr) -> list[str]:
    """The axes along which ranks hold equal blocks."""
    mesh, used = layout.mesh, layout.split_axes + layout.partial
    return [axis for axis in mesh.names if axis not in used and mesh[axis] > 1]


def own_blocks(x: ShardedArray) -> Blocks:
    """Not to be kept, unlike `x.blocks`: the next donation overwrites them."""
    if (blocks := x._held) is None:
        raise Error(
            "This array was donated to a plan, which has reused its memory. "
            "Use that call's result, or take a copy.deepcopy before the call."
        )
    return blocks


def is_lent(x: ShardedArray) -> bool:
    x._loans = tuple(loan for loan in x._loans if loan())
    return bool(x._loans)


def reshard_blocks(
    blocks: Blocks,
    source: DistAttr,
    target: DistAttr,
    dtype: DType,
    communicator: Communicator,
    cluster: Cluster = ONE_HOST,
    serial: int = 0,
) -> Blocks:
    if source == target:
        return blocks
    hops = plan_reshard(source, target, dtype.itemsize, cluster).hops
    with communicator.lock:
        if communicator.checks and (kinds := " and ".join(hop.kind for hop in hops if not hop.is_local)):
            occasion = f"the {kinds} of {dtype}{list(source.shape)} from '{source}' to '{target}' on {target.mesh!r}"
            if not communicator.checks.compare(occasion, serial):
                raise Error(f"The ranks have come with different arrays for {occasion}. {SAME_ARRAYS}")
        for hop in hops:
            ranks = [rank for rank in communicator.ranks if rank in hop.target.mesh]
            sources, blocks = blocks, {rank: np.empty(hop.target.block(rank).shape, dtype) for rank in ranks}
            communicator.carry_out([Leg(hop, sources, blocks)], cluster)
    return blocks


def moved(x: ShardedArray, target: DistAttr) -> Blocks:
    """The blocks of `x` in another layout. They are its own if it already has that layout."""
    return reshard_blocks(own_blocks(x), x.layout, target, x.dtype, x._communicator, serial=x._serial)


def gathered_on(rank: int, x: ShardedArray) -> Array | None:
    """A copy of the whole array on one rank, and None on the others."""
    whole = moved(x, replicated(ProcessMesh([rank], root=1), x.shape)).get(rank)
    return whole.copy() if whole is not None and whole is own_blocks(x).get(rank) else whole


def scattered_from(
    rank: int, whole: Array | None, layout: DistAttr, dtype: DType, communicator: Communicator
) -> Blocks:
    """Fresh blocks of an array that only one rank has."""
    blocks = {} if whole is None else {rank: whole.copy()}
    return reshard_blocks(blocks, replicated(ProcessMesh([rank], root=1), layout.shape), layout, dtype, communicator)


def blocks_of(whole: Array, layout: DistAttr, communicator: Communicator) -> Blocks:
    """Each rank's block of an array that every rank has, as a view where possible."""
    plain = layout.reduced
    blocks = {rank: plain.block(rank).take(whole) for rank in communicator.ranks if rank in layout.mesh}
    return blocks if plain is layout else reshard_blocks(blocks, plain, layout, whole.dtype, communicator)


def overwrite(x: ShardedArray, new: ShardedArray) -> None:
    """Gives `x` the value of `new`, which must not be used again."""
    x._held, x._serial, x._loans = moved(new, x.layout), new._serial, ()


def give_up(arrays: Iterable[ShardedArray]) -> None:
    for x in arrays:
        x._held = None
