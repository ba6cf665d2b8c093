"""Deduce a graph's inputs and outputs, and what it declares of a tensor's shape."""

from __future__ import annotations

import re
from collections import defaultdict

from migrate.frontends.alternatives import AmbiguousError, Choice
from migrate.frontends.tensorflow.analysis import copies
from migrate.frontends.tensorflow.analysis.losses import WEIGHTED, Losses
from migrate.frontends.tensorflow.analysis.order import frame_of, nesting, run_order
from migrate.frontends.tensorflow.analysis.scalars import Scalars, is_scalar_input
from migrate.frontends.tensorflow.graph import LOOPS, Ref, TfGraph, TfNode, depth_first
from migrate.frontends.tensorflow.library import imported, tf, v1
from migrate.frontends.tensorflow.nodes import with_ranks

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
FEEDS = re.compile(r"QueueDequeue(Many|UpTo)?(V2)?|IteratorGetNext(Sync)?")
"""Ops through which training fed its batches."""
TRAINING = re.compile(
    r"(Resource)?(Sparse)?Apply\w+|Assign\w*|\w+Grad(V\d)?|\w+BackpropFilter|Save\w*|Restore\w*|\w+Summary(V2)?|Assert|"
    r"QueueEnqueue\w*|QueueSize\w*|Iterator(To|From)StringHandle\w*|\w*CrossEntropyWithLogits|L2Loss|InTopK(V2)?|CTCLoss\w*|Print(V2)?"
)
TRAINED = re.compile(r"Apply|CrossEntropy|CTCLoss|Summary")
SIZED_BY_DATA = re.compile(r"NonMaxSuppression\w*|Where|Unique\w*|DynamicPartition")
"""After these, a size says something of the data, as a count of detections does."""
PLUMBING = frozenset(
    "Shape ShapeN Size Rank Switch RefSwitch Enter Exit NextIteration LoopCond NoOp TensorArraySizeV3 ZerosLike".split()
)


def is_feed(node: TfNode) -> bool:
    return node.op in PLACEHOLDERS or bool(FEEDS.fullmatch(node.op))


def likely_outputs(graph: TfGraph, cuts: list[Ref]) -> list[Ref]:
    """List the tensors that depend on an input and that nothing but training reads."""
    nodes = graph.nodes
    feeds = [ref for node in nodes.values() if is_feed(node) for ref in node.outputs]
    defaults = [Ref(node.name) for node in nodes.values() if node.op == "PlaceholderWithDefault"]
    backward = _backward_pass(graph)
    training = backward | {node.name for node in nodes.values() if TRAINING.fullmatch(node.op)}
    # A moving average's update flows back into the model through a Merge, which is no reason to drop the model.
    spreading = (name for name in training if not nodes[name].op.startswith(("Assign", "Print")))
    dropped = graph.downstream(spreading, lambda node: node.op != "Merge") | training

    data = [ref for ref in dict.fromkeys((*cuts, *feeds, *defaults)) if not _is_setting(graph, ref)]
    losses = Losses(graph, data, dropped)
    is_trained = bool(backward) or any(TRAINED.search(nodes[name].op) for name in training) or losses.has_written_loss()
    if is_trained and losses.layers:
        return _trained_outputs(graph, losses, cuts)
    if is_trained and feeds:  # Without weights, the labels are the inputs that reach the least.
        reach = {ref.node: len(graph.downstream([ref.node]) - dropped) for ref in feeds}
        dropped |= graph.downstream(name for name in reach if reach[name] < max(reach.values()))
    starts = cuts or [ref for ref in feeds if not _is_switch(graph, ref)] or feeds or defaults
    found = _ends(graph, [ref.node for ref in starts], dropped)
    unread = [node for node in found if not graph.consumers.get(node.name)]
    return _results(unread or found or [n for n in nodes.values() if n.inputs and not graph.consumers.get(n.name)])


