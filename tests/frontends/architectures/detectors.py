"""The layers of detectors that choose among boxes."""

import numpy as np

from migrate.frontends.tensorflow.library import tf, v1
from tests.frontends.architectures.catalogue import floats, integers, model
from tests.helpers import weights

MOST = 5


def head(features):
    corners = tf.sigmoid(features @ weights(6, 2) * 2) * 0.5
    return tf.concat([corners, corners + 0.4], -1), tf.nn.softmax(features @ weights(6, 4, seed=1) * 3)


def common(a, b):
    return tf.sparse.to_dense(tf.sets.intersection(a[None], b[None]))[0]


def refine(features, least):
    """The detection layer of Mask R-CNN, for one image."""
    boxes, probabilities = head(features)
    classes, scores = tf.argmax(probabilities, 1, tf.int32), tf.reduce_max(probabilities, 1)
    keep = common(tf.where(classes > 0)[:, 0], tf.where(scores >= least)[:, 0])
    kept = tf.gather(classes, keep)

    def suppress(label):
        places = tf.gather(keep, tf.where(tf.equal(kept, label))[:, 0])
        picked = tf.image.non_max_suppression(tf.gather(boxes, places), tf.gather(scores, places), MOST, 0.3)
        picked = tf.gather(places, picked)
        return tf.ensure_shape(tf.pad(picked, [(0, MOST - tf.shape(picked)[0])], constant_values=-1), [MOST])

    survivors = tf.reshape(tf.map_fn(suppress, tf.unique(kept)[0], fn_output_signature=tf.int64), [-1])
    keep = common(keep, tf.gather(survivors, tf.where(survivors > -1)[:, 0]))
    keep = tf.gather(keep, tf.nn.top_k(tf.gather(scores, keep), tf.minimum(tf.shape(keep)[0], MOST)).indices)
    rows = tf.gather(tf.concat([boxes, tf.cast(classes, tf.float32)[:, None], scores[:, None]], 1), keep)
    return tf.pad(rows, [(0, MOST - tf.shape(rows)[0]), (0, 0)])


@model(["sliced", "nothing found", "mapped"], features=floats("B", 12, 6))
def mask_rcnn(kind, features):
    if kind == "mapped":
        return tf.map_fn(lambda image: refine(image, 0.5), features)
    return tf.stack([refine(features[i], 0.5 if kind == "sliced" else 0.97) for i in (0, -1)])


@model(["intersection", "union", "difference"], a=integers(-2, 4, "B", "T"), b=integers(-2, 4, "B", 3))
def sets(kind, a, b):
    operation, sparse = getattr(tf.sets, kind), tf.sparse.from_dense
    results = [operation(a, b), operation(a, sparse(b)), operation(sparse(b), sparse(a))]
    results += [operation(a, b, False)] if kind == "difference" else []
    return [[x.indices, x.values, x.dense_shape, tf.sets.size(x)] for x in results]


@model(a=integers(0, 6, "T"), b=integers(0, 6, 4))
def list_difference(a, b):
    return list(v1.setdiff1d(a, tf.boolean_mask(b, b > 2)))


def by_class(boxes, scores):
    rows = []
    for label in range(1, 4):
        places = tf.where(scores[:, label] > 0.2)[:, 0]
        own = tf.gather(tf.concat([boxes, scores[:, label : label + 1]], 1), places)
        picked = tf.gather(own, tf.image.non_max_suppression(own[:, :4], own[:, 4], 3, 0.4))
        rows.append(tf.pad(picked, [(0, 0), (0, 1)], constant_values=label))
    rows = tf.concat(rows, 0)
    rows = tf.gather(rows, tf.nn.top_k(rows[:, 4], tf.shape(rows)[0]).indices)[:MOST]
    return tf.pad(rows, [(0, MOST - tf.shape(rows)[0]), (0, 0)]), tf.shape(rows)[0]


@model(["mapped", "combined", "padded"], image=floats("B", 5, 6, 3))
def ssd(kind, image):
    image = tf.map_fn(lambda one: tf.image.resize(one, [8, 8]), image)
    features = tf.nn.conv2d(image, weights(3, 3, 3, 6), 2, "SAME")
    boxes, scores = head(tf.reshape(features, [tf.shape(image)[0], 16, 6]))
    if kind == "combined":
        return list(tf.image.combined_non_max_suppression(boxes[:, :, None], scores, 3, MOST, 0.4, 0.2))
    if kind == "padded":
        return list(tf.image.non_max_suppression_padded(boxes, scores[..., 1], MOST, 0.4, 0.2, True, tile_size=8))
    return tf.map_fn(lambda pair: by_class(*pair), (boxes, scores), fn_output_signature=(tf.float32, np.int32))
