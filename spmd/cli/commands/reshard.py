"""`spmd reshard`."""

from __future__ import annotations

from typing import Annotated

import typer

from spmd.cli import options
from spmd.cli.output import say, say_json
from spmd.errors import Error


def reshard(
    mesh: options.Mesh,
    shape: Annotated[str, typer.Option(metavar="SHAPE[:DTYPE]", help="Such as 1024,1024 or 8,16:float16.")],
    source: Annotated[str, typer.Option("--from", metavar="LAYOUT", help="Such as x,y or _,_/sum:x.")],
    target: Annotated[str, typer.Option("--to", metavar="LAYOUT")],
    to_mesh: Annotated[str | None, typer.Option(metavar="AXES", help="The target's mesh, if it is another.")] = None,
    to_ranks: Annotated[str | None, typer.Option(metavar="RANKS", help="Its ranks, such as 4,5,6,7.")] = None,
    cluster: options.Cluster = None,
    json: options.Json = False,
) -> None:
    """Show the steps from one layout to another, and what they move."""
    from spmd.frontend.numpy.function import ArraySpec
    from spmd.mesh.notation import parse_layout
    from spmd.mesh.process_mesh import ProcessMesh, parse_mesh
    from spmd.mesh.profiles import find_cluster
    from spmd.report.reshards import explanation, facts

    sizes, dtype = options.fixed_shape(shape)
    itemsize, goal = ArraySpec(sizes, dtype).dtype.itemsize, parse_mesh(to_mesh or mesh)
    if to_ranks is not None:
        if not all(rank.strip().isdecimal() and len(rank) < 8 for rank in to_ranks.split(",")):
            raise Error(f"Cannot read the ranks {to_ranks!r}. Write them like 4,5,6,7.")
        goal = ProcessMesh([int(rank) for rank in to_ranks.split(",")], **dict(zip(goal.names, goal.shape)))
    layouts = parse_layout(source, parse_mesh(mesh), sizes, "--from"), parse_layout(target, goal, sizes, "--to")
    if any(layout.has_halo for layout in layouts):
        raise Error("Ranges after '@' are for a plan's own halos. Split the dimension plainly.")
    found = facts(*layouts, itemsize, find_cluster(cluster))
    say(explanation(*layouts, found))
    if json:
        say_json(found)
