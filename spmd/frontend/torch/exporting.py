"""Exports a module, and reads the graph that PyTorch gives into `Call`s."""

from __future__ import annotations

import inspect
import io
import operator
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.operator_schemas import get_signature_for_torch_op

from spmd.errors import Error, Source
from spmd.frontend.torch.aten import unsupported
from spmd.frontend.torch.calls import INPUT, Call, described, ordered, rule_for
from spmd.frontend.torch.complex_numbers import ONLY_COMPLEX, with_real_parts
from spmd.frontend.torch.equal_layers import ENTER, REPEAT, EqualLayers, NotRepeatable
from spmd.frontend.torch.experts import routed_experts
from spmd.frontend.torch.idioms import simplified
from spmd.frontend.torch.tensors import as_array, numpy_dtype
from spmd.rules.op import parameters_of
from spmd.rules.ops.creation import Literal
from spmd.rules.value import TensorType

# The name under which the exported module holds the user's.
INNER = "inner"
# Each kind of layer that its types do not tell apart costs an export.
MOST_KINDS = 4
USE_A_MASK = "Use torch.where or a mask instead."
_FRAME = re.compile(r'File "(.*)", line (\d+)')


class Exported(NamedTuple):
    """Of the `calls`, those that depend on no parameter come first, each once. `written` are buffers' new values."""

    calls: list[Call]
    outputs: list[Call]
    written: dict[str, Call]


def export(model: Any, function: Callable[..., list[Any]], inputs: Mapping[str, Any], device: Any) -> Exported:
    """`function` calls the model, with tensors of the types of `inputs`. A tied tensor goes by its first name."""
    sides = {"params": model.named_parameters, "buffers": model.named_buffers}
    first = {id(x): f"{side}.{name}" for side, named in sides.items() for name, x in named()}
    paths = {f"{INNER}.{name}": first[id(x)] for named in sides.values() for name, x in named(remove_duplicate=False)}

    class Flat(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *flat: Any) -> list[Any]:
            return function(*flat)

    (flat := Flat()).add_module(INNER, model)
    examples = [
        torch.empty(x.shape, dtype=x.dtype, device=device, requires_grad=x.requires_grad) for x in inputs.values()
    ]
    with _plain_state(model, device), routed_experts(model):
        distinct: list[int] = []
        while len(distinct) < MOST_KINDS and (layers := EqualLayers(model, distinct)).layers:
            # The plain export that follows tells what is wrong, if anything is.
            with suppress(Exception), layers.standing_in():
                program = _program(flat, examples)
                if layers.mismatch is None:
                    return _read(program, paths, [*inputs])
            if layers.mismatch in (None, *distinct):
                break
            distinct.append(layers.mismatch or 0)
        return _read(_program(flat, examples), paths, [*inputs])


@contextmanager
def _plain_state(model: Any, device: Any) -> Iterator[None]:
    """Meanwhile, the module's tensors, which may be sharded or have no values, are plain ones that take no memory."""

    def like(x: Any) -> Any:
        plain = torch.empty_strided(x.shape, [0] * x.ndim, dtype=x.dtype, device=device)
        return torch.nn.Parameter(plain, x.requires_grad) if isinstance(x, torch.nn.Parameter) else plain

    stand_ins = {
        id(x): like(x) for x in (*model.parameters(), *(x for x in model.buffers() if x.device != torch.device(device)))
    }
    old = replace_state(model, stand_ins)
    try:
        yield
    finally:
        replace_state(model, old)


def replace_state(model: Any, new: Mapping[int, Any]) -> dict[int, Any]:
    """`new` is keyed by the id of the parameter or buffer to replace. Returns what undoes it."""
    old = {}
    for module in model.modules():
        for named in (module.named_parameters, module.named_buffers):
            for name, x in [pair for pair in named(recurse=False, remove_duplicate=False) if id(pair[1]) in new]:
                setattr(module, name, new[id(x)])
                old[id(new[id(x)])] = x
    return old


def _program(module: Any, examples: Sequence[Any]) -> Any:
    try:
        # When it fails, PyTorch prints all the graph so far.
        with warnings.catch_warnings(action="ignore", category=FutureWarning), redirect_stderr(io.StringIO()) as said:
            program = torch.export.export(module, tuple(examples), strict=False).run_decompositions(_decompositions())
    except Error as error:
        # The line that it names is in code that PyTorch has generated, unless the user's own has raised it.
        raise (type(error)(error.message) if error.source and error.source.file[0] == "<" else error) from None
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise Error(
            f"torch.export cannot export the module: {type(error).__name__}: {cause} It must not branch on a "
            "tensor's values, nor make a shape from them."
        ) from error
    sys.stderr.write(said.getvalue())
    return program


def _name(op: Any) -> str:
    return "getitem" if op is operator.getitem else str(op).removeprefix("aten.").removeprefix("spmd.")


@cache
def _decompositions() -> Any:
    """PyTorch takes apart every op that has no rule here, down to its core set."""
    table = torch.export.default_decompositions()
    for op in [op for op in table if rule_for(_name(op))]:
        table.pop(op)
    return table


