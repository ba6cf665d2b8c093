"""A small SSD as the Object Detection API exports it: a resizing loop, anchors and suppression by class."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

import migrate
from legacy_uff_samples.common import main, weights, write_graph

SIZE = 96
SHAPES = np.array([[0.3, 0.3], [0.2, 0.45], [0.45, 0.2]], np.float32)
"""The heights and widths of the anchors in one cell."""


def model(tf: Any, classes: int = 5, threshold: float = 0.7, per_class: int = 10, total: int = 20) -> None:
    image = tf.placeholder(tf.uint8, [None, None, None, 3], "image_tensor")
    resized = tf.map_fn(lambda x: tf.image.resize_bilinear(x[None], [SIZE, SIZE])[0], tf.cast(image, tf.float32))
    boxes, scores = _raw_detections(tf, resized / 127.5 - 1, classes)
    results = tf.map_fn(
        lambda one: _best_detections(tf, one[0], one[1], threshold, per_class, total),
        [boxes, scores],
        fn_output_signature=[tf.float32] * 4,
    )
    tf.identity(results[0], "detection_boxes")
    tf.identity(results[1], "detection_scores")
    tf.add(results[2], 1.0, "detection_classes")  # Class 0 is the background.
    tf.identity(results[3], "num_detections")


def _raw_detections(tf: Any, x: Any, classes: int) -> tuple[Any, Any]:
    """Boxes [batch, anchors, 4] and scores [batch, anchors, classes], from feature maps of 12 and 6 cells a side."""
    predictions, anchors = [], []
    for level, channels in enumerate((8, 16, 16, 16)):
        x = tf.nn.relu6(tf.nn.conv2d(x, weights(3, 3, x.shape[-1], channels, seed=level), 2, "SAME"))
        if level >= 2:
            cells = SIZE >> (level + 1)
            head = tf.nn.conv2d(x, weights(1, 1, channels, len(SHAPES) * (5 + classes), seed=level + 10), 1, "SAME")
            predictions.append(tf.reshape(head, [-1, cells * cells * len(SHAPES), 5 + classes]))
            centres = (np.arange(cells) + 0.5) / cells
            anchors += [(y, x, *shape * (level - 1)) for y in centres for x in centres for shape in SHAPES]
    shifts, stretches, logits = tf.split(tf.concat(predictions, 1), [2, 2, 1 + classes], 2)
    centre, size = np.split(np.array(anchors, np.float32), 2, 1)
    centre, size = shifts / 10 * size + centre, tf.exp(stretches / 5) * size
    boxes = tf.concat([centre - size / 2, centre + size / 2], 2, "boxes")
    return boxes, tf.sigmoid(logits[:, :, 1:], "scores")


def _best_detections(tf: Any, boxes: Any, scores: Any, threshold: float, per_class: int, total: int) -> list[Any]:
    found = []
    for number, column in enumerate(tf.unstack(scores, axis=1)):
        strong = tf.reshape(tf.where(column > threshold), [-1])
        own, column = tf.clip_by_value(tf.gather(boxes, strong), 0, 1), tf.gather(column, strong)
        visible = tf.reshape(tf.where((own[:, 2] - own[:, 0]) * (own[:, 3] - own[:, 1]) > 0), [-1])
        own, column = tf.gather(own, visible), tf.gather(column, visible)
        kept = tf.image.non_max_suppression(own, column, tf.minimum(per_class, tf.shape(own)[0]), 0.6)
        found.append([tf.gather(own, kept), tf.gather(column, kept), tf.zeros_like(kept, tf.float32) + number])
    fields = [tf.concat(parts, 0) for parts in zip(*found, strict=True)]
    order = tf.nn.top_k(fields[1], tf.shape(fields[1])[0]).indices[:total]
    count = tf.shape(order)[0]
    padded = [tf.pad(tf.gather(x, order), [[0, total - count], [0, 0]][: x.shape.rank]) for x in fields]
    return [*(tf.reshape(x, [total, *x.shape[1:]]) for x in padded), tf.cast(count, tf.float32)]


def run(folder: Path) -> migrate.Result:
    """Write FOLDER/frozen_inference_graph.pb, and convert it to FOLDER/bundle for two images at a time."""
    path = write_graph(model, folder / "frozen_inference_graph.pb")
    return migrate.convert(path, folder / "bundle", inputs={"image_tensor": "2x120x160x3"})


if __name__ == "__main__":
    main(run, "ssd")
