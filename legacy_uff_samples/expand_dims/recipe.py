"""A two-dimensional constant gets a channel axis and is added to an image, channels-first and channels-last."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import migrate
from legacy_uff_samples.common import main, weights, write_graph

SIZE = 16
"""Height, width and channels are equal, so an axis in the wrong place still broadcasts."""


def model(tf: Any) -> None:
    image = tf.placeholder(tf.float32, [1, SIZE, SIZE, SIZE], "image")  # Channels-first, as UFF engines were fed.
    mask, kernel = tf.constant(weights(SIZE, SIZE, seed=0)), weights(3, 3, SIZE, 4, seed=1)

    first = tf.transpose(image + tf.expand_dims(mask, 0), [0, 2, 3, 1])
    tf.nn.conv2d(first, kernel, 1, "SAME", name="added_as_nchw")

    last = tf.transpose(image, [0, 2, 3, 1]) + tf.expand_dims(mask, -1)
    tf.nn.conv2d(last, kernel, 1, "SAME", name="added_as_nhwc")


def run(folder: Path) -> migrate.Result:
    """Write FOLDER/model.pb, and convert it to FOLDER/bundle. Its two outputs are equal."""
    return migrate.convert(write_graph(model, folder / "model.pb"), folder / "bundle")


if __name__ == "__main__":
    main(run, "expand_dims")
