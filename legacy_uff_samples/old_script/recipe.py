"""A build script of the UFF flow, with its config.py."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import migrate
from legacy_uff_samples.common import main, weights, write_graph
from migrate import legacy

CONFIG = Path(__file__).with_name("config.py")


def model(tf: Any) -> None:
    x = tf.nn.conv2d(tf.placeholder(tf.float32, [None, 24, 32, 3], "image"), weights(3, 3, 3, 8, seed=0), 2, "SAME")
    with tf.name_scope("leak"):
        x = tf.maximum(x, 0.1 * x)
    tf.nn.conv2d(x, weights(1, 1, 8, 4, seed=1), 1, "SAME", name="heatmap")


def old_script(frozen: Path) -> bytes:
    """An old sample's way from the frozen graph to a serialised engine, as `scan --fix` leaves it."""
    from migrate.legacy import tensorrt as trt
    from migrate.legacy import uff

    uff.from_tensorflow_frozen_model(frozen, ["heatmap"], CONFIG, output_filename=frozen.with_suffix(".uff"))
    builder = trt.Builder(trt.Logger(trt.Logger.ERROR))
    network, parser = legacy.create_network(builder), legacy.UffParser()
    legacy.configure(builder, batch=4)
    parser.register_input("image", (3, 24, 32))
    parser.register_output("heatmap")
    parser.parse(frozen.with_suffix(".uff"), network)
    return bytes(legacy.build_engine(builder, network).serialize())


def run(folder: Path) -> migrate.Result:
    """Write FOLDER/model.pb. The old script makes FOLDER/script.engine of it, and the old command FOLDER/model-trt."""
    frozen = write_graph(model, folder / "model.pb")
    (folder / "script.engine").write_bytes(old_script(frozen))
    return legacy.convert_to_uff(frozen, output_node=["heatmap"], preprocessor=CONFIG)


if __name__ == "__main__":
    main(run, "old_script")
