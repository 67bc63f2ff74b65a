"""The ways in which a plan shows itself."""

from __future__ import annotations

from abc import ABC, abstractmethod

from spmd.report.listing import listing
from spmd.report.page import frame, page
from spmd.report.reasons import reason_for
from spmd.report.spans import predicted_events
from spmd.report.summary import summary
from spmd.report.text import joined
from spmd.report.trace import write_trace
from spmd.report.view import View
from spmd.report.writing import FilePath, write_text


class Shown(ABC):
    @property
    @abstractmethod
    def _view(self) -> View: ...

    def __str__(self) -> str:
        return joined(listing(self._view))

    def summary(self) -> str:
        """One screen: time, memory, traffic, the arguments' layouts and the costliest collectives."""
        return joined(summary(self._view))

    def why(self, subject: str | int) -> str:
        """Explains a tensor, given its name, or a collective, given its index in `collectives`."""
        return joined(reason_for(self._view, subject).lines())

    def write_html(self, path: FilePath) -> None:
        """Writes one self-contained page on which to explore the plan."""
        write_text(path, page(self._view))

    def write_trace(self, path: FilePath) -> None:
        """Writes the predicted timeline as a Chrome trace, which Perfetto opens."""
        write_trace(path, predicted_events(self._view))

    def _repr_html_(self) -> str:
        return frame(self._view)