def _trained_outputs(graph: TfGraph, losses: Losses, cuts: list[Ref]) -> list[Ref]:
    """List a training graph's unread results, and the predictions that lead to none of them."""
    starts = [ref.node for ref in cuts or losses.reach]
    after_cuts = graph.downstream(starts)
    ends = _results(_ends(graph, starts, losses.training | losses.judging | losses.statistics))
    ends = [ref for ref in ends if ref in losses.computed]
    unread = [ref for ref in ends if ref.node not in graph.consumers]
    predictions = [ref for ref in losses.predictions() if ref.node in after_cuts]

    def feeds(*refs: Ref) -> set[Ref]:
        return {feed for feed, reached in losses.reach.items() if reached.intersection(refs)}

    idle = copies.untrained(graph, [*unread, *predictions])
    unread, predictions = ([ref for ref in refs if ref not in idle] for refs in (unread, predictions))
    if unread:  # A copy of the layers that is fed from elsewhere serves training alone.
        covered, own = graph.upstream(unread), copies.weights(graph, unread)
        is_apart = bool(own) and not own & copies.weights(graph, predictions)
        others = (ref for ref in predictions if ref.node not in covered and (is_apart or feeds(ref) <= feeds(*unread)))
        found = copies.without_twins(graph, [*unread, *others], feeds)
        is_clear = not own or len(copies.networks(graph, found, feeds)) == 1
    else:
        embeddings = [ref for ref in losses.embeddings() if ref.node in after_cuts]
        if all(set(embeddings) <= losses.before(ref) for ref in predictions):  # Labels only weigh their distances.
            predictions = embeddings or predictions
        found = copies.without_twins(graph, predictions or losses.last(ends), feeds)
        is_clear = len(found) == 1 or bool(predictions and set.intersection(*map(feeds, found)))
    if not is_clear:
        squashed = [Ref(n.name) for n in losses.forward if n.op in ("Tanh", "Sigmoid", "Softmax") and not unread]
        listed = [*found, *squashed[-3:]] or [Ref(n.name) for n in losses.forward if n.name in losses.layers][-3:]
        made = copies.generated(graph, found, losses.computed)
        groups = copies.networks(graph, found, feeds)
        choices = [*zip(made), *(groups if len(groups) > 1 else ()), *zip(listed)]
        raise AmbiguousError(
            "cannot tell the outputs: no single prediction stands out in this training graph.",
            f"The candidates: {', '.join(ref.short for ref in list(dict.fromkeys([*listed, *made]))[-12:])}",
            "Name the ones that you want with --output.",
        ).among([Choice([ref.short for ref in choice]) for choice in dict.fromkeys(choices)])
    return found


def _is_switch(graph: TfGraph, ref: Ref) -> bool:
    return is_scalar_input(graph.nodes[ref.node]) and graph.dtype(ref).is_bool


def _is_setting(graph: TfGraph, ref: Ref) -> bool:
    """Tell whether an input is a switch, a rate or a saver's file name, and so no sample."""
    node = graph.nodes[ref.node]
    if node.op == "PlaceholderWithDefault":
        return not node.attrs.get("shape") or is_feed(graph.source_of(node.inputs[0]))
    is_declared = node.attrs.get("shape") == [] and any(
        n.attrs.get("shape") for n in graph.nodes.values() if is_feed(n)
    )
    return _is_switch(graph, ref) or (is_declared and graph.dtype(ref) != tf.string)


