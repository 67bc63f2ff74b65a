"""Megatron's tensor-parallel layers. Each is an ordinary op and some layouts; the plan finds the collectives.

Arrays are global, and weights are `[inputs, outputs]`. `axis` is the mesh axis that splits the weight. The first
dim of the activations is split over `batch_axes`, by default all the others. With `sequence_parallel`, the dim
before their last is split over `axis` where they would otherwise be whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from spmd.api.arrays import as_mesh
from spmd.errors import Error
from spmd.frontend.numpy import layers
from spmd.frontend.numpy.layers import as_weight, constrain
from spmd.mesh.process_mesh import ProcessMesh
from spmd.rules.ops.elementwise import cast
from spmd.rules.recorder import Tensor

BatchAxes = str | Sequence[str] | None


class _Layouts:
    def __init__(self, mesh: ProcessMesh | str, axis: str, batch_axes: BatchAxes) -> None:
        mesh, self.axis = as_mesh(mesh), axis
        others = [name for name in mesh.names if name != axis]
        self.batch = others if batch_axes is None else [batch_axes] if isinstance(batch_axes, str) else [*batch_axes]
        mesh.count([axis, *self.batch])

    def activation(self, x: Tensor, sequence: bool = False, features: bool = False) -> Tensor:
        if x.ndim < 2:
            raise Error(f"A parallel layer needs activations with a batch dim, not of shape {x.shape}. Add one.")
        dims = [[*self.batch], *([] for _ in x.shape[1:])]
        if sequence or features:
            dims[-2 if sequence else -1].append(self.axis)
        return constrain(x, ",".join("+".join(axes) or "_" for axes in dims))


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None, place: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """`place(x @ weight) + bias`. Float16 is worked in float32, since a rank's part may overflow where the sum fits."""
    dtype = np.result_type(*(each.dtype for each in (x, weight, bias) if each is not None))
    x, weight = (cast(each, np.float32) if dtype == np.float16 else each for each in (x, weight))
    y = place(x @ weight) if place else x @ weight
    return cast(y if bias is None else y + bias, dtype)


def column_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    mesh: ProcessMesh | str,
    axis: str = "tp",
    batch_axes: BatchAxes = None,
    gather_output: bool = True,
    sequence_parallel: bool = False,
) -> Tensor:
    """`x @ weight + bias`, with the outputs split. They stay split unless `gather_output`."""
    layouts = _Layouts(mesh, axis, batch_axes)
    x = layouts.activation(x, sequence=True) if sequence_parallel else x
    y = _affine(x, as_weight(weight, f"_,{axis}"), None if bias is None else as_weight(bias, axis))
    y = layouts.activation(y, features=True)
    return layouts.activation(y) if gather_output else y


def row_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    mesh: ProcessMesh | str,
    axis: str = "tp",
    batch_axes: BatchAxes = None,
    input_is_parallel: bool = False,
    sequence_parallel: bool = False,
) -> Tensor:
    """`x @ weight + bias`, with the inputs split. `x` comes whole and is cut here, unless `input_is_parallel`."""
    layouts = _Layouts(mesh, axis, batch_axes)
    x = layouts.activation(x if input_is_parallel else layouts.activation(x), features=True)
    reduced = partial(layouts.activation, sequence=sequence_parallel)
    return _affine(x, as_weight(weight, f"{axis},_"), None if bias is None else as_weight(bias, "_"), reduced)


def vocab_parallel_embedding(
    table: Tensor,
    ids: Tensor,
    *,
    mesh: ProcessMesh | str,
    axis: str = "tp",
    batch_axes: BatchAxes = None,
    sequence_parallel: bool = False,
) -> Tensor:
    """`table[ids]`, with the table's rows split."""
    rows = layers.embedding(as_weight(table, f"{axis},_"), ids)
    return _Layouts(mesh, axis, batch_axes).activation(rows, sequence=sequence_parallel)


def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    mesh: ProcessMesh | str,
    axis: str = "tp",
    batch_axes: BatchAxes = None,
    **options: Any,
) -> Tensor:
    """`cross_entropy`, with its options, on logits whose classes are split and are never gathered."""
    return layers.cross_entropy(_Layouts(mesh, axis, batch_axes).activation(logits, features=True), labels, **options)
