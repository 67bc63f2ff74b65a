"""Any architecture of transformers as a `Model`. Its layers, heads and splits are read off its exported graph."""

from __future__ import annotations

import inspect
import json
import math
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from spmd.errors import Error
from spmd.frontend.numpy.function import ArraySpec
from spmd.frontend.numpy.layers import Random, named
from spmd.frontend.torch.calls import INPUT, Call, Values, replayed
from spmd.frontend.torch.exporting import Exported
from spmd.frontend.torch.pretrained import names_in_model, stacked_experts
from spmd.frontend.torch.roles import LINEAR, NORMS, Roles, marked_routed
from spmd.frontend.torch.stacks import Stack, stack_of
from spmd.frontend.torch.tensors import as_array
from spmd.graph.ir import Layers
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.block import Array, Shape
from spmd.rules.ops.elementwise import cast
from spmd.rules.recorder import Tensor
from spmd.train.model import HEADS, MAX_LAYERS, PLAIN, STREAM, Config, Stacks, Style, Weight, layer_end
from spmd.train.models import transformers as hf

# These say how a model was saved or is to generate, not what it computes.
NOTES = ("architectures", "dtype", "torch_dtype", "transformers_version", "use_cache", "spmd_byte_level")
DROPOUT = re.compile(r"(?!.*(classifier|summary)).*(dropout|pdrop)")
# What `--recompute selective` drops.
CHEAP = (*NORMS, "swiglu", "scaled_swiglu", "gelu", "_to_copy", "cat", "slice_scatter", "copy")
# A view that was kept would keep what it is of.
VIEWS = ("view", "permute", "getitem", "split_with_sizes", "slice", "expand", "unsqueeze")
NO_LIMIT = 1 << 31
# A prime, so that no other dim is taken for the sequence.
POSITIONS, PROBED_LENGTH = "position_ids", 13
# Ops by which one token may reach another. A product does so only if both sides depend on the tokens.
MIXING = re.compile(r"conv.*|cum.*|roll|flip|.*pad.*|.*pool.*|unfold|scaled_dot.*")
PRODUCTS = ("bmm", "baddbmm", "matmul", "einsum")


class _Anatomy(NamedTuple):
    """What is the same at every size of batch."""

    weights: dict[str, Weight]
    path: str
    kinds: list[int]
    heads: int
    kv_heads: int
    built: hf.Built