def _read(program: Any, paths: Mapping[str, str], inputs: Sequence[str]) -> Exported:
    nodes, given = {node.name: node for node in program.graph.nodes}, iter(inputs)
    calls, by_path, signature = dict[Any, Any](), dict[str, Call](), program.graph_signature
    for spec in signature.input_specs:
        node = nodes[spec.arg.name]
        if spec.kind == InputKind.CONSTANT_TENSOR:
            value = Literal(as_array(program.constants[spec.target].cpu()))
            calls[node] = Call("constant", (value,), _type(node.meta["val"]))
        else:
            path = f"inputs.{next(given)}" if spec.kind == InputKind.USER_INPUT else paths[spec.target]
            calls[node] = by_path.setdefault(path, Call(INPUT, (path,), _type(node.meta["val"])))
    for node in (node for node in nodes.values() if node.op == "call_function"):
        args, kwargs = _arguments((node.args, node.kwargs), calls)
        if _name(node.target) == REPEAT:
            calls[node] = _inlined(*args)
        elif node.target is operator.getitem and isinstance(args[0], list):
            calls[node] = args[0][args[1]]
        else:
            calls[node] = _call(node, args, kwargs)
    for spec in signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION):
            raise Error(f"The module writes to {spec.target}, which is no buffer. Write to a clone() of it.")
    ends = [(spec.target, calls[nodes[spec.arg.name]]) for spec in signature.output_specs]
    written = {paths[target].removeprefix("buffers."): x for target, x in ends if target}
    return _tidied([x for target, x in ends if not target], dict(sorted(written.items())))


def _arguments(x: Any, calls: Mapping[Any, Any]) -> Any:
    """With plain containers, and without the names of devices, which differ between ranks."""
    if isinstance(x, list | tuple):
        return (tuple if isinstance(x, tuple) else list)([_arguments(item, calls) for item in x])
    if isinstance(x, dict):
        return {key: _arguments(item, calls) for key, item in x.items()}
    return calls.get(x) if isinstance(x, torch.fx.Node | torch.device) else x


def _is_known(op: str) -> bool:
    return bool(rule_for(op)) or op.partition(".")[0] in ONLY_COMPLEX


def _call(node: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    op, source = _name(node.target), _source(node.meta.get("stack_trace") or "")
    if op == "_assert_scalar.default":
        raise Error(f"This asserts a tensor's values, or makes a shape from them. {USE_A_MASK}", source)
    if not _is_known(op) and op != ENTER:
        # Such a call is there for its effect, as an assertion is. Those of types check what the export has fixed.
        if not node.users and not op.startswith("_assert_tensor_metadata"):
            raise Error(unsupported(str(node.target)).message, source)
        return Call(op, args, None, kwargs, source)
    if (rule := rule_for(op)) and node.target is not operator.getitem:
        (bound := _schema(node.target).bind(*args, **kwargs)).apply_defaults()
        args, kwargs = bound.args, bound.kwargs
        if any(x.name == "common" for x in parameters_of(rule)):
            operands = (x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in node.args)
            kwargs["common"] = numpy_dtype(torch.result_type(*operands))
    module, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
    return Call(op, args, _type(node.meta["val"], source), kwargs, source, module.removeprefix(INNER).lstrip("."))


def _inlined(tensors: list[Call], entered: list[Call], results: list[Call], first: str, path: str) -> list[Call]:
    new = {}
    for x, given in zip(entered, tensors):
        match x:
            case Call("getitem", [Call(op=op), _]) | Call("detach", [Call("getitem", [Call(op=op), _])]) if op == ENTER:
                new[x] = given
            case _:
                # The layer has written to it.
                raise NotRepeatable
    for call in ordered(results, new.__contains__):
        module = path + call.module.removeprefix(first) if f"{call.module}.".startswith(f"{first}.") else call.module
        new[call] = call.reading(new.__getitem__, module=module)
    return [new[x] for x in results]


def _tidied(outputs: list[Call], written: dict[str, Call]) -> Exported:
    for call in ordered([*outputs, *written.values()]):
        if call.op == ENTER:
            # A value has left a layer in another way than as its result.
            raise NotRepeatable
        if call.op != INPUT and not _is_known(call.op):
            raise Error(unsupported(f"aten.{call.op}" if call.op.count(".") == 1 else call.op).message, call.source)
    ends, new = simplified(with_real_parts([*outputs, *written.values()])), dict[Call, Call]()
    shared, numbers, rest = dict[str, Call](), dict[Call, int](), list[Call]()
    for old in ordered(ends):
        new[old] = call = old.reading(new.__getitem__)
        if call.parameter or call.is_random or not all(x in numbers for x in call.operands):
            rest.append(call)
        else:
            key = described(call, numbers.get) + str(id(call) if call.op == "constant" else "")
            new[old] = call = shared.setdefault(key, call)
            numbers.setdefault(call, len(numbers))
    ends = [new[x] for x in ends]
    return Exported([*numbers, *rest], ends[: len(outputs)], dict(zip(written, ends[len(outputs) :])))


@cache
def _schema(op: Any) -> inspect.Signature:
    return get_signature_for_torch_op(op)[0]


def _source(stack: str) -> Source | None:
    """The innermost line outside PyTorch's own layers, if there is one."""
    frames = [Source(file, int(line)) for file, line in _FRAME.findall(stack) if not file.startswith("<eval_with_key")]
    own = [x for x in frames if not x.file.startswith((*torch.__path__, os.path.dirname(__file__)))]
    return next(reversed(own or frames), None)


def _type(fake: Any, source: Source | None = None) -> Any:
    if isinstance(fake, tuple | list):
        return [_type(x, source) for x in fake]
    if fake is not None and not all(type(size) is int for size in fake.shape):
        raise Error(f"This makes a shape from a tensor's values. {USE_A_MASK}", source)
    return None if fake is None else TensorType(tuple(fake.shape), numpy_dtype(fake.dtype))
