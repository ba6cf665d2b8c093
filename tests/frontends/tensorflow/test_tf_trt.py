"""Models that TF-TRT has rewritten, in the forms that each TensorFlow gave them."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import migrate
from tests.helpers import graph_def, weights
from tests.pipeline.graphs import assert_close, noise, run_onnx

v1 = tf.compat.v1
X, MATRIX = noise(2, 3), weights(3, 3)
WANT = np.tanh(X @ MATRIX) + (X - 1)


def convert(model, tmp_path, **options):
    return migrate.convert(model, tmp_path / "out", build=False, **options)


def segment(x, other):
    return tf.tanh(tf.matmul(x, MATRIX), "hidden"), other - 1


def around(x, inner=segment):
    return tf.add(*tf.function(inner)(x, tf.identity(x)), "y")


def rewrite(nodes, form="segment_func", function=""):
    """Turn the calls of the segment into engines. Return their names."""
    calls = [node for node in nodes if node.op.endswith("Call") and function in node.attr["f"].func.name]
    for node in calls:
        name, takes, gives = node.attr["f"].func.name, *(list(node.attr[key].list.type) for key in ("Tin", "Tout"))
        node.op, node.device = "TRTEngineOp", "/device:GPU:0"
        node.ClearField("attr")
        node.attr["InT"].list.type[:], node.attr["OutT"].list.type[:] = takes, gives
        node.attr["precision_mode"].s, node.attr["serialized_segment"].s = b"FP16", b"ptrt\0\1\2"
        if form == "segment_func":
            node.attr[form].func.name = name
        elif form == "segment_funcdef_name":
            node.attr[form].s = name.encode()
        elif form == "serialized_segment":
            node.attr[form].s = graph_def(serialised).SerializeToString()
    return [node.name for node in calls]


def serialised(v1):
    inputs = [v1.placeholder(tf.float32, name=f"TensorRTInputPH_{index}") for index in range(2)]
    for index, result in enumerate(segment(*inputs)):
        tf.identity(result, f"TensorRTOutputPH_{index}")


def frozen(form, inner=segment):
    graph = graph_def(lambda v1: around(v1.placeholder(tf.float32, X.shape, "x"), inner))
    rewrite(graph.node, form)
    return graph


@pytest.mark.parametrize("form", ["segment_func", "segment_funcdef_name", "serialized_segment"])
def test_a_frozen_graph(tmp_path, form):
    before = (graph := frozen(form)).SerializeToString(deterministic=True)
    result = convert(graph, tmp_path)
    assert_close(run_onnx(result.onnx_path, x=X)["y"], WANT)
    assert any("--precision fp16" in note for note in result.notes)
    assert graph.SerializeToString(deterministic=True) == before
    assert_close(run_onnx(convert(graph, tmp_path, outputs=["hidden"]).onnx_path, x=X)["hidden"], np.tanh(X @ MATRIX))


def test_an_engine_in_a_loop_of_tensorflow_1(tmp_path):
    def model(v1):
        x = v1.placeholder(tf.float32, [2, 3], "x")
        tf.identity(v1.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, around(x)), [0, x])[1], "y")

    v1.disable_control_flow_v2()
    try:
        graph = graph_def(model)
    finally:
        v1.enable_control_flow_v2()
    rewrite(graph.node)
    assert_close(run_onnx(convert(graph, tmp_path).onnx_path, x=X)["y"], np.tanh(WANT @ MATRIX) + WANT - 1)


def test_an_engine_without_its_segment_is_refused(tmp_path):
    with pytest.raises(migrate.InputError, match=r"(?s)only a built engine.*the model that TF-TRT was given"):
        convert(frozen(None), tmp_path)


class Engines(tf.saved_model.experimental.TrackableResource):
    """Stands where TF-TRT keeps its built engines. `saved` gives its ops their real names."""

    def __init__(self, file):
        super().__init__()
        self.file = tf.saved_model.Asset(file)

    def _create_resource(self):
        return tf.raw_ops.VarHandleOp(dtype=tf.string, shape=[], shared_name="engines", name="engines")

    def _initialize(self):
        tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=self.file, name="fill_engines")


def saved(folder, inner=segment):
    module = tf.Module()
    (file := folder.parent / "trt-serialized-engine.TRTEngineOp_0").write_bytes(b"ptrt")
    module.trt_engine_resources = {"TRTEngineOp_0": Engines(file)}
    serve = tf.function(lambda x: {"y": around(x, inner)}, input_signature=[tf.TensorSpec(X.shape, name="x")])
    tf.saved_model.save(module, str(folder), serve)
    model = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    for node in (node for node in model.meta_graphs[0].object_graph_def.nodes if node.HasField("resource")):
        node.resource.device = "GPU"
    for function in model.meta_graphs[0].graph_def.library.function:
        renamed = {f"{name}:output": f"{name}:out_tensor" for name in rewrite(function.node_def, function="segment")}
        renamed["engines:resource"] = "engines:resource_handle"
        for node in function.node_def:
            node.op = {"engines": "CreateTRTResourceHandle", "fill_engines": "InitializeTRTResource"}.get(
                node.name, node.op
            )
            for old, new in renamed.items():
                node.input[:] = [text.replace(old, new) for text in node.input]
    (folder / "saved_model.pb").write_bytes(model.SerializeToString())
    return folder


def test_a_saved_model_with_built_engines(tmp_path):
    before = (saved(tmp_path / "saved") / "saved_model.pb").read_bytes()
    assert all(op in before for op in (b"out_tensor", b"CreateTRTResourceHandle", b"InitializeTRTResource"))
    assert_close(run_onnx(convert(tmp_path / "saved", tmp_path).onnx_path, x=X)["y"], WANT)
    assert (tmp_path / "saved" / "saved_model.pb").read_bytes() == before


@pytest.mark.parametrize("is_saved", [False, True], ids=["frozen", "SavedModel"])
def test_a_segment_touches_no_file(tmp_path, is_saved):
    (note := tmp_path / "note").write_text("7")

    def writing_segment(x, other):
        tf.io.write_file(str(tmp_path / "marker"), "written")
        return segment(x, other)

    def reading_segment(x, other):
        return segment(x + tf.strings.to_number(tf.io.read_file(str(note))), other)

    def make(inner):
        return saved(tmp_path / inner.__name__, inner) if is_saved else frozen("segment_func", inner)

    assert_close(run_onnx(convert(make(writing_segment), tmp_path).onnx_path, x=X)["y"], WANT)
    assert not (tmp_path / "marker").exists()
    with pytest.raises(migrate.ConversionError, match="it reads a file"):
        convert(make(reading_segment), tmp_path)