def _ends(graph: TfGraph, starts: list[str], dropped: set[str]) -> list[TfNode]:
    """List the nodes that follow from the starts, and that only dropped nodes read."""
    nodes = graph.nodes
    alive = graph.downstream(starts, lambda node: node.op not in ("Shape", "ShapeN", "Size", "Rank", "ZerosLike"))
    alive = (alive | graph.downstream(name for name in alive if SIZED_BY_DATA.fullmatch(nodes[name].op))) - dropped
    awaited = {
        name for node in nodes.values() for name in node.controls if node.op != "NoOp" or node.name in graph.consumers
    }
    found = []
    for node in (n for n in nodes.values() if n.name in alive and n.name not in starts and n.outputs):
        readers = graph.consumers.get(node.name, ())
        if all(reader.name in dropped for reader in readers) and node.name not in awaited:
            only_checked = readers and all(reader.op.startswith(("Assert", "Assign")) for reader in readers)
            origin = graph.source_of(Ref(node.name))
            if not only_checked and (origin.op not in PLUMBING or (origin.op == "Exit" and node is not origin)):
                found.append(node)
    depths = nesting(run_order(graph, (Ref(node.name) for node in found)))
    found = [n for n in found if n.output_types[0] not in (tf.variant, tf.resource) and not depths[n.name]]
    found = [node for node in found if not _is_loop_state(graph, node)] or found
    # A detector's exporter marks each output with an Identity, and leaves other unread tensors behind.
    suppressed = graph.downstream(name for name, node in nodes.items() if "NonMaxSuppression" in node.op)
    marked = [node for node in found if node.op == "Identity" and node.name not in graph.consumers]
    return marked if sum(node.name in suppressed for node in marked) > 2 else found


def _results(nodes: list[TfNode]) -> list[Ref]:
    return [ref for n in nodes for ref in n.outputs[: 1 if n.op.startswith(("FusedBatchNorm", "Merge")) else None]]


def _backward_pass(graph: TfGraph) -> set[str]:
    """Find the nodes in the scopes of tf.gradients. A scope counts only if it starts from ones or trains."""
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
    """Tell whether TensorFlow made this for a loop, read or not: an Identity, or a stack beside the one in use."""
    stack = node
    while stack.op in ("Transpose", "ReverseSequence", "ReverseV2"):
        stack = graph.nodes[stack.inputs[0].node]
    if stack.op.startswith("TensorArrayGather") and (last := graph.nodes[stack.inputs[-1].node]).op == "Exit":
        exits = (n for n in graph.nodes.values() if n.op == "Exit" and frame_of(graph, n) == frame_of(graph, last))
        later = (graph.nodes[name] for name in graph.downstream(n.name for n in exits if n is not last))
        is_used = any(WEIGHTED.fullmatch(n.op) or (n.op == stack.op and n.name in graph.consumers) for n in later)
        return is_used and node.name not in graph.consumers
    source = graph.nodes[node.inputs[0].node] if node.op == "Identity" else node
    return source.op in LOOPS and node.name.startswith(f"{source.name}/Identity")


def open_feeds(graph: TfGraph, outputs: list[Ref], cuts: list[Ref]) -> list[Ref]:
    """Return the placeholders, queues and iterators that the outputs still need, in the graph's order."""

    def is_fed(ref: Ref) -> bool:
        node = graph.nodes[ref.node]
        return is_feed(node) or (node.op == "PlaceholderWithDefault" and is_feed(graph.source_of(node.inputs[0])))

    needed = depth_first(outputs, lambda ref: () if ref in cuts or is_fed(ref) else graph.nodes[ref.node].inputs)
    found = [ref for ref in needed if ref not in cuts and is_fed(ref) and graph.dtype(ref) != tf.resource]
    order = {name: index for index, name in enumerate(graph.nodes)}
    return sorted(found, key=lambda ref: (order[ref.node], ref.port))


def rank_complaint(graph: v1.GraphDef, ranks: dict[str, int]) -> str | None:
    """Return what TensorFlow's shape inference says against these ranks. Its kernels may abort instead."""
    try:
        imported(with_ranks(graph, ranks))
    except (ValueError, tf.errors.OpError) as error:
        if found := re.match(r"(.*rank.*?) for .*?node (\S+?)\}\}", str(error)):
            return f"at node {found[2]!r}: {found[1]}"
    return None
