"""Give a weakly typed TensorRT the precisions that the model states.

Its flags let any layer run in fp16, so the fp32 layers are pinned. A tensor's `dtype` does not tell which they are: it
is fp16 only for the result of a cast or a constant, and fp32 for that of a convolution on fp16 values.
"""

from collections import defaultdict
from typing import Any, Dict, List, Sequence, Set

UNPINNED = ("SHAPE", "QUANTIZE", "DEQUANTIZE", "TRIP_LIMIT", "CONDITION", "ASSERTION")
"""Layers that have no precision of their own."""
FUSED = ("ACTIVATION", "CONSTANT", "ELEMENTWISE", "SHUFFLE")


def configure(trt: Any, config: Any, layers: Sequence[Any]) -> None:
    if any(layer.type.name == "DEQUANTIZE" for layer in layers):
        config.set_flag(trt.BuilderFlag.INT8)
    halves = fp16_tensors(layers)
    if not halves:
        return
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)  # It departs only where no kernel obeys.
    free = _quantised(layers) | carrying_fp16(layers, halves)
    for layer in (layer for layer in layers if layer.name not in free and layer.type.name not in UNPINNED):
        floats, outputs = _floats(layer), list(map(layer.get_output, range(layer.num_outputs)))
        if floats and halves.isdisjoint(floats) and not any(tensor.is_shape_tensor for tensor in outputs):
            layer.precision = trt.float32
            for index in (index for index, tensor in enumerate(outputs) if tensor.name in floats):
                layer.set_output_type(index, trt.float32)


def fp16_tensors(layers: Sequence[Any]) -> Set[str]:
    """In ONNX, all floats of an op but a cast have one type. So fp16 reaches from where it is declared to the casts."""
    found = {tensor.name for layer in layers for tensor in _tensors(layer) if tensor.dtype.name == "HALF"}
    if not found:
        return found
    together: Dict[str, List[str]] = defaultdict(list)
    for layer in (layer for layer in layers if not _is_cast(layer)):
        floats = _floats(layer)
        for name in floats:
            together[name] += floats
    latest = found
    while latest:
        latest = {other for name in latest for other in together[name]} - found
        found |= latest
    return found


def _is_cast(layer: Any) -> bool:
    return bool(layer.type.name == "CAST" or (layer.type.name == "IDENTITY" and layer.output_type_is_set(0)))


def carrying_fp16(layers: Sequence[Any], halves: Set[str]) -> Set[str]:
    """Name the layers that carry fp16 results from step to step and out of a loop. Pinned, 8.5 gives wrong values."""
    carried = set(halves)

    def follow(*kinds: str) -> Set[str]:
        """Name the layers of these kinds that read a carried tensor, and carry their results too."""
        names = set()
        for layer in layers:
            if layer.type.name in kinds and any(tensor.name in carried for tensor in _inputs(layer)):
                names.add(layer.name)
                carried.update(tensor.name for tensor in _outputs(layer))
        return names

    follow("CAST", "IDENTITY")
    follow("IDENTITY")
    return follow("RECURRENCE") | follow("LOOP_OUTPUT")


def _quantised(layers: Sequence[Any]) -> Set[str]:
    """Name the layers that TensorRT fuses into INT8 kernels: the readers of a pair, and what leads up to the next."""
    makers = {tensor.name: layer for layer in layers for tensor in _outputs(layer)}

    def before(layer: Any) -> List[Any]:
        return [makers[tensor.name] for tensor in _inputs(layer) if tensor.name in makers]

    found = {layer.name for layer in layers if any(maker.type.name == "DEQUANTIZE" for maker in before(layer))}
    pending = [layer for layer in layers if layer.type.name == "QUANTIZE"]
    while pending:
        fused = [maker for maker in before(pending.pop()) if maker.type.name in FUSED and maker.name not in found]
        found.update(maker.name for maker in fused)
        pending += fused
    return found


def _floats(layer: Any) -> List[str]:
    return [tensor.name for tensor in _tensors(layer) if tensor.dtype.name in ("FLOAT", "HALF")]


def _tensors(layer: Any) -> List[Any]:
    return _inputs(layer) + _outputs(layer)


def _inputs(layer: Any) -> List[Any]:
    return [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]


def _outputs(layer: Any) -> List[Any]:
    return [tensor for tensor in map(layer.get_output, range(layer.num_outputs)) if tensor is not None]
