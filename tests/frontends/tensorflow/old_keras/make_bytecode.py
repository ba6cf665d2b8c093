"""Print two functions as the Python that runs this marshals them. bytecode.jsonl has one such line for each Python."""

import base64
import json
import marshal
import sys


def closing_over(k):
    def many(pair, scale=2):
        import tensorflow as tf
        from keras import backend

        a, b = pair
        a -= k
        a = tf.reshape(a, [-1, 2, 3])[:, 1:, ::2] ** scale
        return backend.mean(-a, axis=1, keepdims=True)[..., 0] * b[1:][:1] + b[0:2] // 3 % 4 / k

    return many


if __name__ == "__main__":
    functions = (lambda x: x / 127.5 - 1.0, closing_over(1))
    codes = [base64.b64encode(marshal.dumps(function.__code__)).decode() for function in functions]
    print(json.dumps([sys.version.split()[0]] + codes))  # noqa: RUF005 - it also runs on Python 2
