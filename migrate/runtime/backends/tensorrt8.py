"""TensorRT 8.2 to 8.6: weakly typed networks and numbered bindings."""

import ctypes
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional, Sequence, Set

from migrate.errors import ConversionError
from migrate.runtime.backends import uff
from migrate.runtime.backends.common import TensorRT, TensorRTContext, layers, numpy_type, readable
from migrate.runtime.backends.interface import BuildRequest, Context, Shape, UffRequest, plain_shape
from migrate.runtime.cuda import Gpu
from migrate.targets import OLD_WORKSPACE, Target


class TensorRT8(TensorRT):
    def __init__(self, module: Any, gpu: Optional[Gpu]) -> None:
        super().__init__(module, gpu)
        self.target = Target.of_version(module.__version__)
        self.has_uff_parser = hasattr(module, "UffParser")

    def plugin_names(self) -> Set[str]:
        return {creator.name for creator in self.trt.get_plugin_registry().plugin_creator_list}

    def _network_flag(self) -> Any:
        return self.trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH

    def _configure(self, config: Any, network: Any, request: BuildRequest) -> None:
        """Set the flags that the graph needs. They let any layer run in fp16, so the fp32 layers are pinned."""
        super()._configure(config, network, request)
        trt = self.trt
        if any(layer.type == trt.LayerType.DEQUANTIZE for layer in layers(network)):
            config.set_flag(trt.BuilderFlag.INT8)
        if not any(tensor.dtype == trt.float16 for layer in layers(network) for tensor in _tensors(layer)):
            return
        config.set_flag(trt.BuilderFlag.FP16)
        config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)  # It departs only where no kernel obeys.
        quantised = _quantised(network)
        for layer in (layer for layer in layers(network) if layer.name not in quantised):
            types = {tensor.dtype for tensor in _tensors(layer)}
            if trt.float32 in types and trt.float16 not in types and layer.type.name not in UNPINNED:
                outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
                if any(tensor.is_shape_tensor for tensor in outputs):
                    continue
                layer.precision = trt.float32
                for index in (index for index, tensor in enumerate(outputs) if tensor.dtype == trt.float32):
                    layer.set_output_type(index, trt.float32)

    def _compile_quickly(self, builder: Any, network: Any, config: Any) -> Any:
        """Before 8.6 there is no optimisation level, and an algorithm selector is asked after the timing."""
        return super()._compile_quickly(builder, network, config) if self.target.version >= (8, 6) else None

    def compile(self, builder: Any, network: Any, config: Any, files: Sequence[Path]) -> Any:
        """The builder compiles loops and their surroundings into one node, whose floats all have one type.

        With an fp16 tensor in it that is fp16, which its pinned layers refuse. So the second try declares none.
        """
        plan = super().compile(builder, network, config, files)
        if plan is not None or not any("ForeignNode" in error for error in self.errors):
            return plan
        halves = [layer for layer in layers(network) if any(x.dtype == self.trt.float16 for x in _outputs(layer))]
        for layer in halves:
            self._declare_fp32(layer)
        return super().compile(builder, network, config, files) if halves else None

    def _declare_fp32(self, layer: Any) -> None:
        """Retype a cast or a constant, whose new weights live as long as `layer`. The flag still allows fp16."""
        trt = self.trt
        if layer.type.name == "IDENTITY":
            layer.set_output_type(0, trt.float32)
        elif layer.type.name == "CAST":
            layer.__class__ = trt.ICastLayer
            layer.to_type = trt.float32
        elif layer.type.name == "CONSTANT":
            layer.__class__ = trt.IConstantLayer
            layer.weights = trt.Weights(layer.weights.astype("float32"))

    def _limit_workspace(self, config: Any, size: Optional[int]) -> None:
        if self.target.version < (8, 4):
            config.max_workspace_size = size or OLD_WORKSPACE
        else:
            super()._limit_workspace(config, size)

    def _parser_error(self, error: Any) -> str:
        return readable(error.desc())

    def build_uff(self, request: UffRequest) -> bytes:
        builder = self.trt.Builder(self.logger)
        network, config = builder.create_network(0), builder.create_builder_config()
        builder.max_batch_size = request.largest_batch
        config.clear_flag(self.trt.BuilderFlag.TF32)
        if request.fp16:
            config.set_flag(self.trt.BuilderFlag.FP16)
        self._limit_workspace(config, request.workspace)
        self.errors.clear()
        parser = uff.parse(self.trt, network, request)
        plan = None if parser is None else self.compile(builder, network, config, ())
        if plan is None:
            raise ConversionError(f"The UFF parser of {self.library} cannot build the file.", *self.errors[:3])
        return bytes(plan)

    def _create_context(self, engine: Any, plan: bytes) -> Optional[Context]:
        context = engine.create_execution_context_without_device_memory()
        kind = uff.ImplicitBatchContext if engine.has_implicit_batch_dimension else _Context
        return kind(self.trt, engine, context) if context else None


