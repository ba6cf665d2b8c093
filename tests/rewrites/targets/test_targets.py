"""--target: the model suits an older parser, keeps its values, and comes with what the board needs."""

import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

import migrate
from migrate.targets import Target
from tests.helpers import save, weights
from tests.pipeline.graphs import assert_close, run_onnx, run_tensorflow
from tests.rewrites.reports import report_of


def modern(tf):
    """Bytes in, int64 out, and between them a layer norm, GELU, a remainder and a one-hot code."""
    x = tf.matmul(tf.cast(tf.placeholder(tf.uint8, [None, 6], "x"), tf.float32) / 255, weights(6, 8))
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    x = (x - mean) * tf.rsqrt(variance + 1e-5) * weights(8) + weights(8, seed=1)
    x = 0.5 * x * (1 + tf.erf(x / np.sqrt(2)))
    best = tf.argmax(x, 1, name="best")
    tf.add(x, tf.one_hot(best % 3, 8), "y")


@pytest.mark.parametrize(
    ("name", "version"),
    [("jetpack-4.6.1", "8.2"), ("JetPack 5.1.2", "8.5"), ("jp6.0", "8.6"), ("jetpack-6.2", "10"), ("8.2.1.8", "8.2")],
)
def test_names(name, version):
    assert Target.parse(name).name == version


@pytest.mark.parametrize(("name", "advice"), [("jetpack-4.4", "4.6.1"), ("4.6", "jetpack-4.6"), ("nano", "Use 8.2")])
def test_what_is_no_target(name, advice):
    with pytest.raises(migrate.InputError, match=advice):
        Target.parse(name)


@pytest.mark.parametrize(
    ("name", "opset", "types", "ops"),
    [
        ("8.2", 13, ["float32", "int32"], set()),
        ("8.5", 17, ["uint8", "int32"], {"Mod"}),
        ("8.6", 17, ["uint8", "int32"], {"Mod", "LayerNormalization"}),
        ("10", 20, ["uint8", "int64"], {"Mod", "LayerNormalization"}),
        ("11", 20, ["uint8", "int64"], {"Mod", "LayerNormalization"}),
    ],
)
def test_a_model_is_fitted(tmp_path, name, opset, types, ops):
    path, options = save(tmp_path, modern), {"inputs": {"x": "1x6..40x6"}, "outputs": ["best", "y"]}
    result = migrate.convert(path, tmp_path / "out", target=name, build=False, **options)
    model = onnx.load(result.onnx_path)
    onnx.checker.check_model(model, full_check=True)
    assert model.opset_import[0].version <= opset
    assert {node.op_type for node in model.graph.node} & {"Mod", "LayerNormalization"} == ops
    assert [result.inputs[0].dtype, result.outputs[0].dtype] == types
    x = np.random.default_rng(0).integers(0, 256, (9, 6), np.uint8)
    assert_close(run_onnx(result.onnx_path, x=x.astype(types[0]))["y"], run_tensorflow(path, "y", {"x": x}))
    line = shlex.split((result.path / "trtexec.sh").read_text().splitlines()[-1])
    assert {"--onnx=model.onnx", "--minShapes=x:1x6", "--maxShapes=x:40x6"} <= set(line)


def test_integers_that_the_target_cannot_hold_are_refused(tmp_path):
    path = save(tmp_path, lambda tf: tf.add(tf.placeholder(tf.int64, [80], "x"), 2**40, "y"))
    with pytest.raises(migrate.ConversionError, match="does not fit 32 bits"):
        migrate.convert(path, tmp_path / "out", target="8.2")


def test_the_checker_refuses_an_engine_that_is_absent(tmp_path):
    result = migrate.convert(save(tmp_path), tmp_path / "out", target="8.2", build=False)
    command = [sys.executable, "-I", result.path / "check.py", "--engine", tmp_path / "absent"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 2
    assert "absent" in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(("target", "precision", "warned"), [("8.5", "fp16", 1), ("8.5", "auto", 0), ("10", "fp16", 0)])
def test_a_loop_without_a_count_is_a_risk_in_fp16_on_tensorrt_8(tmp_path, target, precision, warned):
    def network(tf, x):
        y = tf.while_loop(lambda y: tf.reduce_max(y) < 50, lambda y: y * 2, [tf.abs(x @ weights(8, 8)) + 1])
        return tf.minimum(y, 1e3) * 1e-6 + x @ weights(8, 8)

    report, _ = report_of(tmp_path, network, (2, 8), target=target, precision=precision)
    assert sum("may fail to build the loop" in warning for warning in report["warnings"]) == warned
