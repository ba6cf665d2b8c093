"""Old inference code on named tensors. A binding is a tensor's name or its position.

A UFF engine left the batch out of its shapes and took its size at each run. For an engine that trt-migrate made,
`sample_shape`, `largest_batch`, `run` and `enqueue` keep that meaning. Any other engine had its batch axis all along.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from migrate.errors import ConversionError, InputError, suggest
from migrate.runtime.backends.common import NETWORK_NAME

Binding = int | str


def _engine(holder: Any) -> Any:
    return getattr(holder, "engine", holder)


def _names(engine: Any) -> list[str]:
    return [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]


def _name(holder: Any, binding: Binding) -> str:
    names = _names(_engine(holder))
    if not isinstance(binding, str) and 0 <= operator.index(binding) < len(names):
        return names[binding]
    if binding not in names:
        raise InputError(f"the engine has no binding {binding!r}.", suggest(str(binding), names), f"It has {names}.")
    return str(binding)


def _inputs(engine: Any) -> list[str]:
    return [name for name in _names(engine) if engine.get_tensor_mode(name).name == "INPUT"]


def tensor_index(engine: Any, name: str) -> int:
    """Return a tensor's position among the bindings, or -1."""
    return names.index(name) if name in (names := _names(engine)) else -1


def is_input(engine: Any, binding: Binding) -> bool:
    return _name(engine, binding) in _inputs(engine)


def tensor_dtype(engine: Any, binding: Binding) -> Any:
    return engine.get_tensor_dtype(_name(engine, binding))


def tensor_shape(holder: Any, binding: Binding) -> Any:
    """Return the shape that an engine or a context has for a tensor."""
    return holder.get_tensor_shape(_name(holder, binding))


def _batch_axis(engine: Any) -> int | None:
    """Return the first size of the first input of an engine that trt-migrate made."""
    shapes = [tuple(engine.get_tensor_shape(name)) for name in _inputs(engine)]
    return shapes[0][0] if engine.name == NETWORK_NAME and shapes and shapes[0] else None


def hides_batch(engine: Any) -> bool:
    """Tell whether `sample_shape` leaves the batch out. A fixed batch above 1 stays in: each run fills all of it."""
    return _batch_axis(engine) in (-1, 1)


def sample_shape(holder: Any, binding: Binding) -> Any:
    """Return a tensor's shape without the batch axis that the migration has added."""
    engine, shape = _engine(holder), tensor_shape(holder, binding)
    is_batched = hides_batch(engine) and tuple(tensor_shape(engine, binding))[:1] == (_batch_axis(engine),)
    return type(shape)(tuple(shape)[1:]) if is_batched else shape


def largest_batch(engine: Any) -> int:
    """Return how many times the `sample_shape` a buffer must hold."""
    return int(engine.get_tensor_profile_shape(_inputs(engine)[0], 0)[2][0]) if _batch_axis(engine) == -1 else 1


def set_input_shape(context: Any, binding: Binding, shape: Sequence[int]) -> bool:
    return bool(context.set_input_shape(_name(context, binding), shape))


def run(context: Any, batch_size: int = 1, bindings: Sequence[int] = ()) -> bool:
    """Run on the first `batch_size` samples of the buffers, and wait."""
    _set_batch(context, batch_size)
    return _succeeded(context.execute_v2(_addresses(context, bindings)))


def enqueue(
    context: Any, batch_size: int = 1, bindings: Sequence[int] = (), stream_handle: int = 0, input_consumed: Any = None
) -> bool:
    """Start a run on the first `batch_size` samples of the buffers."""
    _set_batch(context, batch_size)
    return enqueue_v2(context, bindings, stream_handle, input_consumed)


def enqueue_v2(context: Any, bindings: Sequence[int], stream_handle: int, input_consumed: Any = None) -> bool:
    """Start a run with the shapes that are set."""
    for name, address in zip(_names(context.engine), _addresses(context, bindings), strict=True):
        _succeeded(context.set_tensor_address(name, address))
    if input_consumed is not None:
        context.set_input_consumed_event(input_consumed)
    return _succeeded(context.execute_async_v3(stream_handle))


def _addresses(context: Any, bindings: Sequence[int]) -> list[int]:
    if len(bindings) != len(names := _names(context.engine)):
        raise InputError(f"there are {len(bindings)} bindings for the tensors {names}.", "Give each one a buffer.")
    return [int(address) for address in bindings]


def _set_batch(context: Any, size: int) -> None:
    if (axis := _batch_axis(engine := context.engine)) is None:
        return
    if not 1 <= size <= (largest := max(axis, largest_batch(engine))):
        raise InputError(
            f"the batch is {size}, and the engine takes 1 to {largest}.", "Build it with a larger max_batch_size."
        )
    shapes = {name: tuple(engine.get_tensor_shape(name)) for name in _names(engine)}
    ranged = [name for name, shape in shapes.items() if shape[:1] == (-1,)]
    for name in (name for name in _inputs(engine) if name in ranged):
        _succeeded(context.set_input_shape(name, (size, *tuple(context.get_tensor_shape(name))[1:])))
    for name in ranged:
        if (shape := tuple(context.get_tensor_shape(name)))[0] != size:
            raise InputError(
                f"the first axis of {name!r} is not the batch: it is {list(shape)} for {size} samples.",
                "Its buffer may be too small. Convert with a fixed batch, or use migrate.Engine.",
            )


def _succeeded(result: bool) -> bool:
    """Old scripts seldom read the result, and would go on with the outputs of the run before."""
    if not result:
        raise ConversionError("the engine failed to run.", "TensorRT's log, above, has the cause.")
    return True
