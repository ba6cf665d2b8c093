"""A small SSD with the scopes, anchors and decoder of the Object Detection API, and the config.py written for it."""

import numpy as np

from legacy_uff_samples.common import weights
from legacy_uff_samples.ssd.recipe import _best_detections

SIZE, MAPS, CLASSES = 32, (4, 2, 1), 3
GRID = {
    "minSize": 0.2,
    "maxSize": 0.9,
    "aspectRatios": [1.0, 2.0, 0.5, 3.0, 0.33],
    "variance": [0.1, 0.1, 0.2, 0.2],
    "featureMapShapes": list(MAPS),
    "numLayers": 3,
}
NMS = {
    "shareLocation": 1,
    "backgroundLabelId": 0,
    "confidenceThreshold": 0.55,
    "nmsThreshold": 0.6,
    "topK": 100,
    "keepTopK": 12,
    "numClasses": CLASSES + 1,
    "inputOrder": [1, 0, 2],
    "confSigmoid": 1,
    "isNormalized": 1,
    "codeType": 3,
}
CONFIG = """
import graphsurgeon as gs

def preprocess(graph):
    image = gs.create_plugin_node("Input", op="Placeholder", shape=[1, 3, 32, 32])
    grid = gs.create_plugin_node("GridAnchor", op="GridAnchor_TRT", **{grid})
    graph.collapse_namespaces({{
        "image_tensor": image,
        "Preprocessor": image,
        "Anchors": grid,
        "Concatenate": gs.create_node("priors", op="ConcatV2", axis=2),
        "concat": gs.create_plugin_node("locations", op="FlattenConcat_TRT"),
        "concat_1": gs.create_plugin_node("confidences", op="FlattenConcat_TRT"),
        "Postprocessor": gs.create_plugin_node("NMS", op="NMS_TRT", **{nms}),
    }})
    graph.remove(graph.graph_outputs)
"""


def config(**changes):
    grid, nms = ({key: changes.get(key, value) for key, value in fields.items()} for fields in (GRID, NMS))
    return CONFIG.format(grid=grid, nms=nms)


def anchors(level):
    """Return the centres and sizes of one map's anchors: y, x, height, width."""
    scales, centres = [0.2, 0.55, 0.9, 1.0], (np.arange(MAPS[level]) + 0.5) / MAPS[level]
    kinds = [(scales[level], ratio) for ratio in (1, 2, 0.5, 3, 0.3333)]
    kinds = [*kinds, (np.sqrt(scales[level] * scales[level + 1]), 1)] if level else [(0.1, 1), *kinds[1:3]]
    return np.float32([(y, x, s / r**0.5, s * r**0.5) for y in centres for x in centres for s, r in kinds])


def model(tf, first_class=1.0, seed=0, threshold=0.55):
    image = tf.placeholder(tf.uint8, [None, None, None, 3], "image_tensor")
    with tf.name_scope("Preprocessor"):
        x = tf.map_fn(lambda x: tf.image.resize_bilinear(x[None], [SIZE, SIZE])[0], tf.cast(image, tf.float32))
        x = tf.subtract(x * (2 / 255), 1.0, "sub")
    heads = [], []
    for level in range(-2, len(MAPS)):
        x = tf.nn.relu6(tf.nn.conv2d(x, weights(3, 3, x.shape[-1], 8, seed=seed + level + 2), 2, "SAME"))
        for kind, found in enumerate(heads if level >= 0 else ()):
            head = tf.nn.conv2d(x, weights(1, 1, 8, 24 if level else 12, seed=10 + 2 * level + kind), 1, "SAME")
            found.append(tf.reshape(head, [-1, len(anchors(level)), 4]))
    with tf.name_scope("Anchors"):
        grids = [tf.constant(anchors(level)) for level in range(len(MAPS))]
    priors = tf.concat(grids, 0, "Concatenate")
    offsets, logits = (tf.concat(found, 1) for found in heads)
    with tf.name_scope("Postprocessor"):
        scores = tf.sigmoid(logits)[:, :, 1:]
        shifts, stretches = tf.split(offsets, 2, 2)
        centre, size = shifts / 10 * priors[:, 2:] + priors[:, :2], tf.exp(stretches / 5) * priors[:, 2:]
        results = tf.map_fn(
            lambda one: _best_detections(tf, one[0], one[1], threshold, 12, 12),
            [tf.concat([centre - size / 2, centre + size / 2], 2), scores],
            fn_output_signature=[tf.float32] * 4,
        )
        results[2] += first_class
    for name, result in zip(("corners", "strengths", "kinds", "number"), results, strict=True):
        tf.identity(result, name)
