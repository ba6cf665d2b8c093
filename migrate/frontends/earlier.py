"""Walk back from an output to the tensors that may show a fault which the output itself hides."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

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
    """List earlier tensors, nearest first. `producer` gives a tensor's op and its operands that are not constant."""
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
