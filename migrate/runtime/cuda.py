"""The little of CUDA's driver API that running an engine needs."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from migrate.errors import ConversionError


@functools.cache
def driver() -> Any:
    from cuda.bindings import driver as module

    return module


def call(name: str, *args: Any) -> Any:
    status, *results = getattr(driver(), name)(*args)
    if int(status):
        raise ConversionError(
            f"CUDA failed in {name}: {status.name}.", "`trt-migrate doctor` shows the GPU and its driver."
        )
    return results[0] if len(results) == 1 else results


@functools.cache
def gpu_name() -> str | None:
    """The first visible GPU, or None if there is none that CUDA can use."""
    try:
        call("cuInit", 0)
        return str(call("cuDeviceGetName", 128, call("cuDeviceGet", 0)).split(b"\0")[0].decode())
    except Exception:  # A missing driver shows as one of several types, depending on the bindings' version.
        return None


@functools.cache
def _primary_context() -> Any:
    if gpu_name() is None:
        raise ConversionError(
            "there is no GPU here to run the engine on.", "`trt-migrate doctor` says what is missing."
        )
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0))


@contextmanager
def context() -> Iterator[None]:
    """Use the context that PyTorch, CuPy and TensorRT share, from whichever thread calls."""
    call("cuCtxPushCurrent", _primary_context())
    try:
        yield
    finally:
        driver().cuCtxPopCurrent()


class Buffer:
    """Device memory, and on demand pinned host memory of the same size."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 1)
        self.device = int(call("cuMemAlloc", self.size))
        self._host = 0

    @property
    def host(self) -> int:
        self._host = self._host or int(call("cuMemAllocHost", self.size))
        return self._host

    def view(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        memory = (ctypes.c_byte * self.size).from_address(self.host)
        return np.frombuffer(memoryview(memory), dtype, int(np.prod(shape))).reshape(shape)

    def free(self) -> None:
        driver().cuMemFree(self.device)
        if self._host:
            driver().cuMemFreeHost(self._host)


class DeviceArray:
    """An output on the GPU. `torch.as_tensor(a, device="cuda")` and `cupy.asarray(a)` take it without a copy."""

    def __init__(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object) -> None:
        self.shape, self.dtype, self._owner = shape, dtype, owner
        self.__cuda_array_interface__ = {"shape": shape, "typestr": dtype.str, "data": (address, False), "version": 3}
