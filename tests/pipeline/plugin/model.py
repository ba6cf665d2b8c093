"""A UFF file with the plugin of peaks.cu, and the TensorFlow graph that it stands for.

`python -m tests.pipeline.plugin.model FOLDER` writes the bundles for a GPU machine that has no TensorFlow.
"""

import sys
from pathlib import Path

import migrate

SHAPE, FEATURES = [2, 6, 5, 3], [2, 6, 5, 4]
FIELDS = {"gain": 2.0, "offsets": [0.5, -1.0, 0.25, 2.0], "first": 7}
OUTPUTS = ["peaks=2x6x5x4", "peaks:1=2x4:int32"]


def uff(**fields):
    from tests.frontends.uff.files import Uff, random

    u = Uff()
    x = u.node("Conv", u.input(SHAPE), random(3, 3, 3, 4), name="conv", orders="N+C +CK", implicit_padding="same")
    peaks = u.plugin("Peaks_TRT", x, name="peaks", **{**FIELDS, **fields})
    y = u.node("Conv", peaks, random(1, 1, 4, 2, seed=1), name="y", orders="N+C +CK", implicit_padding="same")
    return bytes(u.finish(y, peaks))


def frozen(tf):
    from tests.frontends.uff.files import random

    x = tf.nn.conv2d(tf.placeholder(tf.float32, SHAPE, "x"), random(3, 3, 3, 4), 1, "SAME", name="conv")
    where = tf.argmax(tf.reshape(x, [2, -1, 4]), 1, output_type=tf.int32) + FIELDS["first"]
    scaled, _ = tf.identity_n([FIELDS["gain"] * x + FIELDS["offsets"], where], name="peaks")
    tf.nn.conv2d(scaled, random(1, 1, 4, 2, seed=1), 1, "SAME", name="y")


def convert(folder, name="proven", source=None, **options):
    """The library is never loaded here, so an empty file stands for it."""
    from tests.helpers import save

    (library := folder / "libpeaks.so").touch()
    usual = {"reference": save(folder, frozen), "plugin_outputs": OUTPUTS, "target": "8.5", "build": False}
    return migrate.convert(source or uff(), folder / name, plugins=[library], **{**usual, **options})


def write_bundles(folder):
    convert(folder)
    convert(folder, "unproven", reference=None)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    write_bundles(Path(sys.argv[1]))
