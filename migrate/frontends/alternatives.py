"""Other cuts and pins of a model that does not convert as it is."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from migrate.errors import InputError
from migrate.frontends.model import Model


@dataclass(frozen=True)
class Choice:
    outputs: Sequence[str] = ()
    signature: str | None = None

    def __str__(self) -> str:
        return (
            f"the signature {self.signature}"
            if self.signature
            else f"the network that ends in {', '.join(self.outputs)}"
        )


class AmbiguousError(InputError):
    """The file holds several models, and none stands out."""

    choices: Sequence[Choice] = ()
    """The likeliest first."""

    def among(self, choices: Sequence[Choice]) -> AmbiguousError:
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
