"""Other cuts and pins of a model that does not convert as it is."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from migrate.errors import InputError
from migrate.frontends.model import Model


class AmbiguousError(InputError):
    """The outputs cannot be told."""

    choices: Sequence[Sequence[str]] = ()
    """Sets of outputs that may be meant, the likeliest first."""

    def among(self, choices: Sequence[Sequence[str]]) -> AmbiguousError:
        self.choices = choices
        return self


@dataclass(frozen=True)
class Alternative:
    model: Model
    """Its new inputs may still lack a size."""
    changes: tuple[str, ...]
    """What is different, each to follow "To": "start after them"."""
    lost_layers: int = 0
    """How many layers with weights it leaves out."""
    notes: tuple[str, ...] = ()
    """How the sizes of its new inputs were found, once it has been tried."""


@runtime_checkable
class HasAlternatives(Protocol):
    def alternatives(self, blocked: Collection[str]) -> Iterator[Alternative]:
        """Yield models that may do without the named nodes, the one that keeps most first. None has been tried."""
