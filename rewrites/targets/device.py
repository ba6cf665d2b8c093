"""Let only integers pass from the host, where TensorRT 8 computes shapes, to the GPU. It cannot copy a boolean."""

from __future__ import annotations

from rewrites.driver import whole_graph
from rewrites.ir import kinds
from rewrites.ir.graph import Graph
from rewrites.ir.values import Node, Value
from rewrites.simplify.shapes import shape_tensors

MIRRORED = {
    "Equal": "Equal",
    "Greater": "Less",
    "GreaterOrEqual": "LessOrEqual",
    "Less": "Greater",
    "LessOrEqual": "GreaterOrEqual",
}
"""A copy compares the other way round, so that nothing takes it for the original."""


@whole_graph
def recompute_on_device(graph: Graph) -> Graph | None:
    """Compute a boolean or a float twice, if both a shape and the data depend on it. A retrace may undo this.

    Before: c = h < w; Slice(Where(c, a, b), Where(c, 8, 12)).  After: Slice(Where(w > h, a, b), Where(c, 8, 12)).
    """
    b, copies = graph.builder, dict[Value, Value]()
    on_host = {x.node for x in shape_tensors(graph) if not x.from_data}

    def copy_of(x: Value) -> Value:
        if x.dtype.kind == "i" or x.node is None or x.node not in on_host:
            return x
        if x not in copies:
            copies.update(zip(x.node.outputs, repeated(x.node).outputs, strict=True))
        return copies[x]

    def repeated(node: Node) -> Node:
        args = [x if x is None else copy_of(x) for x in node.args][:: -1 if node.op in MIRRORED else 1]
        b.label, typed = node.y.name.partition("#")[0], [(y.dtype, y.shape) for y in node.outputs]
        return b.add_node(MIRRORED.get(node.op, node.op), args, node.attrs, typed, node.y.scope)

    for node in [node for node in graph.walk() if node not in on_host]:
        for index, x in enumerate(node.inputs):
            if index not in kinds.SIZE_INPUTS.get(node.op, ()) and copy_of(x) is not x:
                node.inputs[index] = copy_of(x)
    if not copies:
        return None
    graph.tidy()
    return graph
