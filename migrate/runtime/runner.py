"""One loaded engine with its buffers, stream, state and CUDA graphs. Callers hold the GPU's context."""

from contextlib import closing, contextmanager, suppress
from typing import Dict, Iterator, Mapping, Optional, Sequence, Tuple

import numpy as np

from migrate.errors import ConversionError, InputError
from migrate.runtime.backends.interface import Backend, Profile, Shape
from migrate.runtime.cuda import Buffer, Stream
from migrate.validation.arrays import Tensors

MOST_GRAPHS = 32


class Runner:
    def __init__(self, backend: Backend, plan: bytes) -> None:
        self.gpu, self._errors = backend.require_gpu(), backend.errors
        self.context = backend.load(plan)
        self.inputs, self.outputs, self.dtypes = self.context.inputs, self.context.outputs, self.context.dtypes
        self.stream, self.scratch = Stream(self.gpu), Buffer(self.gpu, self.context.scratch_size)
        self.shapes: Dict[str, Shape] = {}
        self.buffers: Dict[str, Buffer] = {}
        self.use_graphs = True
        self._addresses: Dict[str, int] = {}
        self._graphs: Dict[Tuple[int, ...], int] = {}
        self._last: Optional[Tuple[int, ...]] = None

    def bind(self, shapes: Mapping[str, Shape], addresses: Mapping[str, int]) -> None:
        """Set the inputs' shapes. Tensors without an address here use the runner's own buffers."""
        if any(self.shapes.get(name) != shape for name, shape in shapes.items()):
            self._resize(shapes)
        own = {name: b.host if name in self.context.on_host else b.device for name, b in self.buffers.items()}
        self._addresses = {name: addresses.get(name) or own[name] for name in self.dtypes}

    def _resize(self, shapes: Mapping[str, Shape]) -> None:
        profile = _fitting_profile(self.context.profiles, shapes)
        self.shapes, self._last = {}, None
        self._drop_graphs()  # A graph depends on the state that the context holds for the current shapes.
        self._errors.clear()
        found = self.context.resize(profile, shapes, self.scratch.device, self.stream.handle)
        if self._errors or any(-1 in shape for shape in found.values()):
            given = ", ".join(f"{name}={list(shape)}" for name, shape in shapes.items())
            raise InputError(f"the engine cannot work out its outputs' shapes for {given}.", *self._errors[:1])
        self.shapes = {**shapes, **found}
        for name in self.dtypes:
            if name not in self.buffers or self.buffers[name].size < self.nbytes(name):
                if name in self.buffers:
                    self.buffers.pop(name).free()
                self.buffers[name] = Buffer(self.gpu, self.nbytes(name))

    def nbytes(self, name: str) -> int:
        return int(np.prod(self.shapes[name])) * self.dtypes[name].itemsize

    def upload(self, name: str, array: np.ndarray) -> None:
        buffer = self.buffers[name]
        np.copyto(buffer.view(array.shape, self.dtypes[name]), array, casting="unsafe")
        if name not in self.context.on_host:
            self.stream.copy(buffer.device, buffer.host, self.nbytes(name))

    def download(self, names: Sequence[str]) -> Tensors:
        for name in set(names) - self.context.on_host:
            self.stream.copy(self.buffers[name].host, self.buffers[name].device, self.nbytes(name))
        self.stream.wait()
        return {name: self.buffers[name].view(self.shapes[name], self.dtypes[name]).copy() for name in names}

    def carry(self, state: Sequence[str]) -> None:
        """Hand each output NAME_next to the input NAME, without leaving the GPU where both are alike."""
        for name, following in ((name, f"{name}_next") for name in state):
            if self.dtypes[name] != self.dtypes[following] or {name, following} & self.context.on_host:
                self.upload(name, self.download([following])[following])
            else:
                self.stream.copy(self.buffers[name].device, self.buffers[following].device, self.nbytes(name))

    def run(self, feed: Mapping[str, np.ndarray], poison: Optional[int] = None) -> Tensors:
        """Run once. Inputs that are left out keep their values. `poison` first fills outputs and scratch memory."""
        self.bind({name: feed[name].shape if name in feed else self.shapes[name] for name in self.inputs}, {})
        for name in (name for name in self.inputs if name in feed):
            self.upload(name, feed[name])
        if poison is not None:
            for buffer in (self.scratch, *(self.buffers[name] for name in self.outputs)):
                self.stream.fill(buffer, poison)
        self.launch()
        return self.download(self.outputs)

    def launch(self) -> None:
        """Start one inference. The second in a row with the same shapes and addresses is recorded as a CUDA graph."""
        key = tuple(self._addresses.values())
        if self.use_graphs and key == self._last and key not in self._graphs:
            self._record(key)
        self._last = key
        if self.use_graphs and key in self._graphs:
            self.stream.replay(self._graphs[key])
        elif not self._enqueue():
            raise ConversionError("the engine failed to run.", *self._errors[-2:])

    def _enqueue(self) -> bool:
        return self.context.enqueue(self._addresses, self.stream.handle)

    def _record(self, key: Tuple[int, ...]) -> None:
        if len(self._graphs) >= MOST_GRAPHS:
            self._drop_graphs()
        graph = self.stream.record(self._enqueue) if self.context.can_record(self.stream.handle) else None
        if graph is None:
            self.use_graphs = False
        else:
            self._graphs[key] = graph

    def _drop_graphs(self) -> None:
        with suppress(ConversionError):
            self.stream.wait()
        while self._graphs:
            self.gpu.release("cuGraphExecDestroy", self._graphs.popitem()[1])

    def close(self) -> None:
        self._drop_graphs()
        self.context.close()
        for buffer in (self.scratch, *self.buffers.values()):
            buffer.free()
        self.stream.close()


@contextmanager
def loaded(backend: Backend, plan: bytes) -> Iterator[Runner]:
    with backend.require_gpu().context(), closing(Runner(backend, plan)) as runner:
        yield runner


def _fitting_profile(profiles: Sequence[Profile], shapes: Mapping[str, Shape]) -> int:
    def holds(profile: Profile, name: str) -> bool:
        (low, high), shape = profile[name], shapes[name]
        return len(shape) == len(low) and all(a <= size <= b for a, size, b in zip(low, shape, high))

    for index, profile in enumerate(profiles):
        if all(holds(profile, name) for name in shapes):
            return index
    name = min(shapes, key=lambda name: sum(holds(profile, name) for profile in profiles))
    ranges = [profile[name] for profile in profiles]
    takes = ", or ".join(f"{list(low)}" + f" to {list(high)}" * (low != high) for low, high in ranges)
    raise InputError(
        f"input {name!r} has shape {list(shapes[name])}, and the engine takes {takes}.",
        "Reshape the data, or convert again with a range:  --input NAME=MIN..MAX",
    )
