import numpy as np

from migrate.frontends.tensorflow.library import tf
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import draws


def _image_and_size(c, dtype):
    x = c.tensor([c.size(1, 2), c.size(1, 14), c.size(1, 14), c.integer(1, 3)], dtype, 0, 200)
    old = tf.shape(x)[1:3]
    return x, c.pick(c.integers(2, 1, 24), old * c.integers(2, 1, 4), old // 2 + 1, old + 3)


def _mode(c):
    return c.pick({}, {"align_corners": True}, {"half_pixel_centers": True})


@draws("ResizeBilinear")
def bilinear(c, op):
    return raw(op, *_image_and_size(c, c.pick("float32", "uint8")), **_mode(c))


@draws("ResizeNearestNeighbor")
def nearest(c, op):
    return raw(op, *_image_and_size(c, c.pick("float32", "uint8", "int32")), **_mode(c))


@draws("ResizeBicubic")
def bicubic(c, op):
    return raw(op, *_image_and_size(c, c.pick("float32", "uint8")), **_mode(c))


@draws("ResizeArea")
def area(c, op):
    return raw(op, *_image_and_size(c, c.pick("float32", "uint8")), align_corners=c.flag())


@draws("ScaleAndTranslate")
def kernels(c, op):
    x, size = _image_and_size(c, "float32")
    kernel = c.pick("triangle", "lanczos1", "lanczos3", "lanczos5", "gaussian", "box", "keyscubic", "mitchellcubic")
    scales = tf.cast(size, tf.float32) / tf.cast(tf.shape(x)[1:3], tf.float32)
    return raw(
        op, x, size, scales, c.pick(np.zeros(2, "float32"), c.weights(2)), kernel_type=kernel, antialias=c.flag()
    )
