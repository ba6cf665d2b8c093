"""Deduce a graph's inputs and outputs, and what it declares of a tensor's shape."""

from __future__ import annotations

import re
from collections import defaultdict

from migrate.frontends.tensorflow.analysis.scalars import Scalars
from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode
from migrate.frontends.tensorflow.library import tf, v1

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
FEEDS = re.compile(r"QueueDequeue(Many|UpTo)?(V2)?|IteratorGetNext(Sync)?")
"""Ops through which training fed its batches."""
TRAINING = re.compile(
    r"(Resource)?(Sparse)?Apply\w+|Assign\w*|\w+Grad(V\d)?|\w+BackpropFilter|Save\w*|Restore\w*|\w+Summary(V2)?|Assert|"
    r"QueueEnqueue\w*|QueueSize\w*|Iterator(To|From)StringHandle\w*|\w*CrossEntropyWithLogits|L2Loss|InTopK(V2)?|CTCLoss\w*|Print(V2)?"
)
WEIGHTED = re.compile(
    r"Conv\dD|DepthwiseConv2dNative|(Batch)?MatMul(V\d)?|Einsum|\w*PartitionedCall|Gather(V2)?|ResourceGather"
)
SIZED_BY_DATA = re.compile(r"NonMaxSuppression\w*|Where|Unique\w*|DynamicPartition")
"""After these, a size says something of the data, as a count of detections does."""
PLUMBING = frozenset(
    "Shape ShapeN Size Rank Switch RefSwitch Enter Exit NextIteration LoopCond NoOp TensorArraySizeV3 ZerosLike".split()
)


def is_feed(node: TfNode) -> bool:
    return node.op in PLACEHOLDERS or bool(FEEDS.fullmatch(node.op))


def likely_outputs(graph: TfGraph, cuts: list[Ref]) -> list[Ref]:
    """Tensors that depend on an input and that nothing but training reads."""
    nodes = graph.nodes
    feeds = [node.name for node in nodes.values() if is_feed(node)]
    starts = [ref.node for ref in cuts] or feeds or [n.name for n in nodes.values() if n.op == "PlaceholderWithDefault"]
    backward = _backward_pass(graph)
    training = backward | {node.name for node in nodes.values() if TRAINING.fullmatch(node.op)}
    # A moving average's update flows back into the model through a Merge, which is no reason to drop the model.
    dropped = (
        graph.downstream((name for name in training if not nodes[name].op.startswith(("Assign", "Print"))), _not_merge)
        | training
    )
    if backward or any("Apply" in nodes[name].op or "CrossEntropy" in nodes[name].op for name in training):
        dropped |= graph.downstream(_labels(graph, feeds, dropped))
    alive = graph.downstream(starts, lambda node: node.op not in ("Shape", "ShapeN", "Size", "Rank", "ZerosLike"))
    alive = (alive | graph.downstream(name for name in alive if SIZED_BY_DATA.fullmatch(nodes[name].op))) - dropped
    awaited = {
        name for node in nodes.values() for name in node.controls if node.op != "NoOp" or node.name in graph.consumers
    }
    found = []
    for node in (
        node for node in nodes.values() if node.name in alive and node.name not in starts and node.output_types
    ):
        readers = graph.consumers.get(node.name, ())
        if all(reader.name in dropped for reader in readers) and node.name not in awaited:
            only_checked = readers and all(reader.op.startswith(("Assert", "Assign")) for reader in readers)
            origin = graph.source_of(Ref(node.name))
            if not only_checked and (origin.op not in PLUMBING or (origin.op == "Exit" and node is not origin)):
                found.append(node)
    found = [node for node in found if node.output_types[0] not in (tf.variant, tf.resource)]
    found = [node for node in found if not _is_loop_state(graph, node)] or found
    unread = [node for node in found if not graph.consumers.get(node.name)]
    chosen = (
        unread
        or found
        or [n for n in nodes.values() if n.inputs and n.output_types and not graph.consumers.get(n.name)]
    )
    return [Ref(node.name, port) for node in chosen for port in range(_result_count(node))]


