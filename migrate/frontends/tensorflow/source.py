"""A TensorFlow model as its reader gives it, before it is cut."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from migrate.frontends.tensorflow.library import v1
from migrate.validation.arrays import Tensors

Calls: TypeAlias = Callable[[Sequence[Tensors]], Iterator[tuple[Tensors, Tensors]]]
IN_FLOAT32 = "bfloat16 computed in float32"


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
    load: Callable[[list[str]], Tensors] | None = None
    """For a graph with variables: the values of these variables' nodes."""
    variable_names: dict[str, str] = field(default_factory=dict)
    """The name that users know a variable by, where that is not its node's."""
    effects: list[str] = field(default_factory=list)
    """Nodes that run in every call, whichever outputs are wanted."""
    altered: tuple[str, ...] = ()
    """How the graph departs from the model as it was saved, in the words that a verdict puts after "TensorFlow"."""
    calls: Calls | None = None
    """Consecutive calls of a function that assigns variables: its outputs, and the variables' values by node."""
