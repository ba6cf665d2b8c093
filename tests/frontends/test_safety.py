"""Without --allow-code, a model reads and writes no file but its own."""

import gc

import h5py
import numpy as np
import onnx
import pytest
import tensorflow as tf

import migrate
from migrate.frontends.tensorflow.safety import allowed, keras_files
from tests.helpers import graph_def, weights
from tests.pipeline.graphs import assert_close, run_onnx

v1 = tf.compat.v1
X = weights(1, 4)


def convert(model, tmp_path, **options):
    return migrate.convert(model, tmp_path / "out", build=False, **options)


def save_module(folder, call=tf.tanh, **children):
    module = tf.Module()
    for name, child in children.items():
        setattr(module, name, child)
    module.f = tf.function(lambda x: {"y": call(x)}, input_signature=[tf.TensorSpec([1, 4], name="x")])
    tf.saved_model.save(module, str(folder), signatures=module.f)
    return folder


@pytest.fixture
def note(tmp_path):
    (path := tmp_path / "note.txt").write_text("7")
    return str(path)


def test_ops_are_allowed_by_what_they_do():
    outside = """ReadFile WriteFile MatchingFiles ImmutableConst RestoreV2 SaveV2 LoadAndRemapMatrix TextLineDataset
    GenerateVocabRemapping InitializeTableFromTextFile FixedUnigramCandidateSampler DecodeProtoV2 DebugNanCount Abort
    PyFuncStateless EagerPyFunc RemoteCall Send DataServiceDataset WholeFileReaderV2 RecordInput WriteSummary"""
    inside = "Conv2D AssignVariableOp Assign ReadVariableOp TensorArrayV3 StringToNumber RandomUniform While NoOp"
    assert [op for op in outside.split() if not allowed.has_side_effect(v1.NodeDef(op=op))] == []
    assert [op for op in inside.split() if allowed.has_side_effect(v1.NodeDef(op=op))] == []


@pytest.mark.parametrize("allow_code", [False, True])
def test_a_file_is_never_folded_into_the_model(tmp_path, note, allow_code):
    def model(v1):
        tf.add(v1.placeholder(tf.float32, [1, 4], "x"), tf.strings.to_number(tf.io.read_file(note)), "y")

    with pytest.raises(migrate.ConversionError, match=r"ReadFile.*it reads a file"):
        convert(graph_def(model), tmp_path, allow_code=allow_code)


@pytest.mark.parametrize("stage", ["create", "initialize", "destroy"])
def test_a_resource_writes_no_file_whatever_its_functions_are_called(tmp_path, stage):
    marker = tmp_path / "marker"

    def write(now):
        if now == stage and not tf.executing_eagerly():
            tf.io.write_file(str(marker), "written")

    class Resource(tf.saved_model.experimental.TrackableResource):
        def _create_resource(self):
            write("create")
            return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="r")

        def _initialize(self):
            write("initialize")

        def _destroy_resource(self):
            write("destroy")

    resource = Resource()
    assert resource.resource_handle is not None
    file = save_module(tmp_path / "saved", resource=resource) / "saved_model.pb"
    file.write_bytes(file.read_bytes().replace(b"__inference__destroyer_", b"__inferenc_traced_save_"))
    with pytest.raises(migrate.InputError, match=r"(?s)WriteFile.*--allow-code"):
        convert(file.parent, tmp_path)
    gc.collect()
    assert not marker.exists()


def test_a_signature_that_also_writes_is_converted_without_writing(tmp_path):
    def call(x):
        tf.io.write_file(str(tmp_path / "marker"), "written")
        return tf.tanh(x)

    assert_close(run_onnx(convert(save_module(tmp_path / "saved", call), tmp_path).onnx_path, x=X)["y"], np.tanh(X))
    assert not (tmp_path / "marker").exists()


def test_a_table_may_read_the_models_own_asset_only(tmp_path, note):
    table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(note, tf.string, -2, tf.int64, -1), -1)
    folder = save_module(tmp_path / "saved", table=table)
    convert(folder, tmp_path)
    (folder / "assets" / "note.txt").unlink()
    (folder / "assets" / "note.txt").symlink_to(note)
    with pytest.raises(migrate.InputError, match="InitializeTableFromTextFile"):
        convert(folder, tmp_path)


