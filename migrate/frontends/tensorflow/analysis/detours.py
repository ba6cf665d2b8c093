"""Find the cuts and pins that leave some nodes out of a graph, and keep the most of its layers."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from migrate.frontends.tensorflow.analysis.losses import SIZES
from migrate.frontends.tensorflow.analysis.order import frame_of, nesting, run_order
from migrate.frontends.tensorflow.analysis.shapes import Declared
from migrate.frontends.tensorflow.graph import IFS, LOOPS, SELECTS, SWITCHES, Ref, TfGraph, TfNode, callees, depth_first
from migrate.frontends.tensorflow.library import tf

LAYERS = re.compile(r"Conv\w*|Depthwise\w*|(Batch)?MatMul\w*|Einsum|\w*PartitionedCall|\w*(LSTM|GRU)\w*")
IDLE = ("Identity", "Cast", "Const", "Placeholder", "Reshape", "SparseToDense")
SAMPLE_RATE = 16000
STEPS = 32
COUNTING = ("Max", "Less", "LessEqual", "Greater", "GreaterEqual")


@dataclass(frozen=True)
class Detour:
    outputs: Sequence[Ref]
    inputs: Sequence[Ref] = ()
    pins: Mapping[Ref, Any] = field(default_factory=dict)
    changes: tuple[str, ...] = ()
    lost_layers: int = 0


class Detours:
    """The ways around the `blocked` nodes. `shapes` infers tensors' shapes from those of the present inputs."""

    def __init__(
        self,
        graph: TfGraph,
        outputs: Sequence[Ref],
        blocked: Collection[str],
        shapes: Callable[[Sequence[Ref]], Sequence[Declared]],
    ) -> None:
        self.graph, self.outputs, self.shapes = graph, outputs, shapes
        self.order = run_order(graph, outputs)
        self.needed = graph.upstream(outputs)
        self.blocked = {node.name for node in self.order if _runs_any(graph, node, blocked)} & self.needed.keys()
        self.blocked |= {ref.node for ref in outputs if not _is_number(graph.dtype(ref))}
        self.depth = nesting(self.order)
        self.inputs = [Ref(name) for name, node in self.needed.items() if node.op == "Placeholder"]
        self.fed = [name for name, node in self.needed.items() if node.op == "Placeholder" or "Random" in node.op]
        self.data = graph.downstream(self.fed, lambda node: node.op not in SIZES)
        self.sized = graph.downstream(self.fed)

    def __iter__(self) -> Iterator[Detour]:
        yield from self._pins()
        late = {name for name in self.blocked if self._is_late(name)}
        early = self.blocked - late - self.graph.downstream(late)
        found: list[Detour] = []
        for first in (early, self.blocked, set[str]()):
            outputs = self._before(self.blocked - first, first)
            for detour in self._after(first, outputs) if outputs else ():
                found += [detour] * (detour not in found and detour.changes != ())
        layers = sum(map(self._is_layer, self.needed.values()))
        for detour in sorted(filter(self._worth, found), key=self._worth, reverse=True):
            yield replace(detour, lost_layers=max(layers - self._worth(detour), 0))

    def _worth(self, detour: Detour) -> int:
        """Count the layers that a detour keeps. In a model without any, it is enough that it computes something."""
        kept = self.graph.upstream(detour.outputs, [*detour.inputs, *detour.pins]).values()
        if any(map(self._is_layer, self.needed.values())):
            return sum(map(self._is_layer, kept))
        return any(node.op not in IDLE for node in kept)

    def _is_layer(self, node: TfNode) -> bool:
        is_embedding = node.op.startswith(("Gather", "SparseSegment")) and node.inputs[0].node not in self.sized
        is_layer = LAYERS.fullmatch(node.op) or node.op.endswith("While") or is_embedding
        return bool(is_layer) and node.name in self.data and node.name not in self.blocked

    def _is_late(self, name: str) -> bool:
        """Tell whether more of the model lies before a node than after it."""

        def operands(other: str) -> list[str]:
            return [ref.node for ref in self.needed[other].inputs if ref.node in self.data]

        before = (self.needed[other] for other in depth_first([name], operands))
        after = [self.needed[other] for other in self.graph.downstream([name]) & self.needed.keys()]
        is_useful = any(_is_number(self.graph.dtype(ref)) for ref in self.outputs if self.needed[ref.node] in after)
        return sum(map(self._is_layer, before)) + (not is_useful) > sum(map(self._is_layer, after))

    def _pins(self) -> Iterator[Detour]:
        graph, nodes = self.graph, [self.needed[name] for name in sorted(self.blocked)]
        rates = [graph.source_of(node.inputs[1]) for node in nodes if node.op == "Mfcc"]
        if fed := {Ref(rate.name): SAMPLE_RATE for rate in rates if rate.op == "Placeholder"}:
            yield Detour(self.outputs, (), fed, (f"take a sample rate of {SAMPLE_RATE}, which is a guess",))
        scalars = [ref for ref in self.inputs if self._shapes[ref] in ([], [1])]
        for ref in (ref for ref in scalars if graph.dtype(ref).is_bool and self._decides(ref)):
            for value in (False, True):
                yield Detour(self.outputs, (), {ref: value}, ("take only the other branch",))
        if lengths := dict.fromkeys(self._lengths(), STEPS):
            yield Detour(self.outputs, (), lengths, (f"fix a loop's length at {STEPS}, which is a guess",))
        sources = graph.upstream(map(Ref, self.blocked))
        for ref in (
            ref for ref in scalars if graph.dtype(ref).is_integer and not self._shapes[ref] and ref.node in sources
        ):
            if not any(map(self._is_layer, (sources[n] for n in graph.downstream([ref.node]) & sources.keys()))):
                yield Detour(self.outputs, (), {ref: 1}, ("fix a size at 1, which is a guess",))

    def _lengths(self) -> list[Ref]:
        """Return the integer inputs that tell a blocked loop how many steps to take."""
        graph, blocked = self.graph, [self.needed[name] for name in sorted(self.blocked)]
        inner = (node.name for node in blocked if self.depth[node.name] or node.op == "Exit")
        inside = graph.downstream(inner, lambda node: bool(self.depth.get(node.name)) or node.op == "Exit")
        frames = {frame_of(graph, graph.nodes[name]) for name in inside if graph.nodes[name].op == "Exit"}
        switches = (n for n in self.order if n.op == "Switch" and graph.nodes[n.inputs[1].node].op == "LoopCond")
        tests = [n.inputs[1] for n in switches if frame_of(graph, graph.nodes[n.inputs[0].node]) in frames]
        tests += [ref for node in blocked if node.op in LOOPS for ref in node.inputs]

        def operands(ref: Ref) -> list[Ref]:
            node = graph.nodes[ref.node]
            return [] if LAYERS.fullmatch(node.op) or node.op in ("Exit", *LOOPS, *SIZES) else node.inputs

        counting = (graph.nodes[ref.node] for ref in depth_first(tests, operands))
        compared = {graph.source_of(x, "Cast", "Enter").name for n in counting if n.op in COUNTING for x in n.inputs}
        found = (ref for ref in self.inputs if ref.node in compared and graph.dtype(ref).is_integer)
        return [ref for ref in found if len(self._shapes[ref] or ()) < 2]

    def _decides(self, flag: Ref) -> bool:
        """Tell whether an input is the condition of a choice that comes after the blocked nodes, or holds them."""
        graph = self.graph
        after = [graph.nodes[name] for name in graph.downstream(self.blocked)]
        branches = graph.upstream(Ref(node.name) for node in after if node.op == "Merge").values()
        tests = (n.inputs[n.op in SWITCHES] for n in (*after, *branches) if n.op in (*SWITCHES, *IFS, *SELECTS))
        return any(graph.source_of(test, "Squeeze", "Cast", "LogicalNot").name == flag.node for test in tests)

    def _can_cross(self, ref: Ref) -> bool:
        """Tell whether a tensor can be an engine's input or output."""
        arrays = (node for node in self.graph.consumers.get(ref.node, ()) if node.op.startswith("TensorArray"))
        is_flow = any(ref == node.inputs[-1] for node in arrays if len(node.inputs) > 1)
        is_flow |= self.graph.nodes[ref.node].op.startswith(("TensorArrayV", "TensorArrayScatter"))
        return _is_number(self.graph.dtype(ref)) and not self.depth[ref.node] and not is_flow

    def _before(self, late: set[str], early: set[str]) -> list[Ref]:
        """Return the outputs that do without these nodes, and the last tensors before them."""
        lost = self.graph.downstream(late)

        def operands(ref: Ref) -> list[Ref]:
            node = self.needed[ref.node]
            is_passed = ref.node in lost or ref.node in early or not self._can_cross(ref)
            return [other for other in node.inputs[::-1] if other.node in self.data] if is_passed else []

        ends = depth_first([ref for ref in self.outputs[::-1] if ref.node in lost], operands)
        found = [ref for ref in ends if ref.node not in lost | early and self._can_cross(ref)]
        kept = [ref for ref in self.outputs if ref.node not in lost]
        known = {*map(self._origin, kept), *self.inputs}
        return [*kept, *(ref for ref in found if self._origin(ref) not in known)]

    def _origin(self, ref: Ref) -> Ref:
        node = self.graph.nodes[ref.node]
        return self._origin(node.inputs[0]) if node.op == "Identity" else ref

    def _after(self, early: set[str], outputs: list[Ref]) -> Iterator[Detour]:
        """Yield cuts after these nodes: where the sizes are known, at once, and with sparse tensors' rows pinned."""
        stops = ("stop before them",) * (outputs != list(self.outputs))
        needed = self.graph.upstream(outputs)
        if not (early := early & needed.keys()):
            yield Detour(outputs, changes=stops)
            return

        def is_dense(ref: Ref) -> bool:
            return self._can_cross(ref) and ref in self._values

        def is_sized(ref: Ref) -> bool:
            shape = self._shapes[ref] if is_dense(ref) else None
            return shape is not None and -1 not in shape[1:] and (len(shape) != 1 or shape[0] > 0)

        def is_pinnable(ref: Ref) -> bool:
            return is_dense(ref) or (self._can_cross(ref) and self._structure(ref) is not None)

        for fits in (is_sized, is_dense, is_pinnable):
            if (entries := self._entries(early, outputs, needed, fits)) is not None:
                pins = {ref: value for ref in entries if (value := self._structure(ref)) is not None}
                starts = "start after them" + " with one sample, and one value for each sparse feature" * bool(pins)
                yield Detour(outputs, [ref for ref in entries if ref not in pins], pins, (starts, *stops))

    def _entries(
        self, early: set[str], outputs: list[Ref], needed: Mapping[str, TfNode], fits: Callable[[Ref], bool]
    ) -> list[Ref] | None:
        """Move the cut on from these nodes until every tensor that crosses it fits."""
        left_out, after = set(early), self.graph.downstream(early)
        while True:
            left_out |= self.graph.upstream(map(Ref, left_out)).keys() & after
            if any(ref.node in left_out for ref in outputs):
                return None
            readers = (node for node in self.order if node.name in needed and node.name not in left_out)
            crossing = [(ref, node) for node in readers for ref in node.inputs if ref.node in left_out]
            if not (misfits := {node.name for ref, node in crossing if not fits(ref)}):
                return list(dict.fromkeys(ref for ref, _ in crossing))
            left_out |= misfits

    @functools.cached_property
    def _shapes(self) -> dict[Ref, Declared]:
        refs = list({*self.outputs, *(ref for node in self.needed.values() for ref in node.inputs)})
        return dict(zip(refs, self.shapes(refs), strict=True))

    @functools.cached_property
    def _values(self) -> set[Ref]:
        """The tensors that hold data, and not only sizes or the places of a sparse tensor's elements."""

        def following(ref: Ref) -> list[Ref]:
            readers = (node for node in self.graph.consumers.get(ref.node, ()) if ref in node.inputs)
            results = (Ref(node.name, port) for node in readers if node.op not in SIZES for port in ports[node.name])
            return [result for result in results if self._structure(result) is None]

        ports = defaultdict[str, list[int]](list)
        for ref in self._shapes:
            ports[ref.node].append(ref.port)
        return set(depth_first(map(Ref, self.fed), following))

    def _structure(self, ref: Ref) -> Any:
        """For a size, or a sparse tensor's indices, return the value for one sample with one element. Else None."""
        node, shape = self.graph.source_of(ref), self._shapes[ref]
        if node.op == "Shape":
            sizes = self._shapes[node.inputs[0]]
            return None if sizes is None else [max(size, 1) for size in sizes]
        if node.op == "Where" and shape:
            return [[0] * max(shape[1], 1)]
        if node.op.startswith("Parse") and (count := len(node.attrs.get("sparse_types", ()))):
            part, rank = self._origin(ref).port // count, 1 if "Single" in node.op else 2
            return {0: [[0] * rank], 2: [1] * rank}.get(part)
        return None


def _runs_any(graph: TfGraph, node: TfNode, names: Collection[str]) -> bool:
    def inside(function: str) -> Iterable[Any]:
        return graph.functions[function].node_def if function in graph.functions else ()

    functions = depth_first(callees(node.proto), lambda f: [name for inner in inside(f) for name in callees(inner)])
    return node.name in names or any(inner.name in names for function in functions for inner in inside(function))


def _is_number(dtype: tf.DType) -> bool:
    return bool((dtype.is_numeric or dtype.is_bool) and not dtype.is_complex)
