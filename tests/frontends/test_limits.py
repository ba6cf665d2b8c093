"""Endless loops, huge constants and files that unpack to gigabytes end quickly, and honest models still convert."""

import zipfile

import h5py
import numpy as np
import onnx
import pytest
import tensorflow.compat.v1 as tf

import migrate
from migrate.events import Log
from migrate.frontends import step_limit
from migrate.frontends.detect import detect
from migrate.frontends.model import RejectedError
from migrate.frontends.onnx_reference import OnnxReference
from migrate.frontends.read import read
from migrate.frontends.tensorflow.export import eager
from migrate.frontends.tensorflow.graph import TfGraph
from migrate.options import Options
from tests.frontends.tensorflow.test_training import control_flow  # noqa: F401
from tests.helpers import graph_def
from tests.pipeline.graphs import run_onnx


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(step_limit, "FEWEST_STEPS", 50)
    monkeypatch.setattr(step_limit, "MOST_STEPS", 400)


def looping(condition, body):
    def build(tf):
        tf.identity(tf.while_loop(condition, body, [0, tf.placeholder(tf.float32, [1], "x")])[1], "y")

    return graph_def(build)


@pytest.mark.usefixtures("control_flow")
def test_a_loop_that_never_ends_on_some_draws_is_proven_on_others(tmp_path):
    graph = looping(lambda i, v: (i < 2**31 - 1) & (v[0] < 10), lambda i, v: (i + 1, v * 2))
    result = migrate.convert(graph, tmp_path / "out", build=False)
    assert run_onnx(result.onnx_path, x=np.array([3], np.float32))["y"] == 12


@pytest.mark.usefixtures("control_flow")
def test_a_loop_that_never_ends_is_refused(tmp_path):
    graph = looping(lambda _, v: v[0] < 10, lambda i, v: (i + 1, tf.sin(v)))
    with pytest.raises(migrate.InputError, match=r"(?s)has not ended after.*--data"):
        migrate.convert(graph, tmp_path / "out", build=False)


@pytest.mark.usefixtures("control_flow")
def test_a_counted_loop_has_no_step_limit(tmp_path):
    graph = looping(lambda i, _: i < 2000, lambda i, v: (i + 1, -v))
    assert migrate.convert(graph, tmp_path / "out", build=False).verdict.startswith("ONNX matches")


@pytest.mark.usefixtures("control_flow")
def test_a_loop_that_counts_very_far_is_not_unrolled_first():
    graph = looping(lambda i, _: i < 2**30, lambda i, v: (i + 1, tf.sin(v)))
    model = read(graph, Options(inputs={"x": "1"}, outputs=["y"]), Log())
    exported = model.export()
    assert exported.outputs["y"].made_by("Loop") is not None
    assert exported.builder.made < 100


def test_a_long_loop_still_gets_its_steps_after_an_endless_one():
    def needing(count):
        def attempt(steps):
            if steps < count:
                raise step_limit.OutOfStepsError
            return count

        return attempt

    limit = step_limit.StepLimit()
    with pytest.raises(RejectedError):
        limit.run(needing(np.inf))
    assert limit.run(needing(300)) == 300


@pytest.mark.parametrize(("trips", "is_endless"), [(None, True), (2**63 - 1, True), (1000, False)])
def test_an_onnx_loop(trips, is_endless):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
    g (float x) => (float y) <int64 n = {{{trips or 0}}}, bool go = {{1}}, float ten = {{10}}> {{
        y = Loop({"n" if trips else '""'}, go, x) <body = b (int64 i, bool c, float v) => (bool more, float w) {{
            w = Add(v, v)
            more = Less(w, ten)
        }}>
    }}""")
    reference = OnnxReference(model, "the model")
    assert reference.run({"x": np.float32(3)})["y"] == 12
    if is_endless:
        with pytest.raises(RejectedError, match="has not ended"):
            reference.run({"x": np.float32(0)})
    else:
        assert reference.run({"x": np.float32(0)})["y"] == 0


GROWING = {
    "broadcast": lambda n: (tf.add, np.ones((n, 1), "f"), np.ones((1, n), "f")),
    "range": lambda n: (tf.range, *np.array([0, n * n, 1])),
    "pad": lambda n: (tf.pad, np.ones((1, 1), "f"), np.array([[0, n - 1]] * 2)),
    "segments": lambda n: (tf.math.segment_sum, np.ones(1, "f"), np.array([n * n - 1])),
}


@pytest.mark.parametrize("case", GROWING)
@pytest.mark.parametrize("n", [100, 10_000])
def test_folding_makes_no_huge_constant(case, n):
    op, *arrays = GROWING[case](n)
    graph = graph_def(lambda tf: op(*(tf.placeholder(a.dtype) for a in arrays), name="y"))
    folded = eager.evaluate(TfGraph.of(graph).nodes["y"], [np.asarray(array) for array in arrays])
    assert folded is None if n > 100 else folded[0].size == n * n


def test_keras_files_that_unpack_to_gigabytes(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("layer/kernel", (1 << 15, 1 << 15), "f", compression="gzip")
    with zipfile.ZipFile(tmp_path / "m.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", "{}")
        archive.write(tmp_path / "m.h5", "model.weights.h5")
    with zipfile.ZipFile(tmp_path / "listed.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.getinfo("config.json").file_size = 1 << 32
    for name in ("m.h5", "m.keras", "listed.keras"):
        with pytest.raises(migrate.InputError, match="unpacks to 4,096 MiB, and the limit is 1,024 MiB"):
            detect(tmp_path / name)


def test_a_constant_that_repeats_one_value_is_refused_before_it_is_expanded(tmp_path):
    graph = graph_def(lambda tf: tf.add(tf.placeholder(tf.float32, [1], "x"), tf.reduce_sum(tf.constant([1.0])), "y"))
    next(node for node in graph.node if node.name == "Const").attr["value"].tensor.tensor_shape.dim[0].size = 1 << 32
    with pytest.raises(migrate.ConversionError, match="repeats a value 4,294,967,296 times"):
        migrate.convert(graph, tmp_path / "out", build=False)
