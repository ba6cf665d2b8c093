import numpy as np

from migrate.frontends.tensorflow.library import tf
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import INTEGERS, NUMBERS, draws


@draws("HashTable HashTableV2 LookupTableFind LookupTableFindV2 LookupTableSize LookupTableSizeV2")
def table(c, op):
    version = "V2" * op.endswith("V2")
    key_type, value_type = c.pick(("int64", "int64"), ("int32", "int32"), ("int64", "float32"))
    keys = (c.rng.permutation(12)[: c.integer(1, 9)] - 3).astype(key_type)
    handle = raw(f"HashTable{version}", key_dtype=key_type, value_dtype=value_type)
    raw(f"InitializeTable{version}", handle, keys, c.array(keys.shape, value_type, 0, 99))
    found = raw(f"LookupTableFind{version}", handle, c.tensor(c.shape(), key_type, -4, 9), tf.constant(-1, value_type))
    return found, raw(f"LookupTableSize{version}", handle)


@draws("LowerBound UpperBound")
def search(c, op):
    rows, dtype = c.size(), c.pick(*NUMBERS)
    ordered = c.operand([rows, c.size(1, 9)], dtype, coarse=True, then=np.sort)
    return raw(op, ordered, c.tensor([rows, c.size()], dtype, -4, 4, True), out_type=c.pick(*INTEGERS))


@draws("Bucketize")
def buckets(c, op):
    edges = np.sort(c.array([c.integer(1, 6)], coarse=True)).tolist()
    return raw(op, c.tensor(c.shape(), c.pick(*NUMBERS), coarse=True), boundaries=edges)
