"""Space-to-depth, spelled as a reshape to six dimensions, a transpose and a reshape."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import migrate
from legacy_uff_samples.common import main, weights, write_graph


def model(tf: Any) -> None:
    image = tf.placeholder(tf.float32, [None, 48, 64, 3], "image")
    blocks = tf.reshape(image, [-1, 12, 4, 16, 4, 3])
    packed = tf.reshape(tf.transpose(blocks, [0, 1, 3, 2, 4, 5]), [-1, 12, 16, 48])
    tf.nn.relu(tf.nn.conv2d(packed, weights(3, 3, 48, 8, seed=0), 1, "SAME"), name="features")


def run(folder: Path) -> migrate.Result:
    """Write FOLDER/model.pb, and convert it to FOLDER/bundle for batches of 1 to 4."""
    path = write_graph(model, folder / "model.pb")
    return migrate.convert(path, folder / "bundle", inputs={"image": "1x48x64x3..4x48x64x3"})


if __name__ == "__main__":
    main(run, "rank6_reshape")
