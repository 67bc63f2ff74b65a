"""Points in a function at which a layout is given, or can be given by name."""

from __future__ import annotations

from typing import Any, NamedTuple

from spmd.graph.ir import Node
from spmd.graph.tracer import current_tracer
from spmd.mesh.block import Array
from spmd.mesh.notation import LayoutSpec
from spmd.mesh.process_mesh import ProcessMesh
from spmd.rules.draw import example
from spmd.rules.op import freeze, moves, op
from spmd.rules.value import Tensor


class Mark(NamedTuple):
    """A layout, or a name that `layouts` may give one for. It holds for the value's gradient too.

    A `weight` is a parameter as ops use it. It stays in its layout while activations come to it, it is
    made again for the backward pass instead of being kept, and its gradient is left free.
    """

    layout: Any = None
    mesh: ProcessMesh | None = None
    name: str = ""
    weight: bool = False


@op("... -> ...", linear=moves("x"), view=True, example=lambda d: example(d.floats(d.shape()), mark=Mark()))
def marked(x: Array, *, mark: Mark) -> Array:
    return x


marked.gradient(lambda dy, x, *, mark: dy if mark.weight else marked(dy, mark=mark))


def mark_of(node: Node) -> Mark | None:
    return dict(node.attrs)["mark"] if node.op is marked else None


def _place(x: Tensor, mark: Mark) -> Tensor:
    if (tracer := current_tracer()) is None:
        return x
    x = tracer.lift(x)
    view = x.viewed(lambda base: marked(base, mark=mark), lambda base, new: new)
    view.in_c_order, view.is_scalar = x.in_c_order, x.is_scalar
    if mark.name:
        tracer.labels[tracer.lift(view).variable] = mark.name
    return view


def constrain(x: Tensor, layout: LayoutSpec, mesh: ProcessMesh | None = None) -> Tensor:
    """Gives `x` this layout here, on the plan's mesh or on a `mesh` of some of its ranks.

    Outside a planned function it returns `x`.
    """
    return _place(x, Mark(freeze({"": layout})[0][1], mesh))


def as_weight(x: Tensor, layout: str) -> Tensor:
    """Gives a parameter the layout in which ops use it, however it is stored."""
    return _place(x, Mark(layout, weight=True))


def named(x: Tensor, name: str, weight: bool = False) -> Tensor:
    """Lets `layouts` give `x` a layout here, under `name`."""
    return _place(x, Mark(name=name, weight=weight))
