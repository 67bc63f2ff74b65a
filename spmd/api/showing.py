"""The ways in which a plan shows itself."""

from __future__ import annotations

from abc import ABC, abstractmethod

from spmd.report.listing import listing
from spmd.report.view import View


class Shown(ABC):
    @property
    @abstractmethod
    def _view(self) -> View: ...

    def __str__(self) -> str:
        view = self._view
        return listing(view.name, view.plan, view.types, view.sizes)
