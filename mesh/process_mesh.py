"""A grid of ranks with named axes."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from spmd.errors import Error, suggest

Axes = tuple[str, ...]
Ints = NDArray[np.int64]

MAX_RANKS = 2**20
MAX_AXES = 16
AXIS_NAME = r"[A-Za-z][A-Za-z0-9_]*"


class ProcessMesh:
    """`ProcessMesh(dp=2, tp=4)`: ranks in row-major order, so the last axis joins neighbours.

    A positional list of ranks places the mesh on part of a job: `ProcessMesh([2, 3], tp=2)`.
    """

    def __init__(self, ranks: Sequence[int] | None = None, /, **axes: int) -> None:
        if not 1 <= len(axes) <= MAX_AXES:
            raise Error(f"A mesh needs 1 to {MAX_AXES} named axes, as in ProcessMesh(dp=2, tp=4).")
        for name, size in axes.items():
            if not re.fullmatch(AXIS_NAME, name):
                raise Error(f"Mesh axis {name!r} must be a letter followed by letters, digits or '_'.")
            if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
                raise Error(f"Mesh axis {name!r} has size {size!r:.40}. Give a whole number of at least 1.")
            if size > MAX_RANKS:
                raise Error(f"Mesh axis {name!r} is past the limit of {MAX_RANKS} ranks. Use smaller axes.")
        self._sizes = {name: int(size) for name, size in axes.items()}
        self.names: Axes = tuple(axes)
        self.shape = tuple(self._sizes.values())
        self.size = math.prod(self.shape)
        if self.size > MAX_RANKS:
            raise Error(f"A mesh of {self.size} ranks is past the limit of {MAX_RANKS}. Use smaller axes.")
        self.ranks: Sequence[int] = range(self.size)
        if ranks is not None and (listed := _listed(ranks, self.size)) != tuple(self.ranks):
            self.ranks = listed
        self._key = (self.names, self.shape, self.ranks)
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, ProcessMesh) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self._sizes.items())

    def __repr__(self) -> str:
        ranks = "" if isinstance(self.ranks, range) else f"{list(self.ranks)}, "
        return f"ProcessMesh({ranks}{str(self).replace(',', ', ')})"

    def __contains__(self, rank: int) -> bool:
        return rank in self.ranks

    def __getitem__(self, axis: str) -> int:
        """The size of an axis."""
        if axis not in self._sizes:
            raise Error(f"{self!r} has no axis {axis!r}. {suggest(axis, self.names)}")
        return self._sizes[axis]

    def count(self, axes: Iterable[str]) -> int:
        """How many ranks the axes span together."""
        return math.prod(map(self.__getitem__, axes))

    def ordered(self, axes: Iterable[str]) -> Axes:
        chosen = set(axes)
        return tuple([name for name in self.names if name in chosen])

    def coords(self, rank: int) -> dict[str, int]:
        position, coords = self.ranks.index(rank), {}
        for name in reversed(self.names):
            position, coords[name] = divmod(position, self._sizes[name])
        return coords

    def rank_at(self, coords: Mapping[str, int]) -> int:
        return self.ranks[self.position(coords, self.names)]

    def position(self, coords: Mapping[str, int], axes: Iterable[str]) -> int:
        """The row-major index of `coords` along `axes`."""
        position = 0
        for axis in axes:
            position = position * self._sizes[axis] + coords[axis]
        return position

    def group(self, rank: int, axes: Axes) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, in mesh order."""
        coords = self.coords(rank)
        where = tuple(slice(None) if name in axes else coords[name] for name in self.names)
        return tuple(np.ravel(self.grid[where]).tolist())

    @cached_property
    def grid(self) -> Ints:
        ranks = np.arange(self.size) if isinstance(self.ranks, range) else self.ranks
        return np.asarray(ranks, np.int64).reshape(self.shape)

    @cached_property
    def all_coords(self) -> dict[str, Ints]:
        """Every rank's coordinates at once, as arrays that broadcast to the mesh's shape."""
        return dict(zip(self.names, np.indices(self.shape, np.int64, sparse=True)))


def _listed(ranks: Iterable[int], size: int) -> tuple[int, ...]:
    given = list(itertools.islice(ranks, size + 1)) if isinstance(ranks, Iterable) else []
    are_ranks = all(isinstance(x, int | np.integer) and not isinstance(x, bool) and 0 <= x < MAX_RANKS for x in given)
    if not are_ranks or not len(given) == len({*given}) == size:
        raise Error(f"This mesh needs {size} different ranks, from 0 to {MAX_RANKS - 1}; got {ranks!r:.200}.")
    return tuple(map(int, given))


def parse_mesh(text: str) -> ProcessMesh:
    """Reads `dp=2,tp=4`. Spaces may stand anywhere, and in place of the commas."""
    axes: dict[str, int] = {}
    compact = re.sub(" ?([=,]) ?", r"\1", " ".join(text.split()))
    for entry in re.split("[ ,]", compact.removesuffix(",")):
        match = re.fullmatch(rf"({AXIS_NAME})=([0-9]{{1,18}})", entry)
        if not match:
            raise Error(f"Cannot read {entry!r:.80} in the mesh {text!r:.200}. Write it like dp=2,tp=4.")
        if match[1] in axes:
            raise Error(f"The mesh {text!r} names axis {match[1]!r} twice. Rename one of them.")
        axes[match[1]] = int(match[2])
    return ProcessMesh(**axes)
