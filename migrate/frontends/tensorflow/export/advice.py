"""Explain why nodes cannot be converted, and find the cut that leaves them out."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from migrate.frontends.tensorflow.analysis.shapes import declared_shape
from migrate.frontends.tensorflow.export.traced import Failure
from migrate.frontends.tensorflow.graph import IFS, SELECTS, SWITCHES, Ref, TfGraph, TfNode
from migrate.frontends.tensorflow.library import tf, v1
from rewrites.ir.values import Value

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
COMPUTE = re.compile(r"Conv\w*|Depthwise\w*|(Batch)?MatMul\w*|Einsum|\w*PartitionedCall|\w*While|Exit")


def why_not(node: TfNode) -> str:
    for pattern, reason in REASONS.items():
        if re.fullmatch(pattern, node.op):
            return reason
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


def cuts(
    graph: TfGraph, whole: v1.GraphDef, blocked: set[str], outputs: Sequence[Ref], traced: Callable[[Ref], Any]
) -> list[str]:
    """Suggest flags that keep the part after the blocked nodes or the part before them, the larger part first."""
    after = graph.downstream(blocked)
    needed = graph.upstream(outputs)
    between = set(graph.upstream(map(Ref, blocked))) & after
    between |= graph.downstream(
        between, lambda node: not all(_is_number(dtype) for dtype in map(graph.dtype, node.inputs))
    )
    readers = [node for node in needed.values() if node.name not in between]
    entries = dict.fromkeys(ref for node in readers if node.name in after for ref in node.inputs if ref.node in between)
    ends = dict.fromkeys(
        ref for name in needed if name in between for ref in graph.nodes[name].inputs if ref.node not in after
    )
    before = [
        ref
        for ref in ends
        if isinstance(x := traced(ref), Value) and x.from_data and graph.source_of(ref).op != "Placeholder"
    ]

    def weight(names: Collection[str]) -> tuple[int, int]:
        return sum(bool(COMPUTE.fullmatch(needed[name].op)) for name in needed.keys() & names), len(names)

    def as_input(ref: Ref) -> str:
        shape = declared_shape(graph, ref, whole)
        sizes = "SHAPE" if shape is None else "x".join(str(s) if s >= 0 else "SIZE" for s in shape)
        return f"--input {shlex.quote(f'{ref}={sizes}' if sizes else str(ref))}"

    options = []
    if entries and not any(ref.node in between for ref in outputs):
        flags = " ".join(map(as_input, entries))
        options.append((weight(after - between), f"To start after them, and do their work yourself:  {flags}"))
    if before:
        flags = " ".join(f"--output {shlex.quote(str(ref))}" for ref in before)
        options.append((weight(graph.upstream(before)), f"To stop before them, and do the rest yourself:  {flags}"))
    switches = [name for name, node in needed.items() if node.op == "Placeholder" and node.attrs["dtype"].is_bool]
    pins = [
        f"If they serve only one value of {name!r}, pin the other:  "
        + " or ".join(f"--set {shlex.quote(f'{name}={value}')}" for value in ("false", "true"))
        for name in switches
        if _decides(graph, needed[name], blocked)
    ]
    return [*pins, *(text for _, text in sorted(options, reverse=True))]


def _decides(graph: TfGraph, flag: TfNode, blocked: set[str]) -> bool:
    """Tell whether an input is the condition of a choice that comes after the blocked nodes, or holds them."""
    for node in (graph.nodes[name] for name in graph.downstream(blocked)):
        branch = graph.upstream(node.inputs).values() if node.op == "Merge" else [node]
        for choice in (other for other in branch if other.op in (*SWITCHES, *IFS, *SELECTS)):
            if graph.source_of(choice.inputs[choice.op in SWITCHES], "Squeeze", "Cast", "LogicalNot") is flag:
                return True
    return False


def _is_number(dtype: tf.DType) -> bool:
    return bool((dtype.is_numeric or dtype.is_bool) and not dtype.is_complex)
