"""The UFF parser of TensorRT 8, and the engines with an implicit batch that it makes."""

from typing import Any, Dict, Iterator, Mapping, Optional, Tuple

from migrate.errors import InputError
from migrate.runtime.backends.common import TensorRTContext, numpy_type
from migrate.runtime.backends.interface import Shape, UffRequest, plain_shape

FLATTEN_CONCAT_FIELDS = {b"axis": 1, b"ignoreBatch": 0}
"""The plugin once had these defaults, so old files lack the fields. TensorRT 8.5 aborts without them."""


def parse(trt: Any, network: Any, request: UffRequest) -> Optional[Any]:
    """Fill the network and return the parser, which holds the weights. Return None if it refuses the file."""
    parser = trt.UffParser()
    for name, shape in request.inputs.items():
        parser.register_input(name, trt.Dims(shape), getattr(trt.UffInputOrder, request.order))
    for name in request.outputs:
        parser.register_output(name)
    return parser if parser.parse_buffer(request.content, network) else None


class ImplicitBatchContext(TensorRTContext):
    """Its bindings have no batch axis. The shapes that it takes and returns have one, as in any other context."""

    def __init__(self, trt: Any, engine: Any, context: Any) -> None:
        super().__init__(trt, engine, context)
        slots = {engine.get_binding_name(slot): slot for slot in range(engine.num_bindings)}
        self._shapes = {name: plain_shape(engine.get_binding_shape(slot)) for name, slot in slots.items()}
        self.inputs = [name for name, slot in slots.items() if engine.binding_is_input(slot)]
        self.outputs = [name for name in slots if name not in self.inputs]
        self.dtypes = {name: numpy_type(engine.get_binding_dtype(slot)) for name, slot in slots.items()}
        self.on_host, self.scratch_size, self._batch = set(), engine.device_memory_size, 1
        self.profiles = [{n: ((1, *self._shapes[n]), (engine.max_batch_size, *self._shapes[n])) for n in self.inputs}]

    def resize(self, profile: int, shapes: Mapping[str, Shape], scratch: int, stream: int) -> Dict[str, Shape]:
        self._batch = min(shape[0] for shape in shapes.values())
        self._context.device_memory = scratch
        return {name: (self._batch, *self._shapes[name]) for name in self.outputs}

    def enqueue(self, addresses: Mapping[str, int], stream: int) -> bool:
        return bool(self._context.execute_async(self._batch, [addresses[name] for name in self._shapes], stream))


def with_plugin_defaults(content: bytes) -> bytes:
    """Return the file with the fields that FlattenConcat_TRT now demands. A board may have no protobuf package."""

    def graph(message: bytes) -> bytes:
        return b"".join(_field(2, node(value)) if number == 2 else whole for number, value, whole in _fields(message))

    def node(message: bytes) -> bytes:
        fields = [(number, value) for number, value, _ in _fields(message)]
        if (3, b"_FlattenConcat_TRT") not in fields:
            return message
        keys = {key.partition(b"_u_")[0] for number, entry in fields if number == 4 for _, key, _ in _fields(entry)}
        for key in sorted(FLATTEN_CONCAT_FIELDS.keys() - keys):
            integer = bytes([7 << 3, FLATTEN_CONCAT_FIELDS[key]])
            message += _field(4, _field(1, key + b"_u_int") + _field(2, integer))
        return message

    parts = list(_fields(content))
    if not any(number == 4 for number, _, _ in parts):
        raise _not_uff()
    return b"".join(_field(4, graph(value)) if number == 4 else whole for number, value, whole in parts)


def _not_uff() -> InputError:
    return InputError("--against needs a whole, binary .uff file.", "Name the file that the old engine was built from.")


def _fields(message: bytes) -> Iterator[Tuple[int, bytes, bytes]]:
    """Yield the number, the payload and the whole encoding of each field. These messages hold no floats."""
    end = 0
    while end < len(message):
        start = end
        tag, end = _varint(message, end)
        size, first = _varint(message, end)
        end = first + size * (tag & 7 == 2)
        if tag & 7 not in (0, 2) or end > len(message):
            raise _not_uff()
        yield tag >> 3, message[first:end], message[start:end]


def _varint(message: bytes, start: int) -> Tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise _not_uff()


def _field(number: int, payload: bytes) -> bytes:
    head, size = [number << 3 | 2], len(payload)
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + payload
