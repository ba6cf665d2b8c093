"""`migrate.Engine`: run a bundle from NumPy arrays or from arrays that are already on the GPU."""

import os
import threading
import weakref
from typing import Any, Dict, List, Mapping, Optional, Sequence, Union

import numpy as np

from migrate.bundle.folder import Bundle
from migrate.errors import InputError, suggest
from migrate.runtime.backends.installed import backend, plugin_libraries
from migrate.runtime.cuda import DeviceArray
from migrate.runtime.plugins import require_registered
from migrate.runtime.runner import Runner
from migrate.validation.arrays import Tensors
from migrate.validation.compare import trimmed


class Engine:
    """A bundle's engine, loaded on the first GPU. `plugins` are the libraries of its kept plugins.

    Names that are not Python identifiers go in a mapping: `engine({"net/input": x})`. Calls from several threads run
    one after another. A model's state stays on the GPU from call to call; feed it by name to set it and get NAME_next.
    """

    def __init__(self, bundle: Union[str, "os.PathLike[str]"], plugins: Sequence[str] = ()) -> None:
        opened = Bundle.open(bundle).usable()
        self.inputs = {spec.name: spec for spec in opened.report.inputs}
        self.outputs = {spec.name: spec for spec in opened.report.outputs}
        self._original = [spec.name for spec in opened.report.outputs if spec.source]
        self._first_state = opened.first_state()
        opened.engine_for("")  # A bundle without any engine is refused before TensorRT loads.
        require_registered(opened.report.plugins, plugin_libraries(plugins))
        found = backend()
        with found.require_gpu().context():
            self._runner = Runner(found, opened.engine_for(found.library).read_bytes())
        self._lock, self._is_reset, self._is_lent = threading.Lock(), True, False
        self._release = weakref.finalize(self, _release, self._runner)

    def __call__(self, __inputs: Optional[Mapping[str, Any]] = None, **named: Any) -> Tensors:
        """Run once and return NumPy arrays. An output whose size depends on the data comes without its padding."""
        with self._lock, self._runner.gpu.context():
            results = self._runner.download(self._start({**(__inputs or {}), **named}))
        return {name: trimmed(results, name, self._original) for name in results}

    def on_device(self, __inputs: Optional[Mapping[str, Any]] = None, **named: Any) -> Dict[str, DeviceArray]:
        """Run once and leave the outputs on the GPU, padded. They are valid until the next call or `close`."""
        runner = self._runner
        with self._lock, runner.gpu.context():
            names = self._start({**(__inputs or {}), **named})
            for name in runner.context.on_host.intersection(names):
                runner.stream.copy(runner.buffers[name].device, runner.buffers[name].host, runner.nbytes(name))
            runner.stream.wait()
            self._is_lent = True
            return {n: DeviceArray(runner.buffers[n].device, runner.shapes[n], runner.dtypes[n], self) for n in names}

    def reset(self) -> None:
        """Start the next call from the model's first state."""
        with self._lock:
            self._is_reset = True

    def _start(self, given: Dict[str, Any]) -> List[str]:
        """Start one inference, and return the outputs that the caller gets."""
        if not self._release.alive:
            raise InputError("the engine is closed.")
        runner, state = self._runner, self._first_state
        feed = {name[:-2] if name.endswith(":0") and name not in runner.inputs else name: given[name] for name in given}
        hidden = [f"{name}_next" for name in state if name not in feed]
        _check_names(feed, runner.inputs, state)
        feed = {**state, **feed} if self._is_reset else feed
        faces = {n: x.__cuda_array_interface__ for n, x in feed.items() if hasattr(x, "__cuda_array_interface__")}
        arrays = {name: _host_array(name, x, runner.dtypes[name]) for name, x in feed.items() if name not in faces}
        shapes = {name: array.shape for name, array in {**state, **arrays}.items()}
        shapes.update({name: tuple(face["shape"]) for name, face in faces.items()})
        runner.bind(shapes, {name: _device_address(name, face, runner) for name, face in faces.items()})
        # PyTorch names no stream, and any stream may still read the outputs of `on_device`. None waits for all.
        for stream in {None} if self._is_lent else {face.get("stream") for face in faces.values()}:
            runner.gpu.wait(stream)
        for name, array in arrays.items():
            runner.upload(name, array)
        runner.launch()
        runner.carry(list(state))
        self._is_reset = self._is_lent = False
        return [name for name in runner.outputs if name not in hidden]

    def close(self) -> None:
        with self._lock:
            self._release()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _release(runner: Runner) -> None:
    with runner.gpu.context():
        runner.close()


def _check_names(feed: Mapping[str, Any], inputs: Sequence[str], state: Tensors) -> None:
    takes = f"The engine takes {', '.join(repr(name) for name in inputs if name not in state)}."
    for name in feed.keys() - set(inputs):
        raise InputError(f"the engine has no input {name!r}.", suggest(name, inputs), takes)
    for name in set(inputs) - feed.keys() - state.keys():
        raise InputError(f"input {name!r} is missing.", takes)


def _host_array(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(value)
    kinds_agree = array.dtype.kind in {"f": "f", "b": "b"}.get(dtype.kind, "iu")
    if not kinds_agree or (
        dtype.kind != "f" and array.dtype != dtype and not np.array_equal(array.astype(dtype), array)
    ):
        raise InputError(f"input {name!r} is {array.dtype}, and the engine takes {dtype}.", "Convert it with astype().")
    return array


def _device_address(name: str, face: Mapping[str, Any], runner: Runner) -> int:
    shape, strides, address, dtype = face["shape"], face.get("strides"), int(face["data"][0]), runner.dtypes[name]
    if np.dtype(face["typestr"]) != dtype:
        raise InputError(f"input {name!r} is {np.dtype(face['typestr'])} on the GPU, and the engine takes {dtype}.")
    dense = [int(np.prod(shape[axis + 1 :])) * dtype.itemsize for axis in range(len(shape))]
    if strides and any(size > 1 and a != b for size, a, b in zip(shape, strides, dense)):
        raise InputError(f"input {name!r} is not contiguous.", "Pass a contiguous copy.")
    if address % 256:
        raise InputError(
            f"input {name!r} does not start at a multiple of 256 bytes, as TensorRT needs.", "Pass a copy."
        )
    if not runner.gpu.holds(address):
        raise InputError(f"input {name!r} is not on the engine's GPU, the first visible one.", "Move it there.")
    return address
