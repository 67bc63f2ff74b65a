"""The settings that decide a run's numbers. A checkpoint keeps them, so that a resumed run goes on alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from spmd.errors import Error, suggest
from spmd.train.defaults import Settings
from spmd.train.lora import ONLY_ADAPTERS, adapted
from spmd.train.model import Model
from spmd.train.optimizer import AdamW, Schedule
from spmd.train.step import TrainStep

DEFAULT_SEQ = 128
DTYPES = ("float32", "float64", "bfloat16", "float16")
FP8 = "fp8"
# With another value of one of these, the saved state or the place in the data would mean something else.
FIXED = ("batch", "seq", "seed", "dtype", "freeze", "no_decay", "lora", "lora_alpha", "lora_targets")


def train_step(
    model: Model,
    batch: int,
    seq: int | None,
    dtype: str,
    dropout: float | None = None,
    freeze: Sequence[str] = (),
    grad_dtype: str | None = None,
    lora: int = 0,
    lora_alpha: float | None = None,
    lora_targets: Sequence[str] = (),
    **settings: Any,
) -> TrainStep:
    """`dropout` takes the place of all the config's rates."""
    if dtype not in (*DTYPES, FP8):
        raise Error(f"Cannot train in {dtype!r}. {suggest(dtype, (*DTYPES, FP8))}")
    if dtype == FP8:
        dtype, settings = "bfloat16", settings | {"fp8": True}
    if grad_dtype not in (None, dtype, *["float32"] * (dtype != "float64")):
        raise Error(f"Gradients of {dtype} cannot be added up in {grad_dtype!r}. Give --grad-dtype {dtype}, or none.")
    if grad_dtype == dtype:
        settings["wide_sums"] = False
    if dropout is not None:
        model = model.with_dropouts((dropout,) * len(model.dropouts))
    if not lora and (lora_alpha or lora_targets):
        raise Error("--lora-alpha and --lora-targets are for adapters. Give their rank too, as in --lora 8.")
    model = adapted(model, lora, lora_alpha, lora_targets) if lora else model
    adam = settings.get("optimizer") or AdamW(lr=1e-4, clip=1.0)
    groups = {**adam.groups}
    for glob, is_frozen in (*ONLY_ADAPTERS * bool(lora), *((glob, True) for glob in freeze)):
        groups[glob] = {**groups.pop(glob, {}), "frozen": is_frozen}
    settings["optimizer"] = replace(adam, groups=groups)
    seq = seq or min(DEFAULT_SEQ, model.max_seq)
    return TrainStep(model, batch, seq, dtype=dtype, dropout=max(model.dropouts), **settings)


@dataclass(frozen=True)
class Recipe(Settings):
    @property
    def schedule(self) -> Schedule:
        return Schedule(self.lr, self.warmup, self.decay_steps, self.final_lr)

    def step(self, model: Model, keep_grads: bool = False) -> TrainStep:
        if self.dtype == FP8:
            raise Error("fp8 is only predicted, by spmd plan and spmd sweep. Train with --dtype bfloat16.")
        if self.final_lr and not self.decay_steps:
            raise Error("--final-lr is where the cosine decay ends. Give --decay-steps too.")
        groups: dict[str, dict[str, Any]] = {glob: {"weight_decay": 0.0} for glob in self.no_decay}
        adam = AdamW(self.lr, self.beta1, self.beta2, self.epsilon, self.weight_decay, clip=self.clip, groups=groups)
        settings: dict[str, Any] = {"dropout": self.dropout, "seed": self.seed, "micro_batches": self.accumulate}
        settings |= {
            name: getattr(self, name) for name in ("recompute", "freeze", "lora", "lora_alpha", "lora_targets")
        }
        optimizer = replace(adam, lr=self.schedule)
        return train_step(
            model, self.batch, self.seq, self.dtype, optimizer=optimizer, keep_grads=keep_grads, **settings
        )


def resumed(saved: Any, given: Mapping[str, Any], origin: str) -> Recipe:
    """The saved recipe, with the options that were given again in place of its own."""
    if not isinstance(saved, dict) or not all(map(_fits, saved.items())) or not saved:
        raise Error(f"{origin} does not hold the settings of spmd train. Read it with spmd.load instead.")
    recipe = Recipe(**saved)
    for name in FIXED:
        if given.get(name, old := getattr(recipe, name)) != old:
            flag = f"--{name.replace('_', '-')}"
            raise Error(
                f"{origin} was trained with {flag} {old}, and cannot go on with {given[name]}. "
                f"Leave {flag} out, or --export the model and start a new run from that."
            )
    return replace(recipe, **given)


def _fits(setting: tuple[str, Any]) -> bool:
    (name, value), defaults = setting, asdict(Recipe())
    if name == "dropout":
        return value is None or type(value) is float
    if name not in defaults or type(value) is not type(defaults[name]):
        return False
    if isinstance(value, list):
        return all(isinstance(glob, str) for glob in value)
    return not isinstance(value, int) or (name == "batch") <= value < 2**63
