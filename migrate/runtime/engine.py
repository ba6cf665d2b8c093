"""`migrate.Engine`: run a bundle from NumPy arrays or from arrays that are already on the GPU."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from migrate.bundle.folder import Bundle
from migrate.errors import InputError, suggest
from migrate.runtime import cuda
from migrate.runtime.runner import Runner
from migrate.validation.compare import trimmed


class Engine:
    """A bundle's engine, loaded on the first GPU.

    Names that are not Python identifiers go in a mapping: `engine({"net/input": x})`. Calls from several threads take
    turns.
    """

    def __init__(self, bundle: str | os.PathLike[str]) -> None:
        opened = Bundle.open(bundle)
        if opened.report.failed:
            raise InputError(f"{opened.path} is the record of a failed run, and its engine is not to be trusted.")
        if not opened.engine_path.is_file():
            raise InputError(f"{opened.path} has no engine.", f"Build it:  trt-migrate build {opened.path}")
        self.inputs = {spec.name: spec for spec in opened.report.inputs}
        self.outputs = {spec.name: spec for spec in opened.report.outputs}
        self._original = [spec.name for spec in opened.report.outputs if spec.source]
        with cuda.context():
            self._runner = Runner(opened.engine_path.read_bytes())
        self._lock = threading.Lock()
        self._release = weakref.finalize(self, _release, self._runner)

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, np.ndarray]:
        """Run once and return NumPy arrays. An output whose size depends on the data comes without its padding."""
        with self._lock, cuda.context():
            self._start({**(inputs or {}), **named})
            results = self._runner.download()
        return {name: trimmed(results, name, self._original) for name in results}

    def on_device(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, cuda.DeviceArray]:
        """Run once and leave the outputs on the GPU, padded. They are valid until the next call or `close`."""
        runner = self._runner
        with self._lock, cuda.context():
            self._start({**(inputs or {}), **named})
            for name in runner.on_host.intersection(runner.outputs):
                runner.wait()
                cuda.call("cuMemcpyHtoD", runner.buffers[name].device, runner.buffers[name].host, runner.nbytes(name))
            runner.wait()
            return {
                n: cuda.DeviceArray(runner.buffers[n].device, runner.shapes[n], runner.dtypes[n], self)
                for n in runner.outputs
            }

    def _start(self, given: dict[str, Any]) -> None:
        if not self._release.alive:
            raise InputError("the engine is closed.")
        runner = self._runner
        feed = {name if name in runner.inputs else name.removesuffix(":0"): value for name, value in given.items()}
        takes = f"The engine takes {', '.join(map(repr, runner.inputs))}."
        for name in feed.keys() - set(runner.inputs):
            raise InputError(f"the engine has no input {name!r}.", suggest(name, runner.inputs), takes)
        for name in set(runner.inputs) - feed.keys():
            raise InputError(f"input {name!r} is missing.", takes)
        faces = {
            name: face for name, value in feed.items() if (face := getattr(value, "__cuda_array_interface__", None))
        }
        arrays = {
            name: _host_array(name, value, runner.dtypes[name]) for name, value in feed.items() if name not in faces
        }
        addresses = {name: _device_address(name, face, runner.dtypes[name]) for name, face in faces.items()}
        runner.bind({n: arrays[n].shape if n in arrays else tuple(faces[n]["shape"]) for n in runner.inputs}, addresses)
        for stream in {face.get("stream") for face in faces.values()}:
            # PyTorch names no stream, so the whole device has to finish writing the array.
            cuda.call("cuStreamSynchronize", stream) if stream else cuda.call("cuCtxSynchronize")
        for name, array in arrays.items():
            runner.upload(name, array)
        runner.launch()

    def close(self) -> None:
        with self._lock:
            self._release()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _release(runner: Runner) -> None:
    with cuda.context():
        runner.close()


def _host_array(name: str, value: Any, dtype: np.dtype[Any]) -> np.ndarray:
    array = np.asarray(value)
    kinds_agree = array.dtype.kind in {"f": "f", "b": "b"}.get(dtype.kind, "iu")
    if not kinds_agree or (
        dtype.kind != "f" and array.dtype != dtype and not np.array_equal(array.astype(dtype), array)
    ):
        raise InputError(f"input {name!r} is {array.dtype}, and the engine takes {dtype}.", "Convert it with astype().")
    return array


def _device_address(name: str, face: Mapping[str, Any], dtype: np.dtype[Any]) -> int:
    shape, strides = face["shape"], face.get("strides")
    if np.dtype(face["typestr"]) != dtype:
        raise InputError(f"input {name!r} is {np.dtype(face['typestr'])} on the GPU, and the engine takes {dtype}.")
    dense = [int(np.prod(shape[axis + 1 :])) * dtype.itemsize for axis in range(len(shape))]
    if strides and any(size > 1 and a != b for size, a, b in zip(shape, strides, dense, strict=True)):
        raise InputError(f"input {name!r} is not contiguous.", "Pass a contiguous copy.")
    if face["data"][0] % 256:
        raise InputError(
            f"input {name!r} does not start at a multiple of 256 bytes, as TensorRT needs.", "Pass a copy."
        )
    return int(face["data"][0])
