"""Walk back from an output to the tensors that may show a fault which the output itself hides."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from migrate.frontends.tensorflow.graph import Ref, TfGraph

T = TypeVar("T", bound=Hashable)
MOST_TENSORS = 24

# TensorFlow's ops and ONNX's, which mean the same where they share a name.
SQUASHING = frozenset(
    "Softmax LogSoftmax Sigmoid HardSigmoid Tanh ArgMax ArgMin Relu Relu6 Greater GreaterEqual GreaterOrEqual Less "
    "LessEqual LessOrEqual Round Rint Floor Ceil Sign Clip ClipByValue TopK TopKV2 Cast Exp Softplus".split()
)
BINARY = frozenset("Add AddV2 BiasAdd Sub Mul Div RealDiv Minimum Maximum".split())
"""With one constant operand, these may bury the other's changes under an offset or a bound."""
JOINING = frozenset("Concat ConcatV2 Pack".split())
REARRANGING = frozenset(
    "Identity Reshape Squeeze ExpandDims Unsqueeze Transpose Flatten StridedSlice Slice Resize ResizeNearestNeighbor "
    "ResizeBilinear DepthToSpace StopGradient".split()
)


def walk_back(output: T, producer: Callable[[T], tuple[str, Sequence[T]]]) -> list[T]:
    """Depth first, nearest first. `producer` gives a tensor's op, and those of its operands that are not constant."""
    found: dict[T, None] = {}
    pending, seen = [(output, False)], set()
    while pending and len(found) < MOST_TENSORS:
        tensor, counts = pending.pop()
        if tensor in seen:
            continue
        seen.add(tensor)
        op, operands = producer(tensor)
        if counts and operands:
            found[tensor] = None
        if op in JOINING:
            pending += [(operand, True) for operand in reversed(operands)]
        elif operands and (op in SQUASHING | REARRANGING or (op in BINARY and len(operands) == 1)):
            pending.append((operands[0], op not in REARRANGING))
    return list(found)


def in_tensorflow(graph: TfGraph, output: Ref) -> list[str]:
    def producer(ref: Ref) -> tuple[str, list[Ref]]:
        node = graph.nodes[ref.node]
        return node.op, [operand for operand in node.inputs if graph.source_of(operand).op != "Const"]

    return [str(ref) for ref in walk_back(output, producer) if graph.dtype(ref).is_floating]


def in_onnx(tensors: dict[str, Any], output: str) -> list[str]:
    """`tensors` are graphsurgeon's, by name."""

    def is_constant(tensor: Any) -> bool:
        return not tensor.name or hasattr(tensor, "values") or any(node.op == "Constant" for node in tensor.inputs)

    def producer(name: str) -> tuple[str, list[str]]:
        if not tensors[name].inputs:
            return "", []
        node = tensors[name].inputs[0]
        return node.op, [operand.name for operand in node.inputs if not is_constant(operand)]

    return walk_back(output, producer)