@dataclass(frozen=True)
class Imported:
    """`config` has its entries as JSON, but for the dropout rates. It may have `kept` only some of its layers."""

    config: tuple[str, ...]
    rates: tuple[str, ...]
    dropouts: tuple[float, ...]
    tied: bool
    vocab: int
    max_seq: int
    task: str
    # The token that ends a text, as transformers fills it in.
    end: int | None
    kept: tuple[int, ...] = ()

    @staticmethod
    def from_config(given: Config) -> Imported:
        values = {key: x for key, x in hf.without_code(given.values).items() if key not in NOTES}
        try:
            task = hf.task_of(config := hf.config_of(values))
        except Error as error:
            raise Error(f"{given.origin}: {error.message}") from None
        text = config.get_text_config()
        own = Config({key: getattr(text, key, None) for key in ("num_hidden_layers", "vocab_size")}, given.origin)
        own.count("num_hidden_layers", limit=MAX_LAYERS, if_null=1)
        found = {path: x for path, x in leaves(config.to_dict()).items() if type(x) in (int, float)}
        # A zero keeps its type, which some configs check.
        rate = Config(found, given.origin).rate
        rates = {path: rate(path, 0) or x for path, x in sorted(found.items()) if DROPOUT.match(path)}
        limits = (
            getattr(text, key, None) for key in ("max_target_positions", "max_position_embeddings", "max_seq_len")
        )
        values = map_leaves(lambda path, x: 0 * x if path in rates else x, values)
        return Imported(
            config=tuple(
                f"{json.dumps(key)}: {json.dumps(x)}" for key, x in sorted(values.items()) if key not in rates
            ),
            rates=(*rates,),
            dropouts=(*rates.values(),) or (0.0,),
            tied=bool(getattr(config, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False))),
            vocab=config.num_labels if task == hf.IMAGES else own.count("vocab_size"),
            max_seq=1 if task == hf.IMAGES else next((x for x in limits if x and x > 0), NO_LIMIT),
            task=task,
            end=next(iter(leaves([getattr(text, "eos_token_id", None)]).values()), None),
        )

    def _text(self, dropout: float = 0.0) -> str:
        values = json.loads(f"{{{', '.join(self.config)}}}") | {"tie_word_embeddings": self.tied}
        for path, rate in zip(self.rates, self.dropouts):
            *sections, key = path.split(".")
            place = values
            for section in sections:
                place = place.setdefault(section, {})
            place[key] = rate and rate * (dropout / max(self.dropouts))
        return json.dumps(values)

    def inputs(self, shape: Shape, dtype: str) -> Any:
        """An image or a sound is one flat row."""
        tokens, *rows, _ = ArraySpec(shape, np.int32), *shape
        if self.task in (hf.CAUSAL, hf.MASKED):
            return tokens
        found = {name: ArraySpec((*rows, math.prod(row)), dtype) for name, row in self._features.items()}
        return (found or {"input_ids": tokens}) | ({} if self.task == hf.IMAGES else {"decoder_input_ids": tokens})

    @property
    def _features(self) -> dict[str, Shape]:
        return _features(self._text(), self.task)

    def _exported(self, ids: Any, dtype: str, dropout: float) -> tuple[Exported, Stack, Roles, hf.Built]:
        features, text = self._features, self._text(dropout)
        shapes = {name: (x.shape[-2], *features.get(name, x.shape[-1:])) for name, x in _by_name(ids).items()}
        key = text, dtype, (*((n, x, n not in features) for n, x in shapes.items()),), bool(dropout)
        if (exported := hf.exported(*key)).written:
            raise Error(f"The model writes to its buffer {min(exported.written)}. Use spmd.torch.parallelize for it.")
        stack, roles, built = *_structure(*key), hf.built(text, dtype)
        if self._text() not in _ANATOMIES:
            _ANATOMIES[self._text()] = _anatomy(exported, stack, roles, built)
        return exported, stack, roles, built

    @property
    def _anatomy(self) -> _Anatomy:
        """From the first export, since each takes a second."""
        if self._text() not in _ANATOMIES:
            self._exported(self.inputs((2, min(8, self.max_seq)), "float32"), "float32", 0.0)
        return _ANATOMIES[self._text()]

    @property
    def layers(self) -> int:
        return len(self._numbers)

    @property
    def _numbers(self) -> Sequence[int]:
        return self.kept or range(len(self._anatomy.kinds))

    @property
    def heads(self) -> int:
        return self._anatomy.heads

    @property
    def kv_heads(self) -> int:
        return self._anatomy.kv_heads

    def has_equal_layers(self, shape: Shape, dtype: str, dropout: float) -> bool:
        return self._exported(self.inputs(shape, dtype), dtype, dropout)[1].has_equal_layers

    def can_pack(self) -> bool:
        if POSITIONS not in inspect.signature(self._anatomy.built.model.forward).parameters:
            return False
        tokens = ArraySpec((2, PROBED_LENGTH), np.int32)
        try:
            exported, stack, *_ = self._exported({"input_ids": tokens, POSITIONS: tokens}, "float32", 0.0)
        except Error:
            return False
        return _keeps_records_apart(exported, stack)

    @property
    def kinds(self) -> list[int]:
        return self._anatomy.kinds

    def with_layers(self, numbers: Sequence[int], tied: bool) -> Imported:
        return replace(self, tied=tied, kept=() if [*numbers] == [*range(len(self.kinds))] else (*numbers,))

    def with_dropouts(self, rates: tuple[float, ...]) -> Imported:
        if any(rates) and not self.rates:
            raise Error("This architecture has no dropout. Leave --dropout out.")
        return replace(self, dropouts=rates)

    def weights(self) -> dict[str, Weight]:
        weights, path, kinds, *_ = self._anatomy
        gone = tuple(f"{path}.{layer}." for layer in {*range(len(kinds))}.difference(self._numbers))
        return {name: x for name, x in weights.items() if not name.startswith(gone)}

    def logits(
        self, params: Mapping[str, Tensor], ids: Any, random: Random, dropout: float, style: Style = PLAIN
    ) -> Any:
        return self.outputs(params, ids, random, dropout, style)[0]

    def outputs(
        self, params: Mapping[str, Tensor], ids: Any, random: Random, dropout: float, style: Style
    ) -> list[Any]:
        given, features = _by_name(ids), self._features
        given = given if style.positions is None else given | {POSITIONS: style.positions}
        dtype = params[next(iter(params))].dtype.name
        exported, stack, roles, built = self._exported(given, dtype, dropout)
        # In a scan, the first layer's calls stand for all.
        first = current = stack.prefix(0)

        def read(path: str) -> Tensor:
            side, _, name = path.partition(".")
            if side == "inputs":
                x = given[name]
                return x.reshape(len(x), *features[name]) if name in features else cast(x, np.int64)
            return params[name.replace(first, current)] if side == "params" else as_array(built.model.get_buffer(name))

        # A sample of the layers has no balancing loss, which spans them all.
        values, streams, aside = Values(read), {*roles.streams}, [] if self.kept else [*stack.aside]

        def run(calls: Iterable[Call], layer: object = None) -> None:
            for number, call in enumerate(calls):
                operands: Any = values
                if call.name in LINEAR and call.args[1].parameter:
                    x, weight = call.args[:2]
                    operands = ChainMap({weight: (w := values[weight]), x: style.operand(values[x], w)}, values)
                own = partial(replayed, call, operands, random, f"{call.module}.".replace(first, current)[:-1])
                if call.name == "attention":
                    values[call.args[0]] = named(values[call.args[0]], f"{HEADS}.{layer}.{number}.queries", weight=True)
                    values[call] = named(own(), f"{HEADS}.{layer}.{number}.mixed")
                else:
                    is_cheap = call.name in (*CHEAP, *VIEWS) or call in roles.up_projections
                    values[call] = (style.cheap(own) if is_cheap and layer is not None else own)()
                if product := roles.products.get(call):
                    name = product.weight.parameter.replace(first, current)
                    values[call] = style.adapted(values[call], values[product.x], name)
                if call in roles.routed:
                    values[call] = marked_routed(values[call], roles.routed[call], f"{layer}.{number}")
                if call in streams and call not in stack.streams and layer is not None:
                    values[call] = named(values[call], f"{STREAM}.{layer}.{number}")

        def block(x: Tensor, layer: int | Layers) -> Tensor:
            index = 0 if isinstance(layer, Layers) else self._numbers[layer]
            nonlocal current
            current = stack.prefix(layer if isinstance(layer, Layers) else 0)
            values[stack.streams[index]] = _shaped(x, stack.streams[index].shape)
            run(stack.layers[index], layer)
            # At once, so that only running sums pass from stage to stage.
            while ready := [x for x in aside if all(y in values or y.op == INPUT for y in x.operands)]:
                run(ready)
                aside[:] = [x for x in aside if x not in values]
            current = first
            return _as_stream(values[stack.streams[index + 1]])

        run(stack.before)
        x = style.layers(self.layers, block, named(_as_stream(values[stack.streams[0]]), layer_end(-1)), random)
        values[stack.streams[-1]] = _shaped(x, stack.streams[-1].shape)
        run(stack.after)
        run(aside)
        logits, *penalties = exported.outputs[: 1 if self.kept else None]
        return [_as_stream(values[logits]), *(values[x] for x in penalties)]

    def names_of(self, keys: Iterable[str]) -> tuple[dict[str, str], Stacks]:
        return names_in_model(model := self._anatomy.built.model, keys), stacked_experts(model, keys)

    def fixed(self) -> dict[str, Array]:
        """The buffers that a file of weights may hold, with the values that the config gives them."""
        model = self._anatomy.built.model
        return {name: as_array(x) for name, x in model.named_buffers() if name in model.state_dict()}

    def refuse_training(self, is_exported: bool) -> None:
        if self.task != hf.CAUSAL:
            raise Error(
                "spmd train teaches next tokens, and this is no causal model. Use spmd.torch.parallelize for it."
            )
        if is_exported and (unused := self._anatomy.built.starts.keys() - self.weights().keys()):
            raise Error(f"Text does not reach {min(unused)}, so --export would lose it. Use spmd.torch.parallelize.")


