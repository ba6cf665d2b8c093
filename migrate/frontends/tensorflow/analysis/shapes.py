"""Ask TensorFlow's shape inference what a graph says of its tensors, and what its weights say of its inputs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode
from migrate.frontends.tensorflow.library import imported, tf, v1
from migrate.frontends.tensorflow.nodes import make_node, with_nodes

Declared: TypeAlias = list[int] | None
"""-1 for an open dimension; None if even the rank is open."""

RECORDED = "_recorded_shapes"
"""Where a cut graph keeps `_output_shapes`, which TensorFlow would hold every run to."""
FIRST_WITH_SCALARS = 22
"""Earlier versions of GraphDef write a shape that is not fully known like a scalar's."""
LARGEST_KEPT = 256
CONVOLUTIONS = {"Conv2D": (0, -2), "Conv3D": (0, -2), "DepthwiseConv2dNative": (0, -2), "Conv2DBackpropInput": (2, -1)}
"""Which input is the image, and which axis of the kernel counts its channels."""


def is_old(whole: v1.GraphDef) -> bool:
    return bool(whole.versions.producer < FIRST_WITH_SCALARS)


def recorded_shape(node: TfNode, port: int = 0) -> Declared:
    """Return the shape that the program had when it saved the graph, which `set_shape` may have told it."""
    attrs = node.proto.attr
    stored = [shape for key in ("_output_shapes", RECORDED) if key in attrs for shape in attrs[key].list.shape]
    return None if port >= len(stored) or stored[port].unknown_rank else [dim.size for dim in stored[port].dim]


def merged(shape: Declared, other: Declared) -> Declared:
    """Fill in what a shape leaves open."""
    if shape is None or other is None or len(shape) != len(other):
        return other if shape is None else shape
    return [size if size >= 0 else known for size, known in zip(shape, other, strict=True)]


def _placeholder_shape(node: TfNode, whole: v1.GraphDef) -> Declared:
    shape: Declared = node.attrs.get("shape")
    return recorded_shape(node) if shape is None or (not shape and is_old(whole)) else shape


def declared_shape(graph: TfGraph, ref: Ref, whole: v1.GraphDef) -> Declared:
    node = graph.nodes[ref.node]
    if node.op.startswith("Placeholder"):
        return _placeholder_shape(node, whole)
    return (infer(graph, whole, [ref], {}) or [recorded_shape(node, ref.port)])[0]


def infer(
    graph: TfGraph, whole: v1.GraphDef, refs: Sequence[Ref], given: Mapping[str, Declared]
) -> list[Declared] | None:
    """Return the tensors' shapes when the named placeholders have the given ones, or None if TensorFlow objects."""
    foreign = {ref for node in graph.nodes.values() for ref in node.inputs if _is_foreign(graph, ref)}
    foreign.update(ref for ref in refs if _is_foreign(graph, ref))

    def name(ref: Ref) -> str:
        return f"{ref.node}/port_{ref.port}:0" if ref in foreign else str(ref)

    def placeholder(ref: Ref, shape: Declared) -> v1.NodeDef:
        sizes = tf.TensorShape(None if shape is None else [None if size < 0 else size for size in shape])
        return make_node(Ref.parse(name(ref)).node, "Placeholder", dtype=graph.dtype(ref), shape=sizes)

    nodes = [placeholder(ref, recorded_shape(graph.nodes[ref.node], ref.port)) for ref in foreign]
    for node in graph.upstream(refs, foreign).values():
        sizes = [dim.size for dim in node.attrs["value"].tensor_shape.dim] if node.op == "Const" else []
        if node.op == "Placeholder":
            nodes.append(placeholder(Ref(node.name), given.get(node.name, _placeholder_shape(node, whole))))
        elif math.prod(sizes) > LARGEST_KEPT:
            nodes.append(placeholder(Ref(node.name), sizes))
        elif node.op == "PlaceholderWithDefault" and given:  # It is no input, so it keeps its default.
            nodes.append(make_node(node.name, "Identity", name(node.inputs[0]), T=node.attrs["dtype"]))
        else:
            attrs = {key: value for key, value in node.proto.attr.items() if key != "_class"}
            for reader in graph.consumers.get(node.name, ()) if node.op == "TensorArrayV3" else ():
                if reader.op == "TensorArrayGatherV3" and reader.attrs["element_shape"] is not None:
                    attrs["element_shape"] = reader.proto.attr["element_shape"]  # Only the reader was told.
            nodes.append(v1.NodeDef(name=node.name, op=node.op, input=map(name, node.inputs), attr=attrs))
    part = with_nodes(whole, nodes)
    part.versions.producer = max(part.versions.producer, FIRST_WITH_SCALARS)
    try:
        loaded = imported(part)
        found = [loaded.get_tensor_by_name(name(ref)).shape for ref in refs]
    except (KeyError, ValueError, tf.errors.OpError):
        return None
    return [None if shape.rank is None else [-1 if size is None else size for size in shape] for shape in found]


