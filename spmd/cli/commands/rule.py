"""`spmd rule`."""

from __future__ import annotations

import json as json_text
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spmd.cli import options
from spmd.cli.output import say_json, show
from spmd.errors import Error, suggest

if TYPE_CHECKING:
    from spmd.mesh.dist_attr import DistAttr
    from spmd.rules.op import Op


def rule(
    op: Annotated[str | None, typer.Argument(help="The op. Without one, all are listed.")] = None,
    mesh: options.Mesh = "x=2",
    shape: Annotated[list[str] | None, typer.Option(metavar="SHAPE[:DTYPE]", help="Once per operand.")] = None,
    layout: Annotated[list[str] | None, typer.Option(help="Once per operand, or ? to infer it.")] = None,
    out_layout: Annotated[list[str] | None, typer.Option(help="Once per result, for reverse inference.")] = None,
    attr: Annotated[list[str] | None, typer.Option(metavar="NAME=JSON", help="Such as axis=[0].")] = None,
    json: options.Json = False,
) -> None:
    """Show an op's legal strategies, or infer layouts with its rule."""
    from spmd.cli.targets import users_code
    from spmd.report.text import wrapped
    from spmd.rules.op import OPS

    if op is None:
        show(wrapped(" ".join(sorted(OPS)), ""))
        report: dict[str, Any] = {"ops": sorted(OPS)}
    elif op not in OPS:
        raise Error(f"There is no op {op!r}. {suggest(op, OPS)} `spmd rule` lists them all.")
    else:
        with users_code():
            report = _explain(OPS[op], mesh, shape or [], layout or [], out_layout or [], _attrs(attr))
    if json:
        say_json(report)


def _attrs(entries: list[str] | None) -> dict[str, Any]:
    def value(text: str) -> Any:
        try:
            return json_text.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            return text

    return {name: value(text) for name, text in options.pairs(entries, "--attr", "axis=[0]").items()}


def _explain(
    op: Op, mesh: str, shapes: list[str], inputs: list[str], outputs: list[str], attrs: dict[str, Any]
) -> dict[str, Any]:
    from spmd.frontend.numpy.function import ArraySpec
    from spmd.mesh.process_mesh import parse_mesh
    from spmd.planner.answers import infer
    from spmd.report.ops_page import describe
    from spmd.report.text import table
    from spmd.rules.op import freeze
    from spmd.rules.strategies import Call, legal_strategies
    from spmd.rules.value import TensorType
    from spmd.sim.verify import examples

    grid, specs = parse_mesh(mesh), [ArraySpec(*options.fixed_shape(text)) for text in shapes]
    if not specs:
        if inputs or outputs:
            raise Error("Layouts need shapes. Give --shape once for each operand.")
        operands, drawn = next(examples(op, 1))
        specs, attrs = [ArraySpec(x.shape, x.dtype) for x in operands], drawn | attrs
    kinds = tuple(TensorType(tuple(map(int, spec.shape)), spec.dtype) for spec in specs)
    node = Call(op, kinds, freeze(op.with_defaults(attrs)))
    if len(inputs) > len(specs) or len(outputs) > len(node.results):
        raise Error(f"There are more layouts than {op} has operands or results. Give at most one for each.")
    facts = describe(op, node.signatures[0])._asdict()
    show([f"{op}({', '.join([*map(str, kinds), *(f'{k}={v}' for k, v in node.attrs)])}) on {grid}"])
    show(table([row for row in facts.items() if row[1]]))
    if not inputs and not outputs:
        strategies = [str(strategy) for strategy in legal_strategies(node, grid)]
        show(["Legal strategies", *(f"  {strategy}" for strategy in strategies)])
        return {"op": op.name, **facts, "strategies": strategies}
    given = ([_layout(text) for text in side] for side in (inputs, outputs))
    answer = infer(lambda *operands: op(*operands, **attrs), specs, grid, *given)
    report = {"inputs": [*map(_fields, filter(None, answer.inputs))], "outputs": [*map(_fields, answer.outputs)]}
    rows = [
        (f"{side[:-1]} {index}", x["shape"], f"[{x['layout']}]", f"dims_mapping {x['dims_mapping']}")
        for side, layouts in report.items()
        for index, x in enumerate(layouts)
    ]
    collectives = [f"{c.kind} over {'+'.join(c.axes)}" for c in answer.program.collectives]
    show(["Inferred", *table(rows), f"  communication: {', '.join(collectives) or 'none'}"])
    return {"op": op.name, **facts, **report, "bytes_received": answer.program.bytes_received}


def _layout(text: str) -> Any:
    """Layout text, a `dims_mapping` list, or None for `?`."""
    if text.lstrip().startswith("["):
        return _attrs([f"layout={text}"])["layout"]
    return None if text.strip() == "?" else text


def _fields(layout: DistAttr) -> dict[str, Any]:
    facts = {"dims_mapping": layout.dims_mapping, "partial": layout.partial_status}
    return {"shape": list(layout.shape), "layout": str(layout), **facts}
