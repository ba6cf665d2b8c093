"""The calls of `pycuda.driver` with which scripts feed an engine, for machines without PyCUDA."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
import weakref
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np

from migrate.errors import ConversionError, InputError
from migrate.runtime.cuda import Gpu, find_gpu

host_alloc_flags = SimpleNamespace(PORTABLE=1, DEVICEMAP=2, WRITECOMBINED=4)
_thread = threading.local()


@functools.cache
def _gpu() -> Gpu:
    if (found := find_gpu()) is None:
        raise ConversionError("there is no GPU here to run an engine on.", "`trt-migrate doctor` says why.")
    return found


def _freed_with(holder: object, function: str, handle: int) -> weakref.finalize[Any, Any]:
    """The process's end frees everything, and the driver may be gone by then."""
    release = weakref.finalize(holder, _gpu().release, function, handle)
    release.atexit = False
    return release


def init(flags: int = 0) -> None:
    _gpu()


class Device:
    def __init__(self, number: int) -> None:
        self._handle = _gpu().get("cuDeviceGet", number, kind=c_int)

    @staticmethod
    def count() -> int:
        return int(_gpu().get("cuDeviceGetCount", kind=c_int))

    def name(self) -> str:
        _gpu().call("cuDeviceGetName", text := ctypes.create_string_buffer(128), 128, self._handle)
        return text.value.decode()

    def retain_primary_context(self) -> Context:
        return Context(_gpu().get("cuDevicePrimaryCtxRetain", self._handle))

    def make_context(self, flags: int = 0) -> Context:
        """Make the GPU's shared context current. PyCUDA would create another."""
        (context := self.retain_primary_context()).push()
        return context


class Context:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def push(self) -> None:
        _gpu().call("cuCtxPushCurrent_v2", c_void_p(self.handle))
        vars(_thread).setdefault("contexts", []).append(self)

    @staticmethod
    def pop() -> None:
        _gpu().get("cuCtxPopCurrent_v2")
        del getattr(_thread, "contexts", [])[-1:]

    def detach(self) -> None:
        if Context.get_current() is self:
            self.pop()

    @staticmethod
    def get_current() -> Context | None:
        return next(reversed(getattr(_thread, "contexts", [])), None)

    @staticmethod
    def synchronize() -> None:
        _gpu().wait()


class Stream:
    def __init__(self, flags: int = 0) -> None:
        self.handle: int = _gpu().get("cuStreamCreate", flags)
        _freed_with(self, "cuStreamDestroy_v2", self.handle)

    def synchronize(self) -> None:
        _gpu().wait(self.handle)


def _stream(stream: Stream | None) -> c_void_p:
    return c_void_p(None if stream is None else stream.handle)


class Event:
    def __init__(self, flags: int = 0) -> None:
        self._handle = c_void_p(handle := _gpu().get("cuEventCreate", flags))
        _freed_with(self, "cuEventDestroy_v2", handle)

    def record(self, stream: Stream | None = None) -> Event:
        _gpu().call("cuEventRecord", self._handle, _stream(stream))
        return self

    def synchronize(self) -> Event:
        _gpu().call("cuEventSynchronize", self._handle)
        return self

    def time_till(self, end: Event) -> float:
        return float(_gpu().get("cuEventElapsedTime", self._handle, end._handle, kind=c_float))

    def time_since(self, start: Event) -> float:
        return start.time_till(self)


class DeviceAllocation:
    def __init__(self, size: int) -> None:
        self.size, self._address = size, _gpu().get("cuMemAlloc_v2", c_size_t(size))
        self.free = _freed_with(self, "cuMemFree_v2", self._address)

    def __index__(self) -> int:
        return int(self._address)


def mem_alloc(nbytes: int) -> DeviceAllocation:
    return DeviceAllocation(int(nbytes))


def mem_get_info() -> tuple[int, int]:
    return int(_gpu().get("cuMemGetInfo_v2", byref(total := c_size_t()), kind=c_size_t)), total.value


def pagelocked_empty(shape: Any, dtype: Any, order: Any = "C", mem_flags: int = 0) -> np.ndarray:
    sizes = tuple(map(int, shape)) if hasattr(shape, "__len__") else (int(shape),)
    if min(sizes, default=0) < 0:
        raise InputError(f"a buffer cannot have the shape {list(sizes)}.", "Set the engine's open sizes first.")
    size = max(math.prod(sizes) * np.dtype(dtype).itemsize, 1)
    block = (ctypes.c_byte * size).from_address(address := _gpu().get("cuMemAllocHost_v2", c_size_t(size)))
    _freed_with(block, "cuMemFreeHost", address)
    return np.ndarray(sizes, dtype, memoryview(block), order=order)


def pagelocked_zeros(shape: Any, dtype: Any, order: Any = "C", mem_flags: int = 0) -> np.ndarray:
    (array := pagelocked_empty(shape, dtype, order)).fill(0)
    return array


def _copy(device: Any, host: Any, to_host: bool, stream: Stream | None) -> None:
    array = np.asarray(memoryview(host))
    if not array.flags.forc or (to_host and not array.flags.writeable):
        raise InputError("the array is not contiguous, or cannot be written.", "Pass np.ascontiguousarray(array).")
    if array.nbytes > getattr(device, "size", array.nbytes):
        raise InputError(f"the array has {array.nbytes} bytes, and the buffer {device.size}.", "Check its type.")
    ends = c_void_p(array.ctypes.data), c_void_p(int(device))
    _gpu().call("cuMemcpyAsync", *(ends if to_host else ends[::-1]), c_size_t(array.nbytes), _stream(stream))


def memcpy_htod_async(dest: Any, src: Any, stream: Stream | None = None) -> None:
    _copy(dest, src, False, stream)


def memcpy_dtoh_async(dest: Any, src: Any, stream: Stream | None = None) -> None:
    _copy(src, dest, True, stream)


def memcpy_dtod_async(dest: Any, src: Any, size: int, stream: Stream | None = None) -> None:
    _gpu().call("cuMemcpyAsync", c_void_p(int(dest)), c_void_p(int(src)), c_size_t(size), _stream(stream))


def memcpy_htod(dest: Any, src: Any) -> None:
    memcpy_htod_async(dest, src)
    Context.synchronize()


def memcpy_dtoh(dest: Any, src: Any) -> None:
    memcpy_dtoh_async(dest, src)
    Context.synchronize()


def memcpy_dtod(dest: Any, src: Any, size: int) -> None:
    memcpy_dtod_async(dest, src, size)
    Context.synchronize()


def __getattr__(name: str) -> Any:
    raise AttributeError(f"trt-migrate's stand-in for pycuda.driver has no {name!r}. For that:  pip install pycuda")
