"""TensorRT 10 and later: strongly typed networks and named tensors."""

from typing import TYPE_CHECKING, Any, Dict, Mapping, Optional, Set, Tuple

from migrate.runtime.backends.common import TensorRT, TensorRTContext, numpy_type
from migrate.runtime.backends.interface import Context, Shape, plain_shape
from migrate.runtime.cuda import Gpu
from migrate.targets import Target

if TYPE_CHECKING:
    from tensorrt import ICudaEngine, IExecutionContext


class TensorRT10(TensorRT):
    def __init__(self, module: Any, gpu: Optional[Gpu]) -> None:
        super().__init__(module, gpu)
        self.target = self._target()

    def _target(self) -> Target:
        return Target.of_version(self.trt.__version__)

    def plugin_names(self) -> Set[str]:
        return {creator.name for creator in self.trt.get_plugin_registry().all_creators if creator is not None}

    def _network_flag(self) -> Any:
        return self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED

    def _create_context(self, engine: "ICudaEngine", plan: bytes) -> Optional[Context]:
        context = engine.create_execution_context(self.trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        return NamedContext(self.trt, engine, context) if context else None


class NamedContext(TensorRTContext):
    _engine: "ICudaEngine"
    _context: "IExecutionContext"

    def __init__(self, trt: Any, engine: "ICudaEngine", context: "IExecutionContext") -> None:
        super().__init__(trt, engine, context)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        self.dtypes = {name: numpy_type(engine.get_tensor_dtype(name)) for name in names}
        self.on_host = {name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        self.profiles = [
            {name: self._range(name, profile) for name in self.inputs}
            for profile in range(engine.num_optimization_profiles)
        ]
        self._is_10_0 = not hasattr(engine, "device_memory_size_v2")
        self.scratch_size = engine.device_memory_size if self._is_10_0 else engine.device_memory_size_v2
        self._bound: Mapping[str, int] = {}

    def _range(self, name: str, profile: int) -> Tuple[Shape, Shape]:
        shape = plain_shape(self._engine.get_tensor_shape(name))
        if -1 not in shape:
            return shape, shape
        low, _, high = self._engine.get_tensor_profile_shape(name, profile)
        return plain_shape(low), plain_shape(high)

    def resize(self, profile: int, shapes: Mapping[str, Shape], scratch: int, stream: int) -> Dict[str, Shape]:
        if self._is_10_0:
            self._context.device_memory = scratch  # type: ignore[attr-defined, unused-ignore]
        else:
            self._context.set_device_memory(scratch, max(self.scratch_size, 1))
        self._select(profile, stream)
        self._bound = {}
        for name, shape in shapes.items():
            self._context.set_input_shape(name, list(shape))
        return {name: plain_shape(self._context.get_tensor_shape(name)) for name in self.outputs}

    def enqueue(self, addresses: Mapping[str, int], stream: int) -> bool:
        for name, address in addresses.items() if addresses != self._bound else ():
            self._context.set_tensor_address(name, address)
        self._bound = addresses
        return self._context.execute_async_v3(stream)