UNPINNED = ("SHAPE", "QUANTIZE", "DEQUANTIZE", "TRIP_LIMIT", "CONDITION", "ASSERTION")
"""Layers that have no precision of their own."""
FUSED = ("ACTIVATION", "CONSTANT", "ELEMENTWISE", "SHUFFLE")


def _quantised(network: Any) -> Set[str]:
    """Name the layers that TensorRT fuses into INT8 kernels: the readers of a pair, and what leads up to the next."""
    outputs = ((layer.get_output(index), layer) for layer in layers(network) for index in range(layer.num_outputs))
    makers = {tensor.name: layer for tensor, layer in outputs if tensor is not None}

    def before(layer: Any) -> List[Any]:
        tensors = filter(None, map(layer.get_input, range(layer.num_inputs)))
        return [makers[tensor.name] for tensor in tensors if tensor.name in makers]

    found = {layer.name for layer in layers(network) if any(m.type.name == "DEQUANTIZE" for m in before(layer))}
    pending = [layer for layer in layers(network) if layer.type.name == "QUANTIZE"]
    while pending:
        fused = [maker for maker in before(pending.pop()) if maker.type.name in FUSED and maker.name not in found]
        found.update(maker.name for maker in fused)
        pending += fused
    return found


def _tensors(layer: Any) -> Any:
    return [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None] + _outputs(layer)


def _outputs(layer: Any) -> List[Any]:
    return [tensor for tensor in map(layer.get_output, range(layer.num_outputs)) if tensor is not None]


def _capsule(address: int) -> Any:
    """Wrap an address for TensorRT 8.2 and 8.4, whose `device_memory` takes no integer."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return signature(("PyCapsule_New", ctypes.pythonapi))(address, None, None) if address else None


class _Context(TensorRTContext):
    """Each profile has its own copy of the bindings."""

    def __init__(self, trt: Any, engine: Any, context: Any) -> None:
        super().__init__(trt, engine, context)
        count = engine.num_bindings // engine.num_optimization_profiles
        self._slots = {engine.get_binding_name(slot): slot for slot in range(count)}
        self.inputs = [name for name, slot in self._slots.items() if engine.binding_is_input(slot)]
        self.outputs = [name for name in self._slots if name not in self.inputs]
        self.dtypes = {name: numpy_type(engine.get_binding_dtype(slot)) for name, slot in self._slots.items()}
        self.on_host = {n for n, slot in self._slots.items() if engine.get_location(slot) == trt.TensorLocation.HOST}
        self.scratch_size, self.profiles = engine.device_memory_size, []
        for profile in range(engine.num_optimization_profiles):
            ranges = {n: engine.get_profile_shape(profile, self._slots[n] + profile * count) for n in self.inputs}
            self.profiles.append({name: (plain_shape(r[0]), plain_shape(r[2])) for name, r in ranges.items()})

    def resize(self, profile: int, shapes: Mapping[str, Shape], scratch: int, stream: int) -> Dict[str, Shape]:
        self._select(profile, stream)
        first = profile * len(self._slots)
        for name, shape in shapes.items():
            if -1 in plain_shape(self._engine.get_binding_shape(first + self._slots[name])):
                self._context.set_binding_shape(first + self._slots[name], shape)
        is_old = Target.of_version(self._trt.__version__).version < (8, 5)
        self._context.device_memory = _capsule(scratch) if is_old else scratch
        return {name: plain_shape(self._context.get_binding_shape(first + self._slots[name])) for name in self.outputs}

    def enqueue(self, addresses: Mapping[str, int], stream: int) -> bool:
        bindings = [0] * self._engine.num_bindings
        for name, slot in self._slots.items():
            bindings[self._profile * len(self._slots) + slot] = addresses[name]
        return bool(self._context.execute_async_v2(bindings, stream))
