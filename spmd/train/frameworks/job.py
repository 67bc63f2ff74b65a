"""A step and its strategy as the degrees, batches and cuts that both trainers take, and what neither can do."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from spmd.errors import Error
from spmd.mesh.cluster import Cluster
from spmd.mesh.process_mesh import Axes
from spmd.report.text import printable
from spmd.train.frameworks.architecture import Architecture
from spmd.train.step import TrainStep
from spmd.train.strategies import BATCH, Parallelism


class Export(NamedTuple):
    """`code` is a file that the trainer takes, and `notes` say where the run will differ from the plan."""

    code: str
    usage: str
    settings: dict[str, Any]
    notes: list[str]


@dataclass(frozen=True)
class Job:
    """`trainer` is its name in messages, and `step` has its micro-batches filled in."""

    trainer: str
    model: Architecture
    step: TrainStep
    parallel: Parallelism
    cluster: Cluster

    def axes(self, *strategies: str) -> Axes:
        """Those with more than one rank."""
        mesh, axes = self.parallel.mesh, self.parallel.axes
        return mesh.ordered(axes[name] for name in strategies if name in axes and mesh[axes[name]] > 1)

    def count(self, *strategies: str) -> int:
        return self.parallel.count(*strategies)

    @property
    def parameter_axes(self) -> Axes:
        """That shard the parameters, as in `Parallelism.stored`."""
        return self.axes("fsdp", "ep", "cp") if "fsdp" in self.parallel.axes else ()

    @property
    def state_axes(self) -> Axes:
        """That shard the optimizer's state."""
        return self.axes("fsdp", "zero", "ep", "cp") if {"fsdp", "zero"} & {*self.parallel.axes} else ()

    @property
    def replica_axes(self) -> Axes:
        """Under hybrid sharding, those along which the shards are repeated."""
        shards = self.parameter_axes or self.state_axes
        return tuple(axis for axis in self.axes(*BATCH) if shards and axis not in shards)

    @property
    def replicas(self) -> int:
        return self.parallel.mesh.count(self.replica_axes)

    @property
    def ep(self) -> int:
        return self.parallel.mesh.count(self.parallel.expert_axes)

    @property
    def expert_tp(self) -> int:
        """The ranks that split each expert's matrices."""
        return 1 if {*self.axes("tp")} & {*self.parallel.expert_axes} else self.count("tp")

    @property
    def micro_batches(self) -> int:
        return self.step.micro_batches or 1

    @property
    def rows(self) -> int:
        """The sequences that a rank takes in one micro-batch."""
        return self.step.batch // self.micro_batches // self.count(*BATCH)

    @cached_property
    def stage_layers(self) -> tuple[int, ...]:
        """Of each chunk. The last and then the first get fewer, since they have the head and the embedding."""
        chunks, layers = self.count("pp") * self.parallel.interleave, self.model.layers
        if given := self.parallel.stage_layers:
            if len(given) != chunks or sum(given) != layers or 0 in given[1:-1]:
                raise Error(
                    f"--stage-layers gives {sum(given)} layers to {len(given)} chunks. Give the model's {layers} to "
                    f"{chunks}; only the first and the last may have none."
                )
            return given
        if layers < chunks - 2:
            raise self.refusal(f"cut {layers} layers into {chunks} chunks", "Use fewer stages, or less --interleave")
        share, rest = divmod(layers, chunks)
        longer = {*[*range(1, chunks - 1), 0][:rest]}
        return tuple(share + (chunk in longer) for chunk in range(chunks))

    @property
    def chunks(self) -> list[range]:
        return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(self.stage_layers, initial=0))]

    @property
    def rounds(self) -> int:
        """The groups of micro-batches that go round an interleaved pipeline together."""
        return max(self.micro_batches // self.count("pp"), 1)

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.count("pp") > 1 and not self.parallel.stage_layers:
            cuts = ",".join(map(str, self.stage_layers))
            notes.append(f"Stages hold whole layers. To predict these, give spmd plan --stage-layers {cuts}")
        if self.parameter_axes and self.micro_batches > 1 and self.count("pp") == 1:
            notes.append(
                "Each micro-batch's gradients are scattered. The plan does that only if whole ones do not fit."
            )
        return notes

    def described(self, release: str, export: Export) -> dict[str, Any]:
        """What `--json` prints. The file's `text` starts with the notes, as comments."""
        gpus = self.parallel.mesh.size
        heading = [f"For {self.trainer} {release}, with a world size of {gpus}.", export.usage, *export.notes]
        # A note may quote a user's text, whose line breaks would end the comment.
        comments = [f"# {printable(line)}" for line in heading]
        facts = {"trainer": self.trainer, "release": release, "gpus": gpus, "stage_layers": self.stage_layers}
        return facts | export.settings | {"notes": export.notes, "text": "\n".join([*comments, export.code, ""])}

    def refusal(self, what: str, way_out: str) -> Error:
        return Error(f"{self.trainer} cannot {what}. {way_out}.")

    def refuse_uneven(self) -> None:
        """spmd fills up or leaves unequal whatever does not divide, and the trainers do not."""
        model, experts, step, tp, cp = self.model, self.model.experts, self.step, self.count("tp"), self.count("cp")
        if self.axes("sp") not in ((), self.axes("tp")):
            raise self.refusal("run sp on other ranks than tp's", "Give one axis tp, and --strategy tp+sp")
        if self.parallel.expert_axes and not experts:
            raise Error("ep splits a model's experts, and this one has none. Use dp in its place.")
        if {*self.replica_axes} & {*self.parallel.expert_axes}:
            raise self.refusal("spread experts over the replicas of hybrid sharding", "Keep them off that axis")
        if step.batch % (parts := self.micro_batches * self.count(*BATCH)):
            raise self.refusal(
                f"cut a batch of {step.batch} into {self.micro_batches} equal micro-batches for each of "
                f"{self.count(*BATCH)} data-parallel ranks",
                f"Give a --batch that is a multiple of {parts}, or another --accumulate",
            )
        for parts in (2 * cp if cp > 1 else 1, cp * self.count("sp")):
            if step.seq % parts:
                raise self.refusal(f"cut {step.seq} tokens into {parts} equal parts", "Give a --seq that they divide")
        splits = [("heads", model.heads, tp), ("key heads", model.kv_heads, tp), ("MLP columns", model.inner, tp)]
        if experts:
            splits += [("experts", experts.number, self.ep), ("columns of an expert", experts.inner, self.expert_tp)]
            splits += [("columns of the shared experts", experts.shared, tp)]
        for name, size, ranks in splits:
            if size % ranks:
                raise self.refusal(f"split {size} {name} evenly over {ranks} ranks", "Give a --mesh that divides them")
        if self.parallel.interleave > 1 and self.micro_batches % self.rounds:
            raise self.refusal(
                f"interleave {self.micro_batches} micro-batches in {self.rounds} unequal groups",
                f"Give an --accumulate that is a multiple of {self.count('pp')}",
            )

    def refuse_idle_stages(self) -> None:
        if self.micro_batches < (stages := self.count("pp")):
            raise self.refusal(
                f"run this schedule on {stages} stages with {self.micro_batches} micro-batches",
                f"Give an --accumulate of at least {stages}",
            )