def _is_foreign(graph: TfGraph, ref: Ref) -> bool:
    return ref.node in graph.nodes and graph.nodes[ref.node].signature is None


def narrowed(
    graph: TfGraph,
    whole: v1.GraphDef,
    ends: Sequence[Ref],
    declared: Mapping[str, Declared],
    unsettled: Collection[str],
) -> dict[str, Declared]:
    """Return the placeholders' shapes, where the `unsettled` have the rank and the channels that the layers need."""
    shapes = dict(declared)
    for name in (name for name in unsettled if shapes[name] is None):
        ranks = [rank for rank in range(6) if infer(graph, whole, ends, {**shapes, name: [-1] * rank})]
        if (checked := _checked_rank(graph, whole, name)) in ranks:
            shapes[name] = [-1] * checked
        elif len(ranks) == 1 or (ranks and len(shapes) == 1 and 5 not in ranks):  # The lower ones only broadcast.
            shapes[name] = [-1] * ranks[-1]
        elif ranks == [2, 3, 4, 5] or (2 in ranks and _is_reshaped(graph, name)):
            shapes[name] = [-1, -1]
    while found := next(_with_channels(graph, whole, shapes, unsettled), None):
        shapes = found
    return shapes


def _checked_rank(graph: TfGraph, whole: v1.GraphDef, name: str) -> int:
    """Return the length of the vector that an input's shape is compared with, as a recurrence's lengths are, or -1."""
    near = graph.downstream([name], lambda node: node.op in ("Identity", "Cast"))
    sizes = [node for other in near for node in graph.consumers.get(other, ()) if node.op == "Shape"]
    tests = [(size, node) for size in sizes for node in graph.consumers.get(size.name, ()) if node.op == "Equal"]
    others = [ref for size, test in tests for ref in test.inputs if ref.node != size.name]
    found = infer(graph, whole, others, {}) if others else None
    return next((shape[0] for shape in found or () if shape and len(shape) == 1), -1)


def _is_reshaped(graph: TfGraph, name: str) -> bool:
    """Tell whether an input's elements are all that counts, since a Reshape comes before every layer."""

    def passes(node: TfNode) -> bool:
        others = (graph.source_of(ref) for ref in node.inputs[1:])
        return node.op in ("Identity", "Cast", "Mul", "RealDiv", "Sub", "Add", "AddV2") and all(
            other.op == "Const" for other in others
        )

    near = graph.downstream([name], passes)
    readers = {node.op for other in near for node in graph.consumers.get(other, ()) if node.name not in near}
    return readers - {"Shape"} == {"Reshape"}


def _with_channels(
    graph: TfGraph, whole: v1.GraphDef, shapes: Mapping[str, Declared], unsettled: Collection[str]
) -> Iterator[dict[str, Declared]]:
    """Yield the shapes with one more size, which gives a convolution its channels."""
    axes = [(name, axis) for name in unsettled for axis, size in enumerate(shapes[name] or ()) if axis and size < 0]
    layers = [node for node in graph.nodes.values() if node.op in CONVOLUTIONS] if axes else []
    operands = [ref for node in layers for ref in (node.inputs[CONVOLUTIONS[node.op][0]], node.inputs[1])]
    known = (infer(graph, whole, operands, shapes) if layers else None) or []
    for node, ref, image, kernel in zip(layers, operands[::2], known[::2], known[1::2], strict=False):
        place = 1 if node.attrs["data_format"].startswith("NC") else -1
        if not image or not kernel or image[place] >= 0:
            continue
        wanted, sources = kernel[CONVOLUTIONS[node.op][1]], graph.upstream([ref])
        for size in (size for size in range(wanted, 0, -1) if size == wanted or size <= 4):
            for name, axis in (pair for pair in axes[::-1] if pair[0] in sources):
                tried = {**shapes, name: [size if a == axis else s for a, s in enumerate(shapes[name] or ())]}
                if (result := (infer(graph, whole, [ref], tried) or [None])[0]) and result[place] == wanted:
                    yield tried
