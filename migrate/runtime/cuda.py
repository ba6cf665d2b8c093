"""The part of CUDA's driver API that running an engine needs, called through ctypes: a board has no bindings."""

import ctypes
import threading
from contextlib import contextmanager, suppress
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from typing import Any, Callable, Iterator, List, Optional, Tuple

import numpy as np

from migrate.errors import ConversionError

NON_BLOCKING, THREAD_LOCAL_CAPTURE, POINTER_DEVICE, CAPABILITY = 1, 1, 9, (75, 76)
_capturing = threading.RLock()
"""Waiting for the whole GPU is invalid while any stream of it records a CUDA graph."""


class Gpu:
    """The first visible GPU. Handles and addresses are integers. Callers hold `context()`."""

    def __init__(self, driver: Any) -> None:
        self._driver, self._context = driver, 0
        self.call("cuInit", 0)
        self._device = self.get("cuDeviceGet", 0, kind=c_int)
        name = ctypes.create_string_buffer(128)
        self.call("cuDeviceGetName", name, 128, self._device)
        self.name = name.value.decode()
        self.capability = tuple(self.get("cuDeviceGetAttribute", key, self._device, kind=c_int) for key in CAPABILITY)
        self.cuda_version = divmod(self.get("cuDriverGetVersion", kind=c_int) // 10, 100)

    def call(self, function: str, *arguments: Any) -> None:
        status, name = getattr(self._driver, function)(*arguments), ctypes.c_char_p()
        if status:
            self._driver.cuGetErrorName(status, byref(name))
            cause = (name.value or b"").decode() or status
            raise ConversionError(f"CUDA failed in {function}: {cause}.", "`trt-migrate doctor` shows the GPU's state.")

    def get(self, function: str, *arguments: Any, kind: Any = c_void_p) -> Any:
        """Call a function that puts its result into its first argument."""
        result = kind()
        self.call(function, byref(result), *arguments)
        return result.value

    def release(self, function: str, handle: int) -> None:
        """Free a resource. After an earlier error that fails too, and must not hide that error."""
        with _capturing:
            getattr(self._driver, function)(c_void_p(handle))

    def uuids(self) -> List[str]:
        """Identify every visible GPU, in order."""
        found = [ctypes.create_string_buffer(16) for _ in range(self.get("cuDeviceGetCount", kind=c_int))]
        for index, uuid in enumerate(found):
            self.call("cuDeviceGetUuid", uuid, self.get("cuDeviceGet", index, kind=c_int))
        return [uuid.raw.hex() for uuid in found]

    @contextmanager
    def context(self) -> Iterator[None]:
        """Use the context that PyTorch, CuPy and TensorRT share, from whichever thread calls."""
        self._context = self._context or self.get("cuDevicePrimaryCtxRetain", self._device)
        self.call("cuCtxPushCurrent_v2", c_void_p(self._context))
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def free_memory(self) -> int:
        return int(self.get("cuMemGetInfo_v2", byref(c_size_t()), kind=c_size_t))

    def holds(self, address: int) -> bool:
        with suppress(ConversionError):
            return bool(self.get("cuPointerGetAttribute", POINTER_DEVICE, c_void_p(address), kind=c_int) == 0)
        return False

    def wait(self, stream: Optional[int] = None) -> None:
        """Wait for one stream, or for all."""
        if stream:
            return self.call("cuStreamSynchronize", c_void_p(stream))
        with _capturing:
            self.call("cuCtxSynchronize")


def find_gpu() -> Optional[Gpu]:
    try:
        return Gpu(ctypes.CDLL("libcuda.so.1"))
    except (OSError, ConversionError):
        return None


class Buffer:
    """Device memory, and on demand pinned host memory of the same size."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu, self.size, self._host = gpu, max(size, 1), 0
        self.device: int = gpu.get("cuMemAlloc_v2", c_size_t(self.size))

    @property
    def host(self) -> int:
        self._host = self._host or self._gpu.get("cuMemAllocHost_v2", c_size_t(self.size))
        return self._host

    def view(self, shape: Tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.ndarray(shape, dtype, memoryview((ctypes.c_byte * self.size).from_address(self.host)))

    def free(self) -> None:
        self._gpu.release("cuMemFree_v2", self.device)
        if self._host:
            self._gpu.release("cuMemFreeHost", self._host)


class Stream:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.handle: int = gpu.get("cuStreamCreate", NON_BLOCKING)
        self._pointer = c_void_p(self.handle)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self._gpu.call("cuMemcpyAsync", c_void_p(target), c_void_p(source), c_size_t(size), self._pointer)

    def fill(self, buffer: Buffer, byte: int) -> None:
        self._gpu.call("cuMemsetD8Async", c_void_p(buffer.device), byte, c_size_t(buffer.size), self._pointer)

    def wait(self) -> None:
        self._gpu.wait(self.handle)

    def record(self, enqueue: Callable[[], bool]) -> Optional[int]:
        """Record work as a CUDA graph. A loop that asks the GPU when to stop cannot be recorded, and gives None."""
        graph = c_void_p()
        with _capturing, suppress(ConversionError):
            self._gpu.call("cuStreamBeginCapture_v2", self._pointer, THREAD_LOCAL_CAPTURE)
            try:
                enqueued = enqueue()
            finally:
                self._gpu.call("cuStreamEndCapture", self._pointer, byref(graph))
            try:
                return self._gpu.get("cuGraphInstantiate_v2", graph, None, None, c_size_t(0)) if enqueued else None
            finally:
                self._gpu.call("cuGraphDestroy", graph)
        return None

    def replay(self, graph: int) -> None:
        self._gpu.call("cuGraphLaunch", c_void_p(graph), self._pointer)

    def time(self, launch: Callable[[], None], count: int) -> List[float]:
        """Return the milliseconds of `count` launches. They are queued, so the GPU never waits for the CPU."""
        events = [c_void_p(self._gpu.get("cuEventCreate", 0)) for _ in range(count + 1)]
        try:
            for event in events:
                launch()
                self._gpu.call("cuEventRecord", event, self._pointer)
            self.wait()
            return [self._gpu.get("cuEventElapsedTime", *pair, kind=c_float) for pair in zip(events, events[1:])]
        finally:
            for event in events:
                self._gpu.release("cuEventDestroy_v2", event.value or 0)

    def close(self) -> None:
        self._gpu.release("cuStreamDestroy_v2", self.handle)


class DeviceArray:
    """An output on the GPU. `torch.as_tensor(a, device="cuda")` and `cupy.asarray(a)` take it without a copy."""

    def __init__(self, address: int, shape: Tuple[int, ...], dtype: np.dtype, owner: object) -> None:
        self.shape, self.dtype, self._owner = shape, dtype, owner
        self.__cuda_array_interface__ = {"shape": shape, "typestr": dtype.str, "data": (address, False), "version": 3}
