"""Decoders that feed back their best token, and stop when every row has ended."""

import numpy as np

from migrate.frontends.tensorflow.library import tf, v1
from tests.frontends.architectures.catalogue import floats, integers, model
from tests.helpers import weights

WORDS, WIDTH, END = 5, 4, 2
ANY = tf.TensorShape([None, None])


def attend(query, keys):
    return tf.einsum("bt,btd->bd", tf.nn.softmax(tf.einsum("bd,btd->bt", query, keys)), keys)


def advance(source, token, state):
    state = tf.tanh((tf.gather(weights(WORDS, WIDTH), token) + attend(state, source) * 3) @ weights(WIDTH, WIDTH) * 3)
    return tf.argmax(state @ weights(WIDTH, WORDS, seed=1), 1, tf.int32), state


def start(source):
    batch = tf.shape(source)[0]
    return tf.zeros([batch], tf.int32), tf.reduce_mean(source, 1), tf.zeros([batch], tf.bool)


@model(
    ["flags", "long flags", "condition", "maximum", "source", "fixed array", "where"], source=floats("B", "T", WIDTH)
)
def into_an_array(limit, source):
    most = {"long flags": 300, "source": tf.shape(source)[1] * 2}.get(limit, 8)

    def step(i, token, state, ended, ids):
        best, following = advance(source, token, state)
        best, state = tf.where(ended, 0, best), tf.where(ended[:, None], state, following)
        ended |= tf.equal(best, END)
        if limit == "where":
            ended = tf.where(i + 1 >= most, tf.ones_like(ended), ended)
        elif limit not in ("condition", "maximum"):
            ended |= i + 1 >= most
        return [i + 1, best, state, ended, ids.write(i, best)]

    def goes_on(i, token, state, ended, ids):
        return ~tf.reduce_all(ended) & (i < most) if limit == "condition" else ~tf.reduce_all(ended)

    is_fixed = limit == "fixed array"
    ids = tf.TensorArray(tf.int32, most * is_fixed, dynamic_size=not is_fixed, element_shape=source.shape[:1])
    cap = most if limit == "maximum" else None
    steps, _, state, _, ids = v1.while_loop(goes_on, step, [0, *start(source), ids], maximum_iterations=cap)
    return tf.transpose(ids.stack()), state, steps


@model(["flags", "condition", "long condition", "width", "source"], source=floats("B", "T", WIDTH))
def by_concatenation(limit, source):
    """It attends to all its tokens so far, as a transformer does."""
    most = {"long condition": 100, "source": tf.shape(source)[1] + 2}.get(limit, 6)

    def step(i, ids, ended):
        past = tf.gather(weights(WORDS, WIDTH, seed=2), ids)
        best, _ = advance(source, ids[:, -1], attend(past[:, -1], past))
        ended |= tf.equal(best, END) | (i + 1 >= most if limit == "flags" else False)
        return i + 1, tf.concat([ids, best[:, None]], 1), ended

    def goes_on(i, ids, ended):
        return ~tf.reduce_all(ended) & {"flags": True, "width": tf.shape(ids)[1] <= most}.get(limit, i < most)

    token, _, ended = start(source)
    shapes = [tf.TensorShape([]), ANY, tf.TensorShape([None])]
    return v1.while_loop(goes_on, step, [0, token[:, None], ended], shapes)[1]


@model(["short", "long"], source=floats("B", "T", WIDTH))
def with_a_cache(limit, source):
    def step(i, token, cache, ended, ids):
        query = tf.gather(weights(WORDS, WIDTH, seed=2), token)
        cache = tf.concat([cache, query[:, None]], 1)
        best, _ = advance(source, token, attend(query, cache))
        return i + 1, best, cache, ended | tf.equal(best, END), tf.concat([ids, best[:, None]], 1)

    def goes_on(i, token, cache, ended, ids):
        return (i < (5 if limit == "short" else 80)) & ~tf.reduce_all(ended)

    token, _, ended = start(source)
    first = [0, token, source[:, :0], ended, token[:, None][:, :0]]
    shapes = [tf.TensorShape(shape) for shape in ([], [None], [None, None, WIDTH], [None], [None, None])]
    return v1.while_loop(goes_on, step, first, shapes)[-1]


