"""Plant a fault in a finished bundle."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.helpers import weights


def deep(tf):
    x = tf.placeholder(tf.float32, [1, 24, 32, 3], "image")
    for layer, channels in enumerate((8, 8, 8, 8, 8, 3)):
        x = tf.nn.conv2d(x, weights(3, 3, x.shape[-1], channels, seed=layer) / 3, 1, "SAME", name=f"conv{layer}")
        x = tf.tanh(x + weights(channels), f"tanh{layer}")


def spoil_convolution(bundle, share):
    """Change the weights of the convolution that lies this far into the model, and give its name."""
    model = onnx.load(bundle / "model.onnx")
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    node = convolutions[int(share * len(convolutions))]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
    tensor.CopyFrom(numpy_helper.from_array(np.roll(numpy_helper.to_array(tensor), 1, 0), tensor.name))
    onnx.save(model, bundle / "model.onnx")
    return node.output[0].partition("#")[0]