_ANATOMIES: dict[str, _Anatomy] = {}


@lru_cache(maxsize=hf.KEPT_EXPORTS)
def _structure(*key: Any) -> tuple[Stack, Roles]:
    return stack_of(exported := hf.exported(*key)), Roles(exported.calls)


def _anatomy(exported: Exported, stack: Stack, roles: Roles, built: hf.Built) -> _Anatomy:
    # The optimizer names a group after its first weight, which must be the same where one layer stands for all.
    by_layer = sorted(exported.calls, key=lambda call: stack.layer_of(call.parameter) or 0)
    linear = {name for name in roles.linear_weights if name.startswith(f"{stack.path}.")}
    frozen = {name for name, x in built.model.named_parameters() if not x.requires_grad}
    outputs = {name: x.outputs for name, x in roles.adaptable.items() if name.startswith(f"{stack.path}.")}
    weights = {
        name: Weight(
            call.shape,
            roles.splits.get(name, "..."),
            *built.starts[name],
            name in linear,
            name in frozen,
            outputs.get(name),
        )
        for call in by_layer
        if call.op == INPUT and (name := call.parameter)
    }
    counts = {(x.args[0].shape[2], x.args[1].shape[2]) for x in exported.calls if x.name == "attention"}
    heads, keys = counts.pop() if len(counts) == 1 else (0, 0)
    return _Anatomy(weights, stack.path, stack.kinds, heads, keys if keys > 1 else heads, built)


