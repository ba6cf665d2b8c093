"""Find a training graph's labels, losses and metrics by their structure, and the predictions that they judge."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable

from migrate.frontends.tensorflow.analysis.scalars import Scalars
from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode, depth_first

WEIGHTED = re.compile(
    r"Conv\dD(BackpropInput(V2)?)?|DepthwiseConv2dNative|(Batch)?MatMul(V\d)?|Einsum|\w*PartitionedCall|Gather(V2)?|"
    r"ResourceGather|\w*(LSTM|GRU)\w*|CudnnRNN\w*"
)
LOSSES = re.compile(r"\w*CrossEntropyWithLogits|InTopK(V2)?|CTCLoss\w*")
SIZES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
REDUCTIONS = ("Mean", "Sum", "Max", "Min", "All", "Any")
SUMS = ("Add", "AddV2", "AddN", "ConcatV2")
PARTS = ("StridedSlice", "Slice", "Split", "Unpack")
BEFORE_A_LOSS = ("Log", "Log1p", "LogSoftmax", "ArgMax", "Round", "Greater", "GreaterEqual", "Less", "Equal")
BEFORE_A_LOG = (*"Maximum Minimum ClipByValue Add AddV2 Sub RealDiv Sum Exp Neg Abs Select SelectV2".split(),)


def flow(graph: TfGraph, starts: Iterable[Ref], passes: Callable[[TfNode], bool] = lambda node: True) -> set[Ref]:
    """Return these tensors and those that their values flow into. Sizes and a batch norm's moments are left out."""

    def following(ref: Ref) -> list[Ref]:
        readers = (n for n in graph.consumers.get(ref.node, ()) if ref in n.inputs and n.op not in SIZES and passes(n))
        return [out for n in readers for out in n.outputs[: 1 if n.op.startswith("FusedBatchNorm") else None]]

    return set(depth_first(starts, following))


def _whole(graph: TfGraph, ref: Ref) -> Ref:
    """Return the tensor that this one is a part of, since the samples that a loss compares may share one batch."""
    earlier, is_part = ref, False
    while (node := graph.nodes[earlier.node]).op in (*PARTS, "Reshape", "ExpandDims"):
        earlier, is_part = node.inputs[node.op == "Split"], is_part or node.op in PARTS
    return earlier if is_part else ref


