"""A U-Net: SAME transposed convolutions with computed output shapes, each added to a skip connection."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import migrate
from legacy_uff_samples.common import main, weights, write_graph


def model(tf: Any) -> None:
    def down(x: Any, channels: int, stride: int) -> Any:
        return tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, x.shape[3], channels, seed=channels), stride, "SAME"))

    def up(x: Any, skip: Any, size: int) -> Any:
        kernel = weights(size, size, skip.shape[3], x.shape[3], seed=size)
        return tf.nn.conv2d_transpose(x, kernel, tf.shape(skip), 2, "SAME") + skip

    full = down(tf.placeholder(tf.float32, [1, None, None, 3], "image"), 4, 1)
    half = down(full, 6, 2)
    quarter = down(half, 8, 2)
    tf.identity(up(up(quarter, half, 3), full, 4), name="features")


def run(folder: Path) -> migrate.Result:
    """Write FOLDER/model.pb, and convert it to FOLDER/bundle with height and width open."""
    path = write_graph(model, folder / "model.pb")
    return migrate.convert(path, folder / "bundle", inputs={"image": "1x15x16x3..1x64x63x3"})


if __name__ == "__main__":
    main(run, "deconv_skip")
