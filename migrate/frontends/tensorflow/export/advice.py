"""Explain why nodes cannot be converted."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from migrate.frontends.tensorflow.export.traced import Failure
from migrate.frontends.tensorflow.graph import TfNode
from migrate.frontends.tensorflow.library import tf

REASONS = {
    r"Decode(Jpeg|Png|Gif|Bmp|Image|AndCropJpeg|Wav|Raw|Base64)|Encode(Jpeg|Png|Wav)": (
        "an engine cannot decode or encode files"
    ),
    r"CTCBeamSearchDecoder|GatherTree": "a beam search cannot run in an engine",
    r"Parse\w*Example\w*|\w+Reader\w*": "an engine cannot read or parse records",
    r"ReadFile|MatchingFiles|ImmutableConst|Restore\w*": "it reads a file, which neither an engine nor its export may",
    r"(Stateless)?(Random\w+|Multinomial|TruncatedNormal\w*)": (
        "random numbers cannot be proven against TensorFlow; feed them as an input"
    ),
    r"\w*PyFunc\w*": "it calls Python",
    r"Enter|NextIteration|LoopCond": "the graph is cut inside a loop",
}
MOST_LISTED = 6


def why_not(node: TfNode) -> str:
    for pattern, reason in REASONS.items():
        if re.fullmatch(pattern, node.op):
            return reason
    if node.op == "Placeholder" and node.output_types == [tf.resource]:
        return "it is a lookup table or another resource whose contents are not in the graph"
    if node.signature is None:
        return "this TensorFlow does not know the op; it comes from a custom library or from tf.contrib"
    inputs = [dtype for argument in node.signature.input_arg for dtype in node.argument_types(argument)]
    if tf.string in (*inputs, *node.output_types):
        return "an engine cannot work on strings"
    return "there is no conversion for this op; one can be supplied with lowerings= in the Python API"


def listing(failures: Sequence[Failure]) -> list[str]:
    """Write one line for each op and reason, with the nodes."""
    groups = defaultdict(list)
    for failure in failures:
        groups[failure.op, failure.reason].append(repr(failure.node))
    return [
        f"{op} at {', '.join(nodes[:MOST_LISTED])}"
        f"{f' and {len(nodes) - MOST_LISTED} more' * (len(nodes) > MOST_LISTED)}: {reason}."
        for (op, reason), nodes in groups.items()
    ]