class Losses:
    """The forward pass from `feeds`. `training` names the backward pass, the updates, summaries and loss ops."""

    def __init__(self, graph: TfGraph, feeds: list[Ref], training: set[str]) -> None:
        self.graph, self.training = graph, training
        self.reach = {feed: flow(graph, [feed], self._is_forward) for feed in feeds}
        self.data: set[Ref] = set().union(*self.reach.values())
        names = {ref.node for ref in self.data}
        self.forward = [node for node in graph.nodes.values() if node.name in names]
        mixing = [node for node in self.forward if not self.data.issuperset(node.inputs) or "Call" in node.op]
        layers = [n for n in mixing if WEIGHTED.fullmatch(n.op) and not ("Gather" in n.op and n.inputs[0] in self.data)]
        self.layers = {node.name for node in layers or filter(self._reads_variable, mixing)}
        self.computed = flow(graph, map(Ref, self.layers), self._is_forward)
        """The tensors that come after a layer with weights."""
        self.statistics = self._statistics()
        self.summed = self._summed()
        self.labels = [feed for feed in feeds if self._is_label(feed)] if self.layers else []
        errors = (ref for node in self.forward if self._is_error(node) for ref in node.outputs)
        self.judging = graph.downstream(ref.node for label in self.labels for ref in self.reach[label] - {label})
        self.judging |= {ref.node for ref in flow(graph, errors, lambda node: node.name in self.summed)}
        """The nodes that compare a prediction with what it should be, and those that follow."""

    def _is_forward(self, node: TfNode) -> bool:
        return node.name not in self.training

    def _readers(self, node: TfNode) -> list[TfNode]:
        return [n for n in self.graph.consumers.get(node.name, ()) if self._is_forward(n) and n.op not in SIZES]

    def _reads_variable(self, node: TfNode) -> bool:
        sources = (self.graph.source_of(ref, "ReadVariableOp") for ref in node.inputs)
        return node.op == "Mul" and any(source.op.startswith("Var") for source in sources)

    def _reduces_batch(self, node: TfNode) -> bool:
        if node.op not in REDUCTIONS:
            return False
        axes = self.graph.source_of(node.inputs[1])
        if (value := axes.constant()) is None:
            return axes.op == "Range"
        return 0 in value and (value.size > 1 or self.graph.source_of(node.inputs[0]).op not in ("Pack", "Transpose"))

    def _statistics(self) -> set[str]:
        """Find the reductions across the batch, and what is computed from those alone."""
        reductions = {node.name for node in self.forward if self._reduces_batch(node)}
        starts = [*self.reach, *map(Ref, self.layers)]
        per_sample = flow(self.graph, starts, lambda node: node.name not in reductions and self._is_forward(node))
        return {ref.node for ref in self.data} - {ref.node for ref in per_sample}

    def _summed(self) -> set[str]:
        """Find the nodes that reach neither a layer nor an unread tensor, except through a statistic."""
        unread = (node.name for node in self.forward if node.name not in self.graph.consumers)

        def operands(name: str) -> list[str]:
            return [ref.node for ref in self.graph.nodes[name].inputs if ref.node not in self.statistics]

        kept = depth_first({*self.layers, *unread} - self.statistics, operands)
        return {node.name for node in self.forward} - set(kept)

    def _meets(self, node: TfNode) -> bool:
        """Tell whether a node joins a result of the layers with fed data that has passed none."""
        fed = [ref in self.computed for ref in node.inputs if ref in self.data]
        return any(fed) and not all(fed)

    def _is_error(self, node: TfNode) -> bool:
        """Recognise a squared or absolute difference, a product with a logarithm, or a test for equality."""
        if not self._meets(node):
            return False
        if node.op == "Sub" and any(n.op == "L2Loss" for n in self.graph.consumers.get(node.name, ())):
            return True
        if node.name not in self.summed:
            return False
        if node.op == "Sub":
            readers = self._readers(node)
            return any(n.op in ("Square", "Abs", "Pow") or n.inputs == [Ref(node.name)] * 2 for n in readers)
        if node.op == "Mul":
            return any(self.graph.source_of(ref, "Neg").op in ("Log", "LogSoftmax") for ref in node.inputs)
        return node.op in ("SquaredDifference", "Equal", "NotEqual")

    def _is_label(self, feed: Ref) -> bool:
        """Tell whether a feed only judges the layers' result. A skip input or a mask becomes a part of it."""
        reached = self.reach[feed]
        names = {ref.node for ref in reached}
        if names & self.layers:
            return False
        own = reached - self.computed
        meetings = [node for node in self.forward if self._meets(node) and own.intersection(node.inputs)]
        losses = [n for name in names for n in self.graph.consumers.get(name, ()) if LOSSES.fullmatch(n.op)]
        if any(map(self._is_error, meetings)) or any(n.inputs[-1] in own for n in losses):
            return True
        if meetings and all(self._selects(node, own) for node in meetings):
            return True
        is_judged = any(n.inputs[0] in reached for n in losses) or any(
            self._is_error(node) for node in self.forward if node.name in names
        )
        is_added = bool(meetings) and all(node.op in SUMS for node in meetings)
        return not is_judged and not is_added and all(node.name in self.summed for node in meetings)

    def _selects(self, node: TfNode, own: set[Ref]) -> bool:
        """Recognise the choice, for a loss, of the score of one action or class."""
        if node.name not in self.summed:
            return False
        if node.op.startswith("Gather"):
            return node.inputs[1] in own
        return node.op == "Mul" and all(reader.op in REDUCTIONS for reader in self._readers(node))

    def has_written_loss(self) -> bool:
        """Tell whether an error against a label is summed across the batch."""
        labelled = {ref.node for label in self.labels for ref in self.reach[label]}
        return any(node.name in labelled and self._is_error(node) for node in self.forward)

    def predictions(self) -> list[Ref]:
        """List the tensors that the losses and metrics judge, without those that lead on to another."""
        graph, judged = self.graph, []
        for node in graph.nodes.values():
            if LOSSES.fullmatch(node.op):
                source = graph.nodes[node.inputs[0].node]  # TensorFlow flattens the logits for the op.
                is_flattened = source.op == "Reshape" and graph.source_of(source.inputs[1]).op != "Const"
                judged.append((source if is_flattened else node).inputs[0])
            elif self._is_forward(node) and node.op not in SIZES:
                is_product = node.op == "Mul" and node.name in self.summed and self._meets(node)
                judged += node.inputs if is_product or node.name in self.judging else []
        later = self.judging | self.statistics
        judged = [ref for ref in judged if ref in self.computed and ref.node not in later]
        return self.last(dict.fromkeys(found for ref in judged for found in self._before_loss(ref)))

    def embeddings(self) -> list[Ref]:
        """List the results that a loss without labels compares with each other, as a triplet loss does."""
        graph, found = self.graph, []
        for node in (node for node in self.forward if node.name in self.summed - self.statistics):
            is_squared = any(reader.op in ("Square", "Abs", "Pow") for reader in self._readers(node))
            if node.op == "SquaredDifference" or (node.op == "Sub" and is_squared):
                for ref in node.inputs if self.computed.issuperset(node.inputs) else ():
                    found.append(_whole(graph, ref))
        return list(dict.fromkeys(found))

    def before(self, ref: Ref) -> set[Ref]:
        """Return the tensors that flow into this one through no further layer."""
        operands = self.graph.nodes[ref.node].inputs
        return set(depth_first(operands, lambda x: () if x.node in self.layers else self.graph.nodes[x.node].inputs))

    def last(self, refs: Collection[Ref]) -> list[Ref]:
        earlier = self.graph.upstream(operand for ref in refs for operand in self.graph.nodes[ref.node].inputs)
        return [ref for ref in refs if ref.node not in earlier]

    def _before_loss(self, ref: Ref, in_log: bool = False) -> list[Ref]:
        """Step back over what only prepares a tensor for a loss or a metric: a logarithm, its clipping, a threshold."""
        node = self.graph.nodes[ref.node]
        operands = [operand for operand in node.inputs if operand in self.computed]
        if node.op in SUMS and (logs := [x for x in operands if self.graph.nodes[x.node].op == "Log1p"]):
            return self._before_loss(logs[0])  # A softplus that cannot overflow.
        is_plain = all(self._is_plain(operand) for operand in node.inputs if operand not in self.computed)
        is_guard = in_log and node.op in BEFORE_A_LOG and (is_plain or node.op == "Sum")
        is_guard &= not (node.op in SUMS and len(operands) > 1)
        is_rectified = node.op.startswith("Select") and is_plain  # The max(x, 0) of a sigmoid cross-entropy.
        is_step = node.op in (*BEFORE_A_LOSS, "Cast")
        if not operands or not (is_guard or is_rectified or is_step):
            return [ref]
        in_log |= node.op in ("Log", "Log1p")
        return [found for operand in operands for found in self._before_loss(operand, in_log)]

    def _is_plain(self, ref: Ref) -> bool:
        """Tell whether a tensor repeats one fixed number."""
        node = self.graph.source_of(ref)
        is_even = (value := node.constant()) is not None and len(set(value.flat)) == 1
        return is_even or node.op in (*SIZES, "Fill") or Scalars(self.graph, {})(ref) is not None