def _keeps_records_apart(exported: Exported, stack: Stack) -> bool:
    """Tokens may meet only in attention whose mask follows the positions, and nothing else may count the tokens."""

    def reading(name: str) -> set[Call]:
        found = {x for x in exported.calls if x.op == INPUT and x.args[0] == f"inputs.{name}"}
        for call in exported.calls:
            found.update([call] * (not found.isdisjoint(call.operands)))
        return found

    def spans_tokens(call: Call) -> bool:
        return PROBED_LENGTH in getattr(call.type, "shape", ())

    def is_local(call: Call) -> bool:
        if call.name == "attention":
            return not positioned.isdisjoint(call.args[3])
        read = [x for x in call.operands if x in active]
        counts = any(spans_tokens(x) for x in call.operands if x not in active and x not in positioned)
        shifts = call.name in ("slice", "select", "cat") and len({*map(spans_tokens, (call, *read))}) > 1
        return not (counts or shifts or MIXING.fullmatch(call.name) or (call.name in PRODUCTS and len(read) > 1))

    active, positioned = reading("input_ids").difference(stack.aside), reading(POSITIONS)
    return any(x.name == "attention" for x in active) and all(map(is_local, active))


@cache
def _features(text: str, task: str) -> dict[str, Shape]:
    return hf.features_of(hf.config_of(json.loads(text)), task)


def _by_name(ids: Any) -> dict[str, Any]:
    return ids if isinstance(ids, dict) else {"input_ids": ids}


def _shaped(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)


def _as_stream(x: Tensor) -> Tensor:
    """With three dims."""
    return _shaped(x, (x.shape[0], 1, x.shape[1]) if x.ndim == 2 else (*x.shape[:2], math.prod(x.shape[2:])))
