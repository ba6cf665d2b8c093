"""TensorFlow is imported without Keras, which still loads when it is used."""

import subprocess
import sys

CODE = """
import sys
from migrate.frontends.tensorflow.library import tf
assert not [name for name in sys.modules if name.partition(".")[0] == "keras"]
assert tf.keras.optimizers.Adam(0.5).learning_rate == 0.5
"""


def test_keras_loads_only_when_it_is_used():
    subprocess.run([sys.executable, "-c", CODE], check=True)
