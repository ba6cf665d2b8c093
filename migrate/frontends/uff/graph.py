"""A UFF graph as plain Python values, with typed access to its fields."""

from __future__ import annotations

import graphlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from migrate.errors import InputError

LARGEST_WINDOW = 4096
ANCHORS = ("_GridAnchor_TRT", "_GridAnchorRect_TRT")
REGISTERED_ORDER = "trt_migrate_order"
"""A field that `UffParser` gives an input: the order that the script registered."""
ORIGINAL = "trt_migrate_original"
"""A field that `migrate.legacy` gives a plugin: the tensor that the ops which it replaced computed."""
UNEDITED = "trt_migrate_unedited"
"""A field that `migrate.legacy` gives NMS_TRT: the whole TensorFlow graph, as it was before the edits."""


class Edge(NamedTuple):
    node: str
    port: int | None = None
    """It is None in files from NVIDIA's writer, which dropped it."""

    @classmethod
    def parse(cls, text: str) -> Edge:
        match = re.fullmatch(r"(.+):(\d{1,4})", text)
        return cls(match[1], int(match[2])) if match else cls(text, 0)


def damaged(problem: str) -> InputError:
    return InputError(
        f"the UFF graph is damaged: {problem}.", "Copy the file again, or convert the frozen graph that it came from."
    )


@dataclass(eq=False)
class UffNode:
    name: str
    op: str
    """A plugin, or a TensorFlow op that UFF has no name for, starts with an underscore."""
    inputs: list[Edge]
    fields: dict[str, Any] = field(default_factory=dict)
    array: np.ndarray | None = None
    """A Const's elements."""
    absent: str | None = None
    """Why a Const has none: "skipped" by a text dump, or "lost" by the writer."""
    plugin_fields: frozenset[str] = frozenset()
    """The fields that `create_plugin_node` made."""
    is_stock: bool = False
    """It is a plugin of `stock.catalogue`, and is neither kept nor lowered by the user."""
    per_box: bool = False
    """Its result is [images, boxes, ...], since it follows a plugin that crops."""

    def _field(self, key: str, default: Any, fits: bool, wanted: str) -> Any:
        if key not in self.fields and default is not None:
            return default
        if not fits:
            found = repr(self.fields[key])[:60] if key in self.fields else "missing"
            raise damaged(f"field {key!r} of node {self.name!r} ({self.op}) must be {wanted}, and is {found}")
        return self.fields[key]

    def integer(self, key: str, default: int | None = None) -> int:
        return int(self._field(key, default, isinstance(self.fields.get(key), int), "an integer"))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._field(key, default, isinstance(self.fields.get(key), int | float), "a number"))

    def numbers(self, key: str, default: list[Any] | None = None, kind: Any = int | float) -> list[Any]:
        found = self.fields.get(key)
        fits = isinstance(found, list) and all(isinstance(item, kind) for item in found)
        return list(self._field(key, default, fits, "a list of numbers"))

    def integers(self, key: str, default: list[int] | None = None) -> list[int]:
        return self.numbers(key, default, int)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        found = self.fields.get(key)
        return str(self._field(key, default, isinstance(found, str) and found in choices, " or ".join(choices)))

    def pair(self, key: str, usual: int) -> list[int]:
        """Return a height and a width. `usual` is both the default and the smallest value."""
        found = self.integers(key, []) or [usual, usual]
        if len(found) != 2 or not all(usual <= size <= LARGEST_WINDOW for size in found):
            raise damaged(f"field {key!r} of node {self.name!r} ({self.op}) is {found[:8]}, not a height and a width")
        return found

    def order(self, index: int, choices: Collection[str]) -> str:
        """Return how an input's axes are arranged, as in "N+C". The first choice is the default."""
        orders = self.fields.get("inputs_orders")
        found = orders[index] if isinstance(orders, list) and index < len(orders) else next(iter(choices))
        if not isinstance(found, str) or found not in choices:
            raise damaged(f"input {index} of node {self.name!r} ({self.op}) has the order {found!r}")
        return found

    @property
    def is_same_padded(self) -> bool:
        return self.choice("implicit_padding", ("same", "valid"), "valid") == "same"


@dataclass
class UffGraph:
    nodes: dict[str, UffNode]

    @cached_property
    def consumers(self) -> dict[str, list[UffNode]]:
        found = defaultdict(list)
        for node in self.nodes.values():
            for name in dict.fromkeys(edge.node for edge in node.inputs):
                found[name].append(node)
        return found

    def with_originals(self, names: Iterable[str]) -> UffGraph:
        """Return a copy in which these plugins give way to the TensorFlow ops that they replaced, where known."""
        nodes = dict(self.nodes)
        for name in names:
            if isinstance(original := nodes[name].fields.get(ORIGINAL), str):
                nodes[name] = UffNode(name, "Identity", [Edge.parse(original)])
        return UffGraph(nodes)

    def needed(self, ends: Iterable[str], cuts: Collection[str] = ()) -> list[UffNode]:
        """Return the nodes between the cuts and the ends, producers first."""
        sources: dict[str, list[str]] = {}
        pending = list(ends)
        while pending:
            if (name := pending.pop()) not in sources:
                sources[name] = [] if name in cuts else [edge.node for edge in self.nodes[name].inputs]
                if lacking := [source for source in sources[name] if source not in self.nodes]:
                    raise damaged(f"node {name!r} reads {lacking[0]!r}, which is not in the graph")
                pending += sources[name]
        try:
            return [self.nodes[name] for name in graphlib.TopologicalSorter(sources).static_order()]
        except graphlib.CycleError as error:
            raise damaged(f"it has a cycle through {' -> '.join(map(repr, error.args[1][:6]))}") from None
