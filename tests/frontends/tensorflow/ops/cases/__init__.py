"""A file for each family of ops. To test a new op, name it in a `@draws`."""

import inspect

from migrate.frontends.tensorflow.library import tf


def raw(op, *inputs, **attrs):
    """The op itself, with its inputs in order. TensorFlow's wrappers would often choose another."""
    function = getattr(tf.raw_ops, op)
    return function(**dict(zip(inspect.signature(function).parameters, inputs, strict=False)), **attrs)
