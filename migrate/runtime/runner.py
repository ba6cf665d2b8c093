"""One loaded engine with its buffers, stream and CUDA graphs. Callers hold `cuda.context()`."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from migrate.errors import ConversionError, InputError
from migrate.runtime import caches, cuda
from migrate.runtime.backends import installed as library
from migrate.runtime.backends.installed import trt

Shape: TypeAlias = tuple[int, ...]
MOST_GRAPHS = 32


class Runner:
    def __init__(self, plan: bytes) -> None:
        log = library.logger()
        self._runtime = trt.Runtime(log)
        self._cache_key, self._cache_size = hashlib.sha256(plan).hexdigest(), 0
        for tf32 in (False, True):  # An engine refuses to load under another setting than it was built with.
            log.errors.clear()
            with library.tf32_setting(tf32):
                self.engine = self._runtime.deserialize_cuda_engine(plan)
                context = self._create_context() if self.engine else None
            if not any(library.TF32_VARIABLE in message for message in log.errors):
                break
        if context is None:
            raise _not_loadable(log.errors)
        self._is_tf32 = tf32
        self.context: trt.IExecutionContext = context
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        self.inputs = [name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        self.dtypes = {name: np.dtype(trt.nptype(self.engine.get_tensor_dtype(name))) for name in names}
        self.on_host = {name for name in names if self.engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        self.ranges = {name: self._range(name) for name in self.inputs}
        self.shapes: dict[str, Shape] = {}
        self.buffers: dict[str, cuda.Buffer] = {}
        self.stream = cuda.call("cuStreamCreate", 1)
        self.scratch = cuda.Buffer(self.engine.device_memory_size_v2)
        self.context.set_device_memory(self.scratch.device, self.scratch.size)
        self.use_graphs = not self.on_host
        self._addresses: dict[str, int] = {}
        self._graphs: dict[object, Any] = {}
        self._last: object = None

    def _create_context(self) -> trt.IExecutionContext | None:
        managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not library.is_rtx():
            return self.engine.create_execution_context(managed)
        engine: Any = self.engine
        rtx: Any = trt
        self._config = engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(managed)
        # By default, kernels for a new shape are swapped in later, so a validation would test others than users get.
        self._config.dynamic_shapes_kernel_specialization_strategy = rtx.DynamicShapesKernelSpecializationStrategy.EAGER
        self._kernels = self._config.create_runtime_cache()
        if stored := caches.load(self._cache_key):
            self._kernels.deserialize(stored)
        self._cache_size = len(stored)
        self._config.set_runtime_cache(self._kernels)
        context: trt.IExecutionContext | None = engine.create_execution_context(self._config)
        return context

    def _range(self, name: str) -> tuple[Shape, Shape]:
        shape = _plain(self.engine.get_tensor_shape(name))
        if -1 not in shape:
            return shape, shape
        low, _, high = self.engine.get_tensor_profile_shape(name, 0)
        return _plain(low), _plain(high)

    def bind(self, shapes: Mapping[str, Shape], addresses: Mapping[str, int]) -> None:
        """Set the inputs' shapes. Tensors without an address here use the runner's own buffers."""
        if any(self.shapes.get(name) != shape for name, shape in shapes.items()):
            self._resize(shapes)
        for name in self.dtypes:
            buffer = self.buffers[name]
            address = addresses.get(name) or (buffer.host if name in self.on_host else buffer.device)
            if self._addresses.get(name) != address:
                self.context.set_tensor_address(name, address)
                self._addresses[name] = address

    def _resize(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes = {}
        self._drop_graphs()  # A graph depends on the state that the context holds for the current shapes.
        library.logger().errors.clear()
        for name, shape in shapes.items():
            low, high = self.ranges[name]
            if len(shape) != len(low) or not all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True)):
                takes = list(low) if low == high else f"{list(low)} to {list(high)}"
                raise InputError(
                    f"input {name!r} has shape {list(shape)}, and the engine takes {takes}.",
                    "Reshape the data, or convert again with a range:  --input NAME=MIN..MAX",
                )
            self.context.set_input_shape(name, list(shape))
        found = {name: _plain(self.context.get_tensor_shape(name)) for name in self.outputs}
        if library.logger().errors or any(-1 in shape for shape in found.values()):
            given = ", ".join(f"{name}={list(shape)}" for name, shape in shapes.items())
            raise InputError(
                f"the engine cannot work out its outputs' shapes for {given}.", *library.logger().errors[:1]
            )
        self.shapes = {**shapes, **found}
        for name in self.dtypes:
            if name not in self.buffers or self.buffers[name].size < self.nbytes(name):
                if name in self.buffers:
                    self.buffers.pop(name).free()
                self.buffers[name] = cuda.Buffer(self.nbytes(name))

    def nbytes(self, name: str) -> int:
        return int(np.prod(self.shapes[name])) * self.dtypes[name].itemsize

    def upload(self, name: str, array: np.ndarray) -> None:
        buffer = self.buffers[name]
        np.copyto(buffer.view(array.shape, self.dtypes[name]), array, casting="unsafe")
        if name not in self.on_host and array.size:
            cuda.call("cuMemcpyHtoDAsync", buffer.device, buffer.host, self.nbytes(name), self.stream)

    def download(self) -> dict[str, np.ndarray]:
        for name in self.outputs:
            if name not in self.on_host and self.nbytes(name):
                buffer = self.buffers[name]
                cuda.call("cuMemcpyDtoHAsync", buffer.host, buffer.device, self.nbytes(name), self.stream)
        self.wait()
        return {name: self.buffers[name].view(self.shapes[name], self.dtypes[name]).copy() for name in self.outputs}

    def run(self, feed: Mapping[str, np.ndarray], dirt: int | None = None) -> dict[str, np.ndarray]:
        """With `dirt`, the outputs and the scratch memory are first filled with that byte."""
        self.bind({name: feed[name].shape for name in self.inputs}, {})
        for name in self.inputs:
            self.upload(name, feed[name])
        if dirt is not None:
            for buffer in (self.scratch, *(self.buffers[name] for name in self.outputs)):
                cuda.call("cuMemsetD8Async", buffer.device, dirt, buffer.size, self.stream)
        self.launch()
        return self.download()

    def launch(self) -> None:
        """Start one inference. The second in a row with the same shapes and addresses is recorded as a CUDA graph."""
        key = (tuple(self.shapes.values()), tuple(self._addresses.values()))
        if self.use_graphs and key == self._last and key not in self._graphs:
            self._capture(key)
        self._last = key
        if self.use_graphs and key in self._graphs:
            cuda.call("cuGraphLaunch", self._graphs[key], self.stream)
        elif not self.context.execute_async_v3(int(self.stream)):
            raise ConversionError("the engine failed to run.", *library.logger().errors[-2:])

    def _capture(self, key: object) -> None:
        context: Any = self.context
        if library.is_rtx() and not context.is_stream_capturable(int(self.stream)):
            self.use_graphs = False
            return
        if len(self._graphs) >= MOST_GRAPHS:
            self._drop_graphs()
        mode = cuda.driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        cuda.call("cuStreamBeginCapture", self.stream, mode)
        enqueued = self.context.execute_async_v3(int(self.stream))
        status, graph = cuda.driver().cuStreamEndCapture(self.stream)
        self.use_graphs = enqueued and not int(status)  # A loop that asks the GPU when to stop cannot be recorded.
        if self.use_graphs:
            self._graphs[key] = cuda.call("cuGraphInstantiate", graph, 0)
        if not int(status):
            cuda.call("cuGraphDestroy", graph)

    def wait(self) -> None:
        cuda.call("cuStreamSynchronize", self.stream)

    def _drop_graphs(self) -> None:
        cuda.driver().cuStreamSynchronize(self.stream)
        while self._graphs:
            cuda.driver().cuGraphExecDestroy(self._graphs.popitem()[1])

    def close(self) -> None:
        self._drop_graphs()
        # With cached kernels, a TF32 engine is not refused under the strict setting, and then runs at fp32's speed.
        if (
            library.is_rtx()
            and not self._is_tf32
            and len(compiled := bytes(self._kernels.serialize() or b"")) > self._cache_size
        ):
            caches.save(self._cache_key, compiled)
        del self.context, self.engine
        for buffer in (self.scratch, *self.buffers.values()):
            buffer.free()
        cuda.driver().cuStreamDestroy(self.stream)


def _plain(dims: Any) -> Shape:
    try:
        return tuple(int(dims[axis]) for axis in range(len(dims)))
    except ValueError:  # TensorRT's way to say "invalid" is a negative length.
        return (-1,)


def _not_loadable(complaints: list[str]) -> ConversionError:
    return ConversionError(
        f"{library.describe()} cannot load this engine on the {cuda.gpu_name()}.",
        *complaints[-2:],
        "An engine loads only in the TensorRT version that built it. Build it here:  trt-migrate build BUNDLE",
        "TensorRT-RTX 1.7 and later refuse data-centre GPUs such as the H100: install 'tensorrt-rtx<1.7' or tensorrt.",
    )
