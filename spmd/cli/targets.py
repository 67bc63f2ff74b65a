"""What a command works on: a function or a module in a file, or a model."""

from __future__ import annotations

import importlib.util
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from spmd.api.choosing import goal_of
from spmd.api.host_memory import require_room
from spmd.api.planning import Plan, plan
from spmd.cli.options import pairs, shape_and_dtype
from spmd.errors import Error, suggest
from spmd.frontend.numpy.function import ArraySpec, located, type_of
from spmd.frontend.numpy.patterns import patterns_for
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.process_mesh import AXIS_NAME, ProcessMesh
from spmd.planner.given import flattened
from spmd.rules.symbols import is_symbolic

POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def is_function(target: str) -> bool:
    return target.endswith(".py") or target.rpartition(":")[0].endswith(".py")


def file_and_name(target: str) -> tuple[str, str]:
    return (target, "") if target.endswith(".py") else target.rpartition(":")[::2]


@contextmanager
def users_code() -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise located(error) from error


def plan_function(
    target: str,
    mesh: ProcessMesh,
    args: list[str] | None,
    layouts: list[str] | None,
    outs: list[str] | None,
    strict: bool,
    **planning: Any,
) -> tuple[Plan, list[Any]]:
    """Plans `file.py:name`. Beside the function, `name_args()` and `name_layouts` give defaults."""
    file, name = file_and_name(target)
    names = _run_file(Path(file))
    if not callable(function := names.get(name)):
        own = [key for key, x in names.items() if inspect.isfunction(x) and x.__module__ == names["__name__"]]
        if not name and own:
            raise Error(f"Name one of the functions of {file}, as in {file}:{own[0]}.")
        raise Error(f"{file} has no function {name!r}; write {file}:NAME. {suggest(name, own)}")
    given = pairs(layouts, "--layout", "x=dp,_") or names.get(f"{name}_layouts")
    if "torch" in sys.modules and isinstance(function, sys.modules["torch"].nn.Module):
        if args or outs or not callable(inputs := names.get(f"{name}_args")):
            raise Error(
                f"{name} is a module, so give no --arg or --out-layout. Define {name}_args() beside it instead."
            )
        with users_code():
            return _plan_module(function, inputs(), mesh, given, **planning)
    wanted = pairs([x if "=" in x else f"out={x}" for x in outs or ()], "--out-layout", "0=dp,_")
    with users_code():
        arguments = _arguments(function, name, names.get(f"{name}_args"), pairs(args, "--arg", "x=8,16"))
        if not layouts:
            _require_axes(given, mesh, f"{name}_layouts in {file}")
        made = plan(function, *arguments, mesh=mesh, layouts=given, out_layouts=wanted, strict=strict, **planning)
    return made, arguments


def _plan_module(
    model: Any, inputs: Any, mesh: ProcessMesh, layouts: Any, fuse: bool = True, **planning: Any
) -> tuple[Plan, list[Any]]:
    """Its forward and backward pass. Only the gradients of its outputs, and what has no values, are given as shapes."""
    from spmd.frontend.torch.modules import ModuleCall, example_tree
    from spmd.frontend.torch.tensors import as_array, tensors_in
    from spmd.torch.passes import Setting, planned

    call = ModuleCall(model, model.forward, tree := example_tree(inputs))
    goal = goal_of(planning.get("auto", False), *map(planning.get, ("memory", "cluster", "time_limit")))
    made = planned(call, call.usually_differentiated, layouts, Setting(mesh, patterns_for(fuse), goal))
    arguments = call.arguments(call.usually_differentiated)
    for number, tensors in enumerate((call.parameters, call.buffers, tensors_in(tree))):
        arguments[number] = arguments[number] | {name: as_array(x) for name, x in tensors.items() if not x.is_meta}
    return made, arguments


def axes_for(target: str, layouts: list[str] | None) -> list[str]:
    """Those that the layouts name, or else the ones beside the function."""
    file, name = file_and_name(target)
    return _axes_in(pairs(layouts, "--layout", "x=dp,_") or _run_file(Path(file)).get(f"{name}_layouts"))


def _axes_in(layouts: Any) -> list[str]:
    texts = [re.sub(r"/\s*\w+\s*:", " ", x) for x in flattened(layouts).values() if isinstance(x, str)]
    return [*dict.fromkeys(re.findall(AXIS_NAME, " ".join(texts)))]


def _require_axes(layouts: Any, mesh: ProcessMesh, origin: str) -> None:
    """Layouts that come from the file are not on the command line, so the mesh is what was mistyped."""
    if not {*(axes := _axes_in(layouts))} <= {*mesh.names}:
        sizes = ",".join(f"{axis}={mesh[axis] if axis in mesh.names else 2}" for axis in axes)
        raise Error(f"{origin} uses axes that the mesh {mesh} lacks. Give --mesh {sizes}, or your own --layout.")


def _run_file(path: Path) -> dict[str, Any]:
    spec = importlib.util.spec_from_file_location(f"_spmd_target_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise Error(f"There is no file {path}. Give a Python file and a function, as in model.py:step.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    with users_code():
        spec.loader.exec_module(module)
    return vars(module)


def _arguments(function: Callable[..., Any], name: str, defaults: Any, shapes: dict[str, str]) -> list[Any]:
    parameters = inspect.signature(function).parameters
    values = dict(inspect.signature(function).bind(*defaults()).arguments) if defaults else {}
    for key, text in shapes.items():
        if key not in parameters:
            raise Error(f"{name} has no argument {key!r}. {suggest(key, parameters)}")
        if parameters[key].kind not in POSITIONAL:
            raise Error(f"A plan passes arrays by position, which {name} does not allow for {key}. Make it positional.")
        values[key] = ArraySpec(*shape_and_dtype(text, getattr(values.get(key), "dtype", "float32")))
    positional = [p for p in parameters.values() if p.kind in POSITIONAL]
    while positional and positional[-1].name not in values and positional[-1].default is not inspect.Parameter.empty:
        positional.pop()
    if missing := [p.name for p in positional if p.name not in values]:
        raise Error(
            f"The shape of {missing[0]} is unknown. Give --arg {missing[0]}=8,16, or define {name}_args() "
            "beside the function to return example arguments."
        )
    return [values[p.name] for p in positional]


def with_data(arguments: list[Any], seed: int) -> list[Any]:
    """Random arrays in place of shapes: normal floats, and integers that are 0 or 1."""
    kinds = [kind for leaf in leaves(arguments).values() if (kind := type_of(leaf)) and not is_symbolic(kind.shape)]
    require_room(sum(math.prod(kind.shape) * 8 for kind in kinds), "The arguments need")
    rng = np.random.default_rng(seed)

    def filled(_: str, leaf: Any) -> Any:
        if (kind := type_of(leaf)) is None or isinstance(leaf, np.ndarray | np.generic | float):
            return leaf
        if is_symbolic(kind.shape):
            raise Error(f"A check needs real sizes, not {kind}. Give numbers in --arg.")
        drawn = rng.integers(2, size=kind.shape) if kind.dtype.kind in "biu" else rng.normal(size=kind.shape)
        return np.asarray(drawn).astype(kind.dtype)

    return map_leaves(filled, arguments)
