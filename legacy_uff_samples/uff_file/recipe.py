"""A digit classifier of which only the .uff file is left."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import migrate
from legacy_uff_samples.common import main, weights, write_graph


def model(tf: Any) -> None:
    x = tf.placeholder(tf.float32, [None, 28, 28, 1], "image")
    for layer, channels in enumerate((8, 16)):
        x = tf.nn.conv2d(x, weights(5, 5, x.shape[-1], channels, seed=layer), 1, "SAME")
        x = tf.nn.max_pool(tf.nn.relu(x), 2, 2, "VALID")
    tf.nn.softmax(tf.matmul(tf.reshape(x, [-1, 7 * 7 * 16]), weights(7 * 7 * 16, 10, seed=2)), name="digits")


def run(folder: Path) -> migrate.Result:
    """Write FOLDER/model.uff, and convert it to FOLDER/bundle with the old engine's bindings."""
    from migrate.legacy import uff

    frozen = write_graph(model, folder / "model.pb")
    uff.from_tensorflow_frozen_model(frozen, ["digits"], output_filename=folder / "model.uff")
    return migrate.convert(folder / "model.uff", folder / "bundle", inputs={"image": "1x28x28x1"}, io_layout="uff")


if __name__ == "__main__":
    main(run, "uff_file")
