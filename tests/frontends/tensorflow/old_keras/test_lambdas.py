"""A Lambda's bytecode is read as a formula, whichever Python wrote it, and is never run unasked."""

import ast
import base64
import json
import marshal
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import migrate
from migrate.frontends.tensorflow.readers.lambdas.evaluation import Formula
from migrate.frontends.tensorflow.readers.lambdas.formulas import formula_of
from migrate.frontends.tensorflow.readers.lambdas.marshalled import UnreadableError, parse
from tests.frontends.tensorflow.old_keras.files import converted, layer, sequential, write
from tests.pipeline.graphs import assert_close, noise

LINES = map(json.loads, Path(__file__).with_name("bytecode.jsonl").read_text().splitlines())
CODES = {".".join(python.split(".")[:2]): list(map(base64.b64decode, codes)) for python, *codes in LINES}
X, K = noise(1, 3), tf_keras.backend
on_a_known_python = pytest.mark.skipif(sys.version_info >= (3, 13), reason="this Python's bytecode is not read")


def with_lambda(tmp_path, code, version="2.2.4", closure=None, **more):
    raw = code if isinstance(code, bytes) else marshal.dumps(code.__code__)
    text = raw.decode("raw_unicode_escape") if version < "2.1" else base64.encodebytes(raw).decode()
    settings = {"function": [text, None, closure], "function_type": "lambda", "arguments": {}, **more}
    settings |= {"output_shape": [text, None, None], "output_shape_type": "lambda"}
    return write(
        tmp_path / "m.h5", sequential(layer("Lambda", "scale", **settings), shape=(3,)), {"scale": {}}, version
    )


@pytest.mark.parametrize("python", CODES)
def test_each_pythons_bytecode_gives_its_functions_values(python):
    simple, many = map(parse, CODES[python])
    assert ast.unparse(formula_of(simple)) == "x / 127.5 - 1.0"
    a, b = noise(2, 6), np.float32([[7], [-20], [5]])
    got = Formula(formula_of(many), {"pair", "scale", "k"}, {}, (2, 2))({"pair": [a, b], "scale": 2, "k": 3})
    want = -((a - 3).reshape(2, 2, 3)[:, 1:, 0] ** 2) * b[1] + b[:2] // 3 % 4 / 3
    assert_close(got.numpy(), want)


@pytest.mark.parametrize("python", CODES)
def test_a_function_that_unpacks_is_read_as_keras_saves_it_on_windows(python):
    code = parse(CODES[python][1])
    saved = replace(code, instructions=code.instructions.replace(b"\\", b"/"))
    assert saved != code
    assert ast.unparse(formula_of(saved)) == ast.unparse(formula_of(code))


@pytest.mark.parametrize(("python", "version"), [("2.7", "1.2.2"), ("3.5", "2.0.6"), ("3.7", "2.2.4")])
def test_an_old_lambda_converts_without_flags(tmp_path, python, version):
    result, got = converted(with_lambda(tmp_path, CODES[python][0], version), X)
    assert_close(got, X / 127.5 - 1)
    assert "Lambda layer 'scale' is read as:  lambda x: x / 127.5 - 1.0" in result.notes


@on_a_known_python
@pytest.mark.parametrize(
    ("package", "name"), [(tf_keras, "m.h5"), (tf_keras, "m.keras"), (keras, "m.h5"), (keras, "m.keras")]
)
def test_a_recent_lambda(tmp_path, package, name):
    axes = (0, 1)
    scaling = package.layers.Lambda(
        lambda x, gain, shift=2: tf.reduce_sum(x, axes) * x * gain + shift, arguments={"gain": 3}
    )
    package.Sequential([package.Input((3,)), scaling]).save(tmp_path / name)
    assert_close(converted(tmp_path / name, X)[1], X.sum() * X * 3 + 2)


@on_a_known_python
def test_the_way_on_for_a_name_that_is_not_in_the_file(tmp_path):
    path = with_lambda(tmp_path, lambda x: K.square(x) * GAIN)  # noqa: F821
    with pytest.raises(
        migrate.InputError, match=r"(?s)'GAIN' is not in the file.*K.square\(x\) \* GAIN.*custom_objects"
    ):
        converted(path)
    for own in ({"GAIN": 3}, {"scale": lambda x: x * x * 3}):
        assert_close(converted(path, X, custom_objects=own)[1], X * X * 3)


def test_the_bytecode_of_another_python_never_runs(tmp_path):
    damaged = CODES["3.6"][0].replace(b"\x1b\x00", b"\x72\x00")  # A jump in place of the division.
    with pytest.raises(migrate.InputError, match=r"(?s)from Python 3.0 to 3.7.*custom_objects") as refusal:
        converted(with_lambda(tmp_path, damaged), allow_code=True)
    assert "--allow-code" not in str(refusal.value)


def test_more_than_a_formula_runs_only_when_allowed(tmp_path):
    shift = tf_keras.layers.Lambda(lambda x: x + 1 if x.shape[1] else x)
    tf_keras.Sequential([tf_keras.Input((3,)), shift]).save(tmp_path / "m.h5")
    with pytest.raises(migrate.InputError, match=r"(?s)holds code.*--allow-code"):
        converted(tmp_path / "m.h5")
    assert_close(converted(tmp_path / "m.h5", X, allow_code=True)[1], X + 1)


@pytest.mark.parametrize(
    "text",
    [
        "(open('marker', 'w'), x)[1]",
        "(tf.io.write_file('marker', 'a'), x)[1]",
        "(np.save('marker', 1), x)[1]",
        "(np.array([1]).tofile('marker'), x)[1]",
        "(tf.raw_ops.WriteFile(filename='marker', contents='a'), x)[1]",
        "(__import__('os').mkdir('marker'), x)[1]",
        "(K.tf.io.gfile.mkdir('marker'), x)[1]",
        "tf.numpy_function(open, ['marker', 'w'], [])",
        "x.__class__",
        "x(1)",
        "[tf.abs][0](x)",
        "tf.reset_default_graph()",
    ],
)
def test_a_formula_only_computes(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(migrate.InputError, match="holds code"):
        converted(with_lambda(tmp_path, eval(f"lambda x: {text}")))
    assert not list(tmp_path.glob("marker*"))


def test_damaged_bytecode_is_only_unreadable():
    rng = np.random.default_rng(0)
    for codes in CODES.values():
        with pytest.raises(UnreadableError):
            parse(codes[1][:-1])
        for _ in range(200):
            raw = bytearray(codes[1])
            raw[rng.integers(len(raw))] = rng.integers(256)
            with suppress(UnreadableError):
                assert isinstance(ast.unparse(formula_of(parse(bytes(raw)))), str)
