"""A Siamese tracker: the template's features become the kernel that slides over the search image."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import migrate
import rewrites
from legacy_uff_samples.common import main, weights, write_graph


def model(tf: Any) -> None:
    def features(name: str, size: int) -> Any:
        image = tf.placeholder(tf.float32, [1, size, size, 3], name)
        return tf.nn.relu(tf.nn.conv2d(image, weights(3, 3, 3, 256, seed=0), 1, "VALID"))

    template, search = features("template", 6), features("search", 29)
    kernel = tf.transpose(template, [1, 2, 3, 0])  # [4, 4, 256, 1]
    matches = tf.nn.depthwise_conv2d(search, kernel, [1, 1, 1, 1], "VALID")
    correlation = tf.transpose(matches, [3, 0, 1, 2], name="correlation")  # [256, 1, 24, 24]
    tf.multiply(correlation, 1 / 16, name="response")
    filters = tf.transpose(template, [3, 0, 1, 2], name="filters")  # [256, 1, 4, 4]
    tf.multiply(filters, 1 / 16, name="scaled_filters")


def swap_and_add_axes(graph: Any) -> None:
    rewrites.edit.permute(graph, "correlation", [1, 0, 2, 3])  # [256, 1, 24, 24] becomes [1, 256, 24, 24]
    rewrites.edit.unsqueeze(graph, "filters", [2])  # [256, 1, 4, 4] becomes [256, 1, 1, 4, 4]


def run(folder: Path) -> migrate.Result:
    """Write FOLDER/model.pb, change the axes of two inner tensors, and convert it to FOLDER/bundle."""
    return migrate.convert(write_graph(model, folder / "model.pb"), folder / "bundle", edit=swap_and_add_axes)


if __name__ == "__main__":
    main(run, "siamese_correlation")
