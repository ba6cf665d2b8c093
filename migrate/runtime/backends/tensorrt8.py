"""TensorRT 8.2 to 8.6: weakly typed networks and numbered bindings."""

import ctypes
from typing import Any, Dict, Mapping, Optional, Set

from migrate.errors import ConversionError
from migrate.runtime.backends import uff, weak_typing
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
        super()._configure(config, network, request)
        weak_typing.configure(self.trt, config, list(layers(network)))

    def _compile_quickly(self, builder: Any, network: Any, config: Any) -> Any:
        """Before 8.6 there is no optimisation level, and an algorithm selector is asked after the timing."""
        return super()._compile_quickly(builder, network, config) if self.target.version >= (8, 6) else None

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
