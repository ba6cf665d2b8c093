"""Recommenders that make padded ids sparse or ragged. Negative ids are padding."""

from migrate.frontends.tensorflow.library import tf
from tests.frontends.architectures.catalogue import floats, integers, model
from tests.helpers import weights

TABLE = weights(9, 3)
IDS = integers(-4, 8, "B", 4, dtype="int64")


def sparse(ids, values=None):
    places = tf.where(ids >= 0)
    return tf.SparseTensor(places, tf.gather_nd(ids if values is None else values, places), tf.shape(ids, tf.int64))


def backwards(x):
    return tf.SparseTensor(x.indices[::-1], x.values[::-1], x.dense_shape)


@model(["sum", "mean", "sqrtn"], ids=IDS, shares=floats("B", 4))
def safe_lookup(combiner, ids, shares):
    table = tf.constant(TABLE)
    return [
        tf.nn.safe_embedding_lookup_sparse(table, sparse(ids), combiner=combiner),
        tf.nn.safe_embedding_lookup_sparse(table, sparse(ids), sparse(ids, shares), combiner, 3, max_norm=0.5),
    ]


@model(ids=integers(-4, 8, "B", "T", 2, dtype="int64"))
def lookup_of_sequences(ids):
    return tf.nn.safe_embedding_lookup_sparse(tf.constant(TABLE), sparse(ids))


@model(ids=IDS)
def sharded_lookup(ids):
    return tf.nn.safe_embedding_lookup_sparse([tf.constant(TABLE[:5]), tf.constant(TABLE[5:])], sparse(ids))


@model(["plain", "weighted"], ids=IDS, shares=floats("B", 4))
def unsafe_lookup(kind, ids, shares):
    ids = tf.concat([abs(ids[:, :1]), ids[:, 1:]], 1)
    given = sparse(ids, shares + 2) if kind == "weighted" else None
    return tf.nn.embedding_lookup_sparse(tf.constant(TABLE), sparse(ids), given, "mean"), shares


SPARSE = {
    "from dense": lambda ids: tf.nn.safe_embedding_lookup_sparse(tf.constant(TABLE), tf.sparse.from_dense(ids)),
    "indicator": lambda ids: tf.sparse.to_indicator(sparse(ids), 9),
    "one hot": lambda ids: tf.reduce_sum(tf.one_hot(tf.sparse.to_dense(sparse(ids), -1), 9), 1),
    "product": lambda ids: tf.sparse.sparse_dense_matmul(tf.cast(sparse(ids), tf.float32), weights(4, 2)),
    "reductions": lambda ids: [f(sparse(ids), 1) for f in (tf.sparse.reduce_sum, tf.sparse.reduce_max)],
    "transposed": lambda ids: tf.sparse.to_dense(tf.sparse.transpose(sparse(ids))),
    "joined": lambda ids: tf.sparse.to_dense(tf.sparse.concat(1, [sparse(ids), sparse(3 - ids)])),
    "sliced": lambda ids: tf.sparse.to_dense(tf.sparse.slice(sparse(ids), [0, 1], [2, 2])),
    "scaled": lambda ids: (tf.cast(sparse(ids), tf.float32) * weights(4)).values,
    "divided": lambda ids: [
        (tf.cast(sparse(ids), tf.float32) / weights(1, 4)).values,
        tf.raw_ops.SparseDenseCwiseAdd(
            sp_indices=(x := sparse(ids)).indices, sp_values=x.values, sp_shape=x.dense_shape, dense=ids[:, :1]
        ),
    ],
    "flat": lambda ids: tf.sparse.to_dense(tf.sparse.reshape(tf.sparse.transpose(sparse(ids)), [2, -1])),
    "filled": lambda ids: tf.sparse.fill_empty_rows(backwards(sparse(ids)), 5)[0].values,
    "added": lambda ids: tf.sparse.add(sparse(ids), ids),
    "bins": lambda ids: tf.math.bincount(sparse(tf.cast(ids, tf.int32)), minlength=9, maxlength=9, axis=-1),
}


@model(SPARSE, ids=IDS)
def on_sparse_ids(kind, ids):
    return SPARSE[kind](ids)


def rows(ids):
    return tf.ragged.boolean_mask(ids, ids >= 0)


RAGGED = {
    "mean": lambda ids: tf.reduce_mean(tf.gather(TABLE, rows(ids)), 1),
    "sum": lambda ids: tf.reduce_sum(tf.gather(TABLE, tf.RaggedTensor.from_tensor(tf.maximum(ids, 0), padding=0)), 1),
    "lookup": lambda ids: tf.nn.safe_embedding_lookup_sparse(tf.constant(TABLE), rows(ids)),
    "to sparse": lambda ids: tf.nn.safe_embedding_lookup_sparse(tf.constant(TABLE), rows(ids).to_sparse()),
    "to tensor": lambda ids: [rows(ids).to_tensor(-1), tf.gather(TABLE, rows(ids)).to_tensor(shape=[None, 3, 3])],
    "from sparse": lambda ids: tf.RaggedTensor.from_sparse(rows(ids).to_sparse()).to_tensor(),
    "range": lambda ids: tf.ragged.range(rows(ids).row_lengths()).flat_values,
    "steps": lambda ids: tf.ragged.range(tf.clip_by_value(ids[:, 0], 0, 8), -1, -2).to_tensor(),
    "nested": lambda ids: [(x := tf.gather(rows(ids), [[0], [0]])).to_tensor(), x.to_sparse().indices],
    "gather": lambda ids: tf.gather(rows(ids), [0, 0]).to_tensor(),
}


@model(RAGGED, ids=IDS)
def on_ragged_ids(kind, ids):
    return RAGGED[kind](ids)