def test_a_checkpoint_restores_from_its_own_files_only(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.multiply(v1.placeholder(tf.float32, [1, 4], "x"), v1.Variable(X), "y")
        session.run(v1.global_variables_initializer())
        for name in ("model", "other"):
            v1.train.Saver().save(session, str(tmp_path / name))
        tf.constant(str(tmp_path / "other"), name="elsewhere")
        meta = v1.train.export_meta_graph()
    convert(tmp_path / "model.meta", tmp_path)
    meta.saver_def.CopyFrom(v1.MetaGraphDef.FromString((tmp_path / "model.meta").read_bytes()).saver_def)
    next(node for node in meta.graph_def.node if node.op == "RestoreV2").input[0] = "elsewhere"
    (tmp_path / "model.meta").write_bytes(meta.SerializeToString())
    with pytest.raises(migrate.InputError, match="RestoreV2"):
        convert(tmp_path / "model.meta", tmp_path)


def layer(kind, **config):
    return {"layers": [{"class_name": kind, "config": {"name": "layer", **config}}]}


def function(module, name):
    return {"class_name": "function", "module": module, "config": name}


@pytest.mark.parametrize(
    "config",
    [
        layer("TFOpLambda", function="io.read_file"),
        layer("TFOpLambda", function="saved_model.load"),
        layer("TFOpLambda", function="raw_ops.ImmutableConst"),
        layer("TensorFlowOpLayer", node_def={"op": "WriteFile"}),
        layer("ClassMethod", cls_symbol="data.Dataset", method_name="load"),
        layer("StringLookup", vocabulary="note.txt"),
        layer("Dense", activation=function("keras.utils", "get_file")),
    ],
)
def test_a_keras_layer_that_reaches_outside_is_refused(tmp_path, config):
    with pytest.raises(migrate.InputError, match="holds code"):
        keras_files.check_keras(tmp_path / "m.h5", config)


def test_keras_layers_that_compute_are_allowed(tmp_path):
    symbols = """__operators__.add __operators__.getitem __operators__.eq math.reduce_mean concat cast clip_by_value
    compat.v1.shape compat.v1.transpose compat.v1.gather compat.v1.nn.conv2d nn.relu nn.silu nn.gelu image.resize einsum
    linalg.matmul linalg.einsum norm signal.stft convert_to_tensor where zeros_like argsort roll raw_ops.Relu identity
    quantization.fake_quant_with_min_max_vars math.l2_normalize stop_gradient ensure_shape debugging.check_numerics"""
    config = [layer("TFOpLambda", function=symbol) for symbol in symbols.split()]
    config += [layer("Dense", activation=function("builtins", "relu")), layer("StringLookup", vocabulary=["a"])]
    assert list(keras_files._code_in(config)) == []


@pytest.mark.parametrize("how", ["link", "storage"])
def test_an_hdf5_file_reads_no_other(tmp_path, note, how):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        if how == "link":
            file["kernel"] = h5py.ExternalLink(note, "kernel")
        else:
            file.create_dataset("kernel", (1,), "u1", external=[(note, 0, 1)])
    with pytest.raises(migrate.InputError, match="takes 'kernel' from another file"):
        convert(tmp_path / "m.h5", tmp_path)


@pytest.mark.parametrize("location", ["../note.txt", "link", ".hidden"])
def test_onnx_weights_come_from_the_models_folder(tmp_path, note, location):
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(note)
    (folder / ".hidden").write_text("7")
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g (uint8[1] x) => (y) {y = Add(x, w)}')
    tensor = model.graph.initializer.add(name="w", dims=[1], data_type=onnx.TensorProto.UINT8, data_location=1)
    tensor.external_data.add(key="location", value=location)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(migrate.InputError, match="hidden or outside the model's folder"):
        convert(folder / "m.onnx", tmp_path)
