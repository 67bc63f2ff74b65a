"""Adam and AdamW, with loss scaling and learning-rate schedules. The same code runs on arrays, and traced in a plan."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from spmd.errors import Error, suggest
from spmd.frontend.numpy.function import ArraySpec
from spmd.frontend.numpy.layers import squared_l2_norm
from spmd.frontend.numpy.scans import sum_over_layers
from spmd.graph.tree import leaves, map_leaves, matching
from spmd.mesh.reductions import accumulator, is_float
from spmd.rules.ops.elementwise import cast
from spmd.rules.ops.optimizer import LIMITS, AdamScalars, adam, check_range
from spmd.rules.recorder import RECORDER, Tensor
from spmd.rules.value import Value

LOWEST, HIGHEST = 2.0**-24, 2.0**64


@dataclass(frozen=True)
class LossScaling:
    """The scale halves after an overflow, and doubles after `growth_interval` steps without one."""

    initial: float = 2.0**16
    growth_interval: int = 1000

    def __post_init__(self) -> None:
        if not LOWEST <= self.initial <= HIGHEST or not 1 <= self.growth_interval < math.inf:
            raise Error(f"{self} is out of range. Give a scale from 2**-24 to 2**64, and an interval of at least 1.")

    def init(self) -> dict[str, Tensor]:
        return {"loss_scale": np.float32(self.initial), "steps_without_overflow": np.int64(0)}

    def update(self, state: Mapping[str, Tensor], overflow: Tensor) -> dict[str, Tensor]:
        scale, calm = state["loss_scale"], state["steps_without_overflow"] + 1
        grow = calm >= self.growth_interval
        scale = np.where(overflow, scale / 2, np.where(grow, scale * 2, scale))
        return {
            "loss_scale": np.clip(scale, LOWEST, HIGHEST),
            "steps_without_overflow": np.where(overflow | grow, 0, calm),
        }


State = dict[str, Any]
POWERS = {"beta1": "beta1_power", "beta2": "beta2_power"}
GROUP_KEYS = (*LIMITS, "lr_scale", "frozen")


def global_norm(grads: Any) -> Tensor:
    """The norm of all the gradients together."""
    return np.sqrt(sum_over_layers(squared_l2_norm, [*leaves(grads).values()] or [np.zeros(1)])).reshape(())


@dataclass(frozen=True, eq=False)
class Adam:
    """Each hyperparameter is a number or a one-element tensor. `lr` may also be a function of the updates made.

    weight_decay: decoupled, as in AdamW.
    l2: this times the parameter is added to its gradient.
    clip: the largest global gradient norm; 0 turns clipping off.
    groups: for each glob of parameter paths, its own hyperparameters, `lr_scale` or `frozen`. Later ones win.
    loss_scaling: the gradients are those of the loss times `state["loss_scale"]`; an overflow skips the update.
    merged: a group shares one pair of beta powers, and is updated by one call.
    `state = adam.init(params)`, and then `params, state = adam.update(params, grads, state, norm=None)`. A parameter
    whose gradient is None or missing is left as it is, and `norm` is a `global_norm` that you have already. The
    state holds, by parameter path, the moments `first` and `second`, a float32 `master` for each half-precision
    parameter, and `beta1_power` and `beta2_power`, the products of the betas so far. `updates` counts those that
    were not skipped.
    """

    lr: Any = 1e-3
    beta1: Any = 0.9
    beta2: Any = 0.999
    epsilon: Any = 1e-8
    weight_decay: Any = 0.0
    _: KW_ONLY
    l2: Any = 0.0
    clip: float = 0.0
    groups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    loss_scaling: LossScaling | None = None
    merged: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.groups, Mapping) or not all(isinstance(x, Mapping) for x in self.groups.values()):
            raise Error("groups must map globs to settings, as in {'*.bias': {'weight_decay': 0}}.")
        for glob, settings in self.groups.items():
            if unknown := settings.keys() - {*GROUP_KEYS}:
                raise Error(f"The group {glob!r} has no setting {min(unknown)!r}. {suggest(min(unknown), GROUP_KEYS)}")
        for settings in ({name: getattr(self, name) for name in (*LIMITS, "clip")}, *self.groups.values()):
            for name, value in settings.items():
                _validate(name, value)

    def init(self, params: Any) -> State:
        """The state before the first update. For parameters that are `ArraySpec`s, its large arrays are too."""
        params = leaves(params)
        groups = self._groups(params)
        trained = {name: params[name] for _, members in groups for name in members}
        if odd := [name for name, x in trained.items() if not is_float(x.dtype)]:
            raise Error(f"The parameter {odd[0]} is {params[odd[0]].dtype}. Convert it to floats, or freeze it.")
        keys = [members[0] for _, members in groups] if self.merged else trained
        state = {
            "master": {name: _wide(x, zeros=False) for name, x in trained.items() if x.dtype != accumulator(x.dtype)},
            "first": {name: _wide(x, zeros=True) for name, x in trained.items()},
            "second": {name: _wide(x, zeros=True) for name, x in trained.items()},
            **{power: {key: np.ones(1) for key in keys} for power in POWERS.values()},
            "updates": np.int64(0),
        }
        return state | (self.loss_scaling.init() if self.loss_scaling else {})

    def update(self, params: Any, grads: Any, state: State, *, norm: Tensor | None = None) -> tuple[Any, State]:
        """The new parameters and state. A parameter whose gradient is None or missing is left as it is.

        `norm` is the `global_norm` of the gradients that are used, if you have it already.
        """
        values, grads, groups = leaves(params), leaves(grads), self._groups(leaves(params))
        _check_fit(values, grads, state, groups)
        grads = {name: grads[name] for _, members in groups for name in members if name in grads}
        grad_scale, skip = self._scale_and_skip(grads, state, norm)
        new = {key: dict(x) if isinstance(x, dict) else x for key, x in state.items()}
        for settings, members in groups:
            given = _hyperparameters(settings, state["updates"]) | {"grad_scale": grad_scale, "skip": skip}
            shared = np.stack([_scalar(given[name]) for name in AdamScalars._fields[: -len(POWERS)]])
            factors = {power: np.where(skip, 1.0, given[beta]) for beta, power in POWERS.items()}
            for together in [members] if self.merged else ([name] for name in members):
                if names := [name for name in together if name in grads]:
                    for power, factor in factors.items():
                        new[power][together[0]] = state[power][together[0]] * factor
                    scalars = np.concatenate([shared, *(new[power][together[0]] for power in factors)])
                    _step(names, values, grads, new, scalars)
        values |= {name: cast(x, values[name].dtype) for name, x in new["master"].items() if name in grads}
        new["updates"] = state["updates"] + np.where(skip, 0, 1)
        if self.loss_scaling:
            new |= self.loss_scaling.update(state, skip)
        return map_leaves(lambda path, _: values[path], params), new

    def _groups(self, names: Iterable[str]) -> list[tuple[dict[str, Any], list[str]]]:
        """The settings and the members of each set of parameters that the same globs match, unless frozen."""
        globs: dict[str, tuple[str, ...]] = dict.fromkeys(names, ())
        for glob in self.groups:
            if not (found := matching(glob, globs)):
                raise Error(f"The group {glob!r} matches no parameter. {suggest(glob, globs)}")
            globs |= {name: (*globs[name], glob) for name in found}
        groups: dict[tuple[str, ...], tuple[dict[str, Any], list[str]]] = {}
        for name, own in globs.items():
            overrides = {key: value for glob in own for key, value in self.groups[glob].items()}
            groups.setdefault(own, ({key: getattr(self, key) for key in LIMITS} | overrides, []))[1].append(name)
        return [(settings, members) for settings, members in groups.values() if not settings.get("frozen")]

    def _scale_and_skip(self, grads: Mapping[str, Tensor], state: State, norm: Tensor | None) -> tuple[Tensor, Tensor]:
        if not (self.clip or self.loss_scaling):
            return 1.0, False
        # The norm spans all ranks, so an overflow on one shows in it on all.
        norm = _scalar(global_norm(grads) if norm is None else norm)
        scale = 1 / _scalar(state["loss_scale"]) if self.loss_scaling else 1.0
        clipped = np.minimum(1, self.clip / (norm * scale + 1e-6)) if self.clip else 1.0
        return scale * clipped, ~np.isfinite(norm) if self.loss_scaling else False


@dataclass(frozen=True, eq=False)
class AdamW(Adam):
    """`Adam` with a weight decay of 0.01 unless another is given."""

    weight_decay: Any = 0.01


def _step(names: list[str], values: dict[str, Tensor], grads: Mapping[str, Tensor], new: State, scalars: Any) -> None:
    """Puts the updated parameters, or their masters, and moments in place of the old ones."""
    # In a plan each parameter has its own layout, so there the calls are merged after lowering.
    for batch in ([name] for name in names) if RECORDER.get() else [names]:
        homes = [(new["master"] if name in new["master"] else values, name) for name in batch]
        operands = (x for home, n in homes for x in (home[n], grads[n], new["first"][n], new["second"][n]))
        results = iter(adam(*operands, scalars))
        for home, name in homes:
            home[name], new["first"][name], new["second"][name] = next(results), next(results), next(results)


def _hyperparameters(settings: Mapping[str, Any], updates: Tensor) -> dict[str, Tensor]:
    lr = settings["lr"](updates) if callable(settings["lr"]) else settings["lr"]
    others = {name: _scalar(settings[name]) for name in LIMITS if name != "lr"}
    return others | {"lr": _scalar(lr) * _scalar(settings.get("lr_scale", 1.0))}


def _scalar(x: Any) -> Tensor:
    return cast(x if isinstance(x, Value) else np.asarray(x), np.float64).reshape(())


def _wide(param: Any, zeros: bool) -> Any:
    dtype = accumulator(param.dtype)
    if isinstance(param, ArraySpec):
        return replace(param, dtype=dtype)
    if isinstance(param, Value):
        return np.zeros_like(param, dtype) if zeros else param.astype(dtype)
    return np.zeros(param.shape, dtype) if zeros else np.array(param, dtype)


def _validate(name: str, value: Any) -> None:
    if name == "frozen" or (name == "lr" and callable(value)):
        return
    if not (isinstance(value, numbers.Real) or (name != "clip" and getattr(value, "size", None) == 1)):
        raise Error(f"{name} is {value!r}. Give a number{'' if name == 'clip' else ', or a tensor of one element'}.")
    if not isinstance(value, Value):
        check_range(name, np.asarray(value).item(), LIMITS.get(name, np.inf))


def _check_fit(
    params: Mapping[str, Tensor], grads: Mapping[str, Tensor], state: State, groups: list[tuple[Any, list[str]]]
) -> None:
    for name, grad in grads.items():
        if name not in params:
            raise Error(f"There is a gradient for {name!r}, but no such parameter. {suggest(name, params)}")
        if grad.shape != params[name].shape:
            raise Error(f"The gradient of {name} has shape {grad.shape}, not {params[name].shape}. Pass its own.")
    for name in (name for _, members in groups for name in members):
        if name not in state.get("first", ()):
            raise Error(f"The state has no moments for {name!r}. Make it with this optimizer's init(params).")


@dataclass(frozen=True)
class Schedule:
    """The rate rises in equal steps to `peak` at update `warmup`.

    With `decay_steps` it then follows half a cosine, down to `final` once that many updates have been made in all.
    """

    peak: float
    warmup: int = 0
    decay_steps: int = 0
    final: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_range(f"The schedule's {name}", value)

    def __call__(self, updates: Tensor) -> Tensor:
        """The rate of the update that follows this many."""
        rate: Tensor = self.peak
        if self.decay_steps:
            progress = np.clip((updates - self.warmup) / max(self.decay_steps - self.warmup, 1), 0, 1)
            rate = self.final + (self.peak - self.final) * (1 + np.cos(math.pi * progress)) / 2
        return rate * np.minimum((updates + 1) / self.warmup, 1) if self.warmup else rate