def _backward_pass(graph: TfGraph) -> set[str]:
    """The scopes of tf.gradients. The name only groups the nodes: they must start from ones, or be training ops."""
    scopes = defaultdict(set)
    for name in graph.nodes:
        if found := re.match(r"(.*?/)??gradients(_\d+)?/", name):
            scopes[found[0]].add(name)

    def is_evidence(node: TfNode) -> bool:
        is_seed = node.op == "Fill" and Scalars(graph, {})(node.inputs[1]) == 1
        return (
            is_seed or node.op == "BroadcastGradientArgs" or bool(TRAINING.fullmatch(node.op) and node.op != "Assert")
        )

    def trains(names: set[str]) -> bool:
        updates = any("Apply" in graph.nodes[name].op for name in graph.downstream(names))
        return updates or any(is_evidence(graph.nodes[name]) for name in names)

    return {name for names in scopes.values() if trains(names) for name in names}


def _is_loop_state(graph: TfGraph, node: TfNode) -> bool:
    """TensorFlow 2 puts an Identity on every variable of a loop, whether or not anything reads it."""
    source = graph.nodes[node.inputs[0].node] if node.op == "Identity" else node
    return source.op in ("While", "StatelessWhile") and node.name.startswith(f"{source.name}/Identity")


def _not_merge(node: TfNode) -> bool:
    return node.op != "Merge"


def _result_count(node: TfNode) -> int:
    return 1 if node.op.startswith(("FusedBatchNorm", "Merge")) else len(node.output_types)


def _labels(graph: TfGraph, feeds: list[str], dropped: set[str]) -> list[str]:
    """Inputs that reach no layer with weights, in a graph where others do."""

    def reaches_weights(name: str) -> bool:
        return any(
            WEIGHTED.fullmatch(graph.nodes[n].op)
            for n in graph.downstream([name], lambda node: node.name not in dropped)
        )

    unweighted = [name for name in feeds if not reaches_weights(name)]
    if len(unweighted) < len(feeds):
        return unweighted
    reach = {name: len(graph.downstream([name]) - dropped) for name in feeds}
    return [name for name in feeds if reach[name] < max(reach.values())]


def open_feeds(graph: TfGraph, outputs: list[Ref], cuts: list[Ref]) -> list[Ref]:
    """The placeholders, queues and iterators that the outputs still need, in the graph's order."""
    found: dict[Ref, None] = {}
    seen, pending = set(cuts), list(outputs)
    while pending:
        if (ref := pending.pop()) in seen:
            continue
        seen.add(ref)
        node = graph.nodes[ref.node]
        if is_feed(node) or (node.op == "PlaceholderWithDefault" and is_feed(graph.source_of(node.inputs[0]))):
            found[ref] = None
        else:
            pending.extend(node.inputs)
    order = {name: index for index, name in enumerate(graph.nodes)}
    return sorted(found, key=lambda ref: (order[ref.node], ref.port))


def rank_complaint(graph: v1.GraphDef, ranks: dict[str, int]) -> str | None:
    """What TensorFlow's shape inference says against these ranks of placeholders. Its kernels may abort instead."""
    ranked = v1.GraphDef()
    ranked.CopyFrom(graph)
    for node in (node for node in ranked.node if node.name in ranks):
        node.attr["shape"].shape.CopyFrom(tf.TensorShape([None] * ranks[node.name]).as_proto())
    try:
        with tf.Graph().as_default():
            tf.import_graph_def(ranked, name="")
    except (ValueError, tf.errors.OpError) as error:
        if found := re.match(r"(.*rank.*?) for .*?node (\S+?)\}\}", str(error)):
            return f"at node {found[2]!r}: {found[1]}"
    return None


def declared_shape(graph: TfGraph, ref: Ref, whole: v1.GraphDef) -> list[int] | None:
    """-1 for an open dimension; None if the rank is open."""
    node = graph.nodes[ref.node]
    if node.op.startswith("Placeholder"):
        shape: list[int] | None = node.attrs.get("shape")
        return shape
    needed = graph.upstream([ref])
    part = v1.GraphDef(library=whole.library, versions=whole.versions)
    for proto in (needed_node.proto for needed_node in needed.values()):
        copy = part.node.add(
            name=proto.name, op=proto.op, input=[t for t in proto.input if t[0] != "^" or t[1:] in needed]
        )
        for key in proto.attr.keys() - {"_class"}:
            copy.attr[key].CopyFrom(proto.attr[key])
    try:
        with tf.Graph().as_default():
            (tensor,) = tf.import_graph_def(part, return_elements=[str(ref)], name="")
    except (ValueError, tf.errors.OpError):  # What is cut away need not be valid.
        return None
    return None if tensor.shape.rank is None else [-1 if size is None else size for size in tensor.shape]
