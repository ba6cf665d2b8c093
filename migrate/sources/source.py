"""A TensorFlow model as its reader gives it, before it is cut."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from migrate.compare import Tensors
from migrate.sources.tensorflow import v1


@dataclass
class Source:
    kind: str
    graph: v1.GraphDef
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    """Both from a signature: the name that users know, and the graph's tensor."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Further names that may be typed for a tensor."""
    freeze: Callable[[list[str]], v1.GraphDef] | None = None
    """For a graph with variables: the frozen graph of these nodes."""
    original: Callable[[Tensors], Tensors] | None = None
    """The model before it was frozen, by the signature's names."""
