"""Which ops a graph may run without --allow-code: those that compute, and those that keep state in memory."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from migrate.errors import InputError
from migrate.frontends.tensorflow.graph import callees
from migrate.frontends.tensorflow.library import op_def_registry, tf, v1


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(patterns.split())})(V\\d)?")


IN_MEMORY = _any_of(
    r"""If Case While StatefulPartitionedCall DeviceIndex Assert CheckNumerics Print NoOp ControlTrigger Empty DeepCopy
    GuaranteeConst Timestamp CudnnRNN\w* Mutex MutexLock ConsumeMutexLock Variable VariableShape VarHandleOp
    VarIsInitializedOp TemporaryVariable (Read|Assign|AssignAdd|AssignSub)VariableOp DisableCopyOnRead DestroyResourceOp
    Resource(Gather|Scatter|Apply|SparseApply|StridedSliceAssign|CountUpTo)\w* TensorArray\w* Stack(Push|Pop|Close)?
    (Anonymous)?(Mutable)?(Dense)?HashTable(OfTensors)? LookupTable\w+ InitializeTable BoostedTrees\w+
    (Stateless)?Random(Uniform|StandardNormal|Gamma|Poisson|Shuffle|Crop|GetAlg)(Int)? (Parameterized)?TruncatedNormal
    Stateful(Uniform|StandardNormal|TruncatedNormal|RandomBinomial)\w* Multinomial Rng\w+ NonDeterministicInts
    SampleDistortedBoundingBox (All|Uniform|LogUniform|LearnedUnigram)CandidateSampler \w*Queue Queue\w+
    (Tensor|TensorSlice|Range|Zip|Batch|Map|Options|Reduce|InitializeTableFrom)Dataset
    Decode(AndCropJpeg|Base64|Bmp|CSV|Compressed|Gif|Image|JSONExample|Jpeg|Jxl|PaddedRaw|Png|Raw|Wav|WebP) EncodeBase64
    ExtractJpegShape Parse\w*Example ParseTensor DeserializeManySparse Fingerprint (Static)?Regex\w+ String\w+ Substr
    Unicode\w+ ReduceJoin UnsortedSegmentJoin SparseCross ShardedFile(name|spec)
    (Audio|Histogram|Image|Merge|Scalar|Tensor)Summary"""
)
"""Ops that have state, take text or give nothing, and yet reach nothing outside the process."""
BY_ATTRIBUTE = _any_of(
    r"ImmutableConst (De|En)codeProto Debug(Identity|NanCount|NumericSummary) Copy(Host)? \w*PyFunc\w* \w*Dataset\w*"
)
"""Ops that TensorFlow declares pure, and whose attributes can name a file, an address or code."""


@functools.cache
def _is_harmless(op: str) -> bool:
    signature = op_def_registry.get(op)
    if signature is None or IN_MEMORY.fullmatch(op):  # What TensorFlow does not know, it cannot run.
        return True
    takes_text = any(argument.type == tf.string.as_datatype_enum for argument in signature.input_arg)
    return bool(signature.output_arg) and not (signature.is_stateful or takes_text or BY_ATTRIBUTE.fullmatch(op))


def has_side_effect(node: v1.NodeDef) -> bool:
    """Tell whether the node itself may read or write a file, use the network, run Python or end the process."""
    if node.op == "PrintV2" and "output_stream" in node.attr:
        stream = node.attr["output_stream"]
        return stream.s not in (b"stdout", b"stderr", b"log(info)", b"log(warning)", b"log(error)")
    return node.op != "PrintV2" and not _is_harmless(node.op)


def called_functions(library: Any, names: Iterable[str]) -> Iterator[Any]:
    """Yield these functions, those that they call, and those that TensorFlow may run in their place."""
    by_name, gradients = defaultdict(list), defaultdict(list)
    for function in library.function:
        by_name[function.signature.name].append(function)
        if "api_implements" in function.attr:
            by_name[function.attr["api_implements"].s].append(function)
    for pair in library.gradient:
        gradients[pair.function_name].append(pair.gradient_func)
    pending = list(names)
    while pending:
        for function in by_name.pop(name := pending.pop(), ()):
            yield function
            pending += gradients[name]
            pending += [function.attr["api_implements"].s] if "api_implements" in function.attr else []
            pending += [callee for node in function.node_def for callee in callees(node)]


def called_nodes(graph: v1.GraphDef) -> Iterator[v1.NodeDef]:
    """Yield the graph's nodes, and those of every function that they call."""
    yield from graph.node
    if graph.library.function:
        for function in called_functions(graph.library, (name for node in graph.node for name in callees(node))):
            yield from function.node_def


def refuse_side_effects(graph: v1.GraphDef) -> None:
    for node in filter(has_side_effect, called_nodes(graph)):
        raise unsafe(describe(node))


def describe(node: v1.NodeDef) -> str:
    return f"node {node.name!r} ({node.op}) can read or write files, use the network or run Python"


def unsafe(what: str) -> InputError:
    return InputError(f"the model holds code: {what}.", "If you trust its author, pass --allow-code.")
