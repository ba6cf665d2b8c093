"""TensorArrays of TensorFlow 1 and TensorLists of TensorFlow 2. An array's contents travel with its flow tensor."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export.lists import TensorList
from migrate.frontends.tensorflow.export.registry import Op, carrier, lowers
from rewrites.ir.values import Size, Value, fixed_size, larger


def _size(value: Value) -> Size:
    return fixed_size(value.builder.scalar(value))


def _declared(shape: Value) -> list[Size] | None:
    return shape.items() if shape.rank else None


def _described(items: TensorList, shape: list[Any] | None) -> TensorList:
    """Give a list its elements' shape, if a reader knows it and the list does not."""
    is_whole = shape is not None and not any(isinstance(size, int) and size < 0 for size in shape)
    return replace(items, element=shape) if is_whole and items.is_blank else items


def _is_every_index(items: TensorList, indices: Value, size: Size) -> bool:
    if indices.const is not None:
        return isinstance(size, int) and indices.ints() == list(range(size))
    node = (cast.x if (cast := indices.made_by("Cast")) else indices).made_by("Range")
    whole = [0, items.b.dims(items.b.scalar(size))[0], 1]
    return node is not None and [items.b.dims(x)[0] for x in node.inputs] == whole


def _scatter(items: TensorList, indices: Value, values: Value) -> TensorList:
    if items.is_blank and (
        _is_every_index(items, indices, values.size(0)) or _is_every_index(items, indices, items.size)
    ):
        spare = items.size - values.fixed(0) if isinstance(items.size, int) and isinstance(values.shape[0], int) else 0
        return items.holding(values.pad_axis(0, 0, max(spare, 0)))
    for position, index in enumerate(indices.items()):
        items = items.write(items.b.scalar(index), values.gather(position))
    return items


def _gather(items: TensorList, indices: Value) -> Value:
    return items.stack() if _is_every_index(items, indices, items.size) else items.stack().gather(indices)


def lowers_lists(ops: str, limits: str = "") -> Any:
    return lowers(ops, limits, any_input=True, cheap=True)


@lowers_lists("TensorArrayV3", "An array that grows needs a fixed number of steps, or one write a step in order.")
def new_array(op: Op, size: Value) -> list[Any]:
    array = TensorList(op.b, carrier(op["dtype"]), _size(size), op["element_shape"], grows=op["dynamic_size"])
    return [op.b.constant(0), array]


@lowers_lists("TensorArrayWriteV3 TensorArrayScatterV3")
def array_write(op: Op, _: Any, index: Value, value: Value, array: TensorList) -> TensorList:
    return array.write(index, value) if op.type == "TensorArrayWriteV3" else _scatter(array, index, value)


@lowers_lists("TensorArrayReadV3")
def array_read(op: Op, _: Any, index: Value, array: TensorList) -> Value:
    return array.read(index)


@lowers_lists("TensorArrayGatherV3")
def array_gather(op: Op, _: Any, indices: Value, array: TensorList) -> Value:
    return _gather(_described(array, op["element_shape"]), indices)


@lowers_lists("TensorArrayConcatV3 TensorListConcat TensorListConcatV2", "The lengths are not converted.")
def list_concat(op: Op, *inputs: Any) -> Value:
    items = next(x for x in inputs if isinstance(x, TensorList))
    if isinstance(items.size, int) and items.dense is None and not items.writes:
        return items.b.concat(items.elements())
    stacked = items.stack()
    return stacked.reshape([-1, *stacked.sizes[2:]])


@lowers_lists("TensorArraySizeV3 TensorListLength")
def list_length(op: Op, *inputs: Any) -> Value:
    return op.b.scalar(inputs[-1].size).cast(np.int32)


@lowers_lists("TensorListReserve")
def reserve(op: Op, shape: Value, size: Value) -> TensorList:
    return TensorList(op.b, carrier(op["element_dtype"]), _size(size), _declared(shape))


@lowers_lists("EmptyTensorList")
def empty_list(op: Op, shape: Value, _: Value) -> TensorList:
    return TensorList(op.b, carrier(op["element_dtype"]), 0, _declared(shape), grows=True)


@lowers_lists("TensorListFromTensor")
def from_tensor(op: Op, values: Value, _: Value) -> TensorList:
    return TensorList(op.b, values.dtype, values.size(0), dense=values)


@lowers_lists("TensorListSetItem")
def set_item(op: Op, items: TensorList, index: Value, value: Value) -> TensorList:
    return (replace(items, grows=True) if op.get("resize_if_index_out_of_bounds") else items).write(index, value)


@lowers_lists("TensorListPushBack")
def push_back(op: Op, items: TensorList, value: Value) -> TensorList:
    return replace(items, grows=True).write(op.b.scalar(items.size), value)


@lowers_lists("TensorListGetItem")
def get_item(op: Op, items: TensorList, index: Value, shape: Value) -> Value:
    return _described(items, _declared(shape)).read(index)


@lowers_lists("TensorListStack")
def stack(op: Op, items: TensorList, shape: Value) -> Value:
    return _described(items, _declared(shape)).stack()


@lowers_lists("TensorListGather")
def list_gather(op: Op, items: TensorList, indices: Value, shape: Value) -> Value:
    return _gather(_described(items, _declared(shape)), indices)


@lowers_lists("TensorListScatterIntoExistingList")
def list_scatter(op: Op, items: TensorList, values: Value, indices: Value) -> TensorList:
    return _scatter(items, indices, values)


@lowers_lists("TensorListResize")
def resize_list(op: Op, items: TensorList, size: Value) -> TensorList:
    length, dense = _size(size), None if items.dense is None else items.dense.slice(0, 0, size)
    kept = {index: x for index, x in items.items.items() if not isinstance(length, int) or index < length}
    return replace(items, size=length, dense=dense, items=kept, grows=True)


@lowers_lists("TensorListScatter TensorListScatterV2")
def scatter_anew(op: Op, values: Value, indices: Value, shape: Value, size: Value | None = None) -> TensorList:
    length = 0 if size is None else larger(_size(size), 0)
    return _scatter(TensorList(op.b, values.dtype, length, _declared(shape), grows=True), indices, values)


@lowers_lists("TensorListPopBack")
def pop_back(op: Op, items: TensorList, shape: Value) -> list[Any]:
    last = op.b.scalar(items.size - 1)
    return [resize_list(op, items, last), get_item(op, items, last, shape)]


@lowers_lists("TensorListElementShape")
def element_shape(op: Op, items: TensorList) -> Value:
    return op.b.vector(items.element_sizes() if items.element is None else items.element).cast(op.dtype())


@lowers_lists("TensorArraySplitV3 TensorListSplit", "The number of pieces must be fixed.")
def split(op: Op, *inputs: Any) -> TensorList:
    values, lengths = inputs[1:3] if op.type.endswith("V3") else inputs[::2]
    pieces = values.split(lengths, 0)
    return TensorList(op.b, values.dtype, len(pieces), items=dict(enumerate(pieces)))
