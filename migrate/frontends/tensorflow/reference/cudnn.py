"""cuDNN's recurrence in plain TensorFlow ops, as TensorFlow has no kernel for it on a CPU.

It shares no code with the export, so that each checks the other. `export/ops/recurrent.py` describes the weights.
"""

from __future__ import annotations

from typing import Any

from migrate.frontends.tensorflow.graph import TfNode
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.nodes import with_nodes
from migrate.frontends.tensorflow.substitution import reached_nodes, substitute

OPS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
PACKERS = ("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2")
ALTERED = "cuDNN's recurrence in plain ops"
CHANGE = "cuDNN's recurrence is written out in plain ops"


def is_in(graph: v1.GraphDef) -> bool:
    return any(node.op in OPS for node in reached_nodes(graph))


def written_out(graph: v1.GraphDef) -> v1.GraphDef:
    copy = with_nodes(graph, graph.node)
    substitute(copy, OPS, _network)
    return copy


def pack_plainly(graph: v1.GraphDef) -> None:
    """Replace the ops with which a checkpoint's weights are packed for cuDNN as they are restored."""

    def pack(node: TfNode, layers: Any, units: Any, width: Any, *parts: tf.Tensor) -> list[tf.Tensor]:
        return [tf.concat([tf.reshape(part, [-1]) for part in parts], 0)]

    substitute(graph, PACKERS, pack)


def _network(node: TfNode, x: Any, h: Any, c: Any, params: Any, lengths: Any = None) -> list[tf.Tensor]:
    mode, time_major = node.attrs["rnn_mode"], node.attrs.get("time_major", True)
    gates, sides = {"lstm": 4, "gru": 3}.get(mode, 1), 1 + (node.attrs["direction"] == "bidirectional")
    is_projected = mode == "lstm" and bool(node.attrs.get("num_proj"))
    x, params = tf.ensure_shape(x, [None] * 3), tf.reshape(params, [-1])
    x, c = x if time_major else tf.transpose(x, [1, 0, 2]), c if mode == "lstm" else h
    (steps, batch, width), size, units = tf.unstack(tf.shape(x)), tf.shape(h)[2], tf.shape(c)[2]
    first_h, first_c = tf.reshape(h, [-1, batch, size]), tf.reshape(c, [-1, batch, units])
    count, rows = tf.shape(first_h)[0], gates * units
    lengths = tf.fill([batch], steps) if lengths is None else lengths
    skips = {"linear_input": False, "skip_input": True}.get(node.attrs["input_mode"], tf.equal(width, size))
    biases = tf.reshape(params[tf.size(params) - count * 2 * rows :], [count, 2, rows])

    def layer(index: Any, at: Any, x: Any, last_h: Any, last_c: Any) -> list[Any]:
        outputs = []
        for side in range(sides):
            is_skipped = tf.logical_and(skips, index == 0)
            columns = tf.where(is_skipped, 0, tf.shape(x)[2])
            matrices = []
            for shape in ([rows, columns], [rows, size], [size, units if is_projected else 0]):
                matrices.append(tf.reshape(params[at : (at := at + shape[0] * shape[1])], shape))
            w, r, projection = matrices
            sums = tf.cond(is_skipped, lambda: tf.tile(x, [1, 1, gates]), lambda w=w: x @ tf.transpose(w))
            own = index + side
            weights = r, biases[own, 1], projection if is_projected else None
            y, h, c = _direction(mode, sums + biases[own, 0], first_h[own], first_c[own], weights, lengths, side)
            outputs.append(y)
            last_h, last_c = last_h.write(own, h), last_c.write(own, c)
        return [index + sides, at, tf.concat(outputs, 2), last_h, last_c]

    start = [0, 0, x, *(tf.TensorArray(x.dtype, count) for _ in "hc")]
    _, used, y, last_h, last_c = _loop(lambda index, *_: index < count, layer, start)
    fits = tf.debugging.assert_equal(used + tf.size(biases), tf.size(params), "the weights do not fit the layers")
    with tf.control_dependencies([fits]):
        y = tf.identity(y if time_major else tf.transpose(y, [1, 0, 2]))
    last_c = tf.reshape(last_c.stack(), tf.shape(c)) if mode == "lstm" else tf.zeros([], x.dtype)
    spare = [tf.zeros([0], dtype) for dtype in node.output_types[3:]]
    return [y, tf.reshape(last_h.stack(), tf.shape(h)), last_c, *spare]


def _direction(mode: str, sums: Any, h: Any, c: Any, weights: tuple[Any, ...], lengths: Any, back: int) -> list[Any]:
    """Run one layer one way. `sums` is its input's part of every step."""
    (r, bias, projection), steps = weights, tf.shape(sums)[0]

    def step(number: Any, h: Any, c: Any, outputs: Any) -> list[Any]:
        time = steps - 1 - number if back else number
        given, carried, new_c = sums[time], h @ tf.transpose(r) + bias, c
        if mode == "lstm":
            i, f, g, o = tf.split(given + carried, 4, 1)
            new_c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
            new_h = tf.sigmoid(o) * tf.tanh(new_c)
            new_h = new_h if projection is None else new_h @ tf.transpose(projection)
        elif mode == "gru":
            reset, keep, _ = tf.split(tf.sigmoid(given + carried), 3, 1)
            new_h = (1 - keep) * tf.tanh(tf.split(given, 3, 1)[2] + reset * tf.split(carried, 3, 1)[2]) + keep * h
        else:
            new_h = (tf.nn.relu if mode == "rnn_relu" else tf.tanh)(given + carried)
        runs = (time < lengths)[:, None]
        outputs = outputs.write(time, tf.where(runs, new_h, tf.zeros_like(new_h)))
        return [number + 1, tf.where(runs, new_h, h), tf.where(runs, new_c, c), outputs]

    _, h, c, outputs = _loop(lambda number, *_: number < steps, step, [0, h, c, tf.TensorArray(h.dtype, steps)])
    return [outputs.stack(), h, c]


def _loop(condition: Any, body: Any, start: list[Any]) -> Any:
    open_shapes = [tf.TensorShape([] if isinstance(value, int) else None) for value in start]
    return tf.while_loop(condition, body, start, open_shapes, name="trt_migrate_cudnn")