@model(source=floats("B", "T", WIDTH), lengths=integers(1, "T", "B"))
def to_twice_the_longest(source, lengths):
    """The limit of TensorFlow's translation tutorial, with the steps and lengths of `dynamic_decode`."""
    most = tf.reduce_max(lengths) * 2
    source *= tf.sequence_mask(lengths, tf.shape(source)[1], tf.float32)[..., None]
    most = tf.minimum(most, 12)

    def step(i, token, state, ended, taken, ids):
        best, state = advance(source, token, state)
        following = ended | tf.equal(best, END) | (i + 1 >= most)
        token = tf.cond(tf.reduce_all(following), lambda: token, lambda: best)
        return [i + 1, token, state, following, tf.where(ended, taken, i + 1), ids.write(i, best)]

    token, state, ended = start(source)
    ids = tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=source.shape[:1])
    first = [0, token, state, ended | (most <= 0), token, ids]
    *_, taken, ids = v1.while_loop(lambda *s: ~tf.reduce_all(s[3]), step, first, maximum_iterations=most)
    return ids.stack(), taken


def written(ids, index, token, style):
    """Write to a list that grows. Older TensorFlow resizes it under a condition first."""
    if style != "resized":
        return tf.raw_ops.TensorListSetItem(
            input_handle=ids, index=index, item=token, resize_if_index_out_of_bounds=True
        )
    is_short = tf.raw_ops.TensorListLength(input_handle=ids) <= index
    ids = tf.cond(is_short, lambda: tf.raw_ops.TensorListResize(input_handle=ids, size=index + 1), lambda: ids)
    return tf.raw_ops.TensorListSetItem(input_handle=ids, index=index, item=token)


@model(["read", "read resized", "unread resized"], source=floats(1, "T", WIDTH))
def with_a_break(kind, source):
    """The translator of TensorFlow's transformer tutorial, with the condition that AutoGraph makes of `break`."""
    is_read, style = kind.startswith("read"), kind.split()[-1]

    def stacked(ids):
        return tf.raw_ops.TensorListStack(input_handle=ids, element_shape=[1], element_dtype=tf.int32)

    def step(i, token, ended, ids):
        past = tf.gather(weights(WORDS, WIDTH, seed=2), tf.transpose(stacked(ids)) if is_read else token[None])
        best, _ = advance(source, token, attend(past[:, -1], past))
        return [i + 1, best, tf.equal(best[0], END), written(ids, i + is_read, best, style)]

    def goes_on(i, token, ended, ids):
        return tf.cond(i < 9, lambda: ~ended, lambda: False)

    ids = tf.raw_ops.TensorListReserve(element_shape=[1], num_elements=0, element_dtype=tf.int32)
    ids = written(ids, tf.constant(0), [0], style) if is_read else ids
    return stacked(v1.while_loop(goes_on, step, [0, tf.constant([0]), np.False_, ids])[-1])


@model(["to a width", "for some steps"], prompt=integers(0, WORDS - 1, "B", "T"))
def after_a_prompt(kind, prompt):
    def step(i, ids):
        past = tf.gather(weights(WORDS, WIDTH, seed=2), ids) + tf.constant(weights(20, WIDTH))[: tf.shape(ids)[1]]
        return [i + 1, tf.concat([ids, advance(past, ids[:, -1], past[:, -1])[0][:, None]], 1)]

    def goes_on(i, ids):
        return tf.shape(ids)[1] < 7 if kind == "to a width" else (i < 12) & tf.not_equal(ids[0, -1], END)

    return v1.while_loop(goes_on, step, [0, prompt], [tf.TensorShape([]), ANY])[1]
