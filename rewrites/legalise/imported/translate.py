"""Read a graph from an ONNX file, and lower on the way what the builder cannot hold or TensorRT cannot run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from rewrites.ir.errors import UnsupportedError
from rewrites.ir.guarded import Guard, GuardedBuilder, under
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Value
from rewrites.legalise.imported import quantised, sequences, standard
from rewrites.legalise.imported.loops import ImportedLoop
from rewrites.legalise.imported.regions import roi_align
from rewrites.legalise.imported.sequences import Items

LOWERINGS: dict[str, Callable[..., Any]] = {
    "ReverseSequence": standard.reverse_sequence,
    "RoiAlign": roi_align,
    "Unique": standard.unique,
}


class Importer(Retracer):
    def __init__(self, source: gs.Graph) -> None:
        super().__init__(source)
        self.b = GuardedBuilder(source.opset)
        self._has_codes = any(_name(node) in quantised.OPERATORS or _is_asymmetric(node) for node in all_nodes(source))

    def output(self, tensor: Any) -> Mapping[str, Value]:
        if isinstance(self.get(tensor), Items):
            raise UnsupportedError(f"the output {tensor.name!r} is a sequence, and an engine gives only tensors")
        return super().output(tensor)

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        op, attrs = _name(node), dict(node.attrs)
        is_list = bool(args) and isinstance(args[0], Items)
        if lower := (sequences.READERS if is_list else sequences.MAKERS).get(op):
            return [lower(self.b, attrs, *args)]
        if op != "Loop" and any(isinstance(x, Items) for x in args):
            raise UnsupportedError(f"{op} is not converted for sequences")
        if op != "Identity" and op in sequences.READERS:
            raise UnsupportedError("the sequence is an input, and an engine takes only tensors")
        if lower := LOWERINGS.get(op, quantised.LOWERINGS.get(op) if self._has_codes else None):
            results = lower(attrs, *args)
            return results if isinstance(results, list) else [results]
        if op == "DequantizeLinear" and args[0].dtype == np.int32:  # A bias, which TensorRT takes only as floats.
            return [quantised.LOWERINGS[op](attrs, *args)]
        if op == "Scan":
            return standard.scan(attrs, args, partial(self.body, attrs["body"]))
        if op == "Pad" and args[1].const is not None and (args[1].const < 0).any():
            return [standard.pad_and_crop(attrs, *args)]
        if op == "Split" and "num_outputs" in attrs:
            return standard.split_evenly(attrs, args[0])
        if op.startswith("com.microsoft."):
            raise UnsupportedError("only ONNX Runtime has this op; convert the file from before its optimiser ran")
        if op == "Resize" and args[0].dtype in quantised.BYTES and attrs.get("mode") != "cubic":
            return [quantised.resize(attrs, *args)]
        if self._has_codes and op in quantised.KEEPING and args[0].dtype in quantised.BYTES:
            return quantised.on_codes(op, attrs, args, len(node.outputs))
        return super().node(node, args)

    def loop(self, body: gs.Graph, args: list[Any]) -> Sequence[Any]:
        entries = len(args) - 2
        if entries < 0 or len(body.inputs) != len(args) or len(body.outputs) <= entries:
            raise UnsupportedError("its body does not have the inputs and outputs that its state needs")
        return ImportedLoop(self.b, body, args, partial(self.body, body)).run()

    def choose(self, condition: Value, *branches: gs.Graph) -> list[Any]:
        sides = []
        for side, branch in zip((True, False), branches, strict=True):
            with under(self.b, [Guard(condition, side)]):
                sides.append(self.body(branch, []))
        return [sequences.select(condition, a, b) for a, b in zip(*sides, strict=True)]


def _name(node: gs.Node) -> str:
    return str(node.op) if node.domain in (None, "", "ai.onnx") else f"{node.domain}.{node.op}"


def _is_asymmetric(node: gs.Node) -> bool:
    """Tell whether a Q or DQ node has unsigned codes or a zero point other than 0. TensorRT takes neither."""
    if node.op not in ("QuantizeLinear", "DequantizeLinear"):
        return False
    if len(node.inputs) < 3 or not (zero := node.inputs[2]).name:
        return node.op == "QuantizeLinear" and not node.attrs.get("output_dtype")
    zero = zero.inputs[0].attrs.get("value") if zero.inputs and zero.inputs[0].op == "Constant" else zero
    values = zero.values if isinstance(zero, gs.Constant) else np.int8(0)
    return bool(values.dtype.kind == "u" or (values.dtype.kind == "i" and values.any()))


def all_nodes(graph: gs.Graph) -> Iterator[gs.Node]:
    """Yield the nodes of a graph, and those in its loops and branches."""
    for node in graph.nodes:
        yield node
        for value in node.attrs.values():
            yield from all_nodes(value) if isinstance(value, gs.Graph) else ()
