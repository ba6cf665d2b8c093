"""SavedModels without a signature, lookup tables, records, and bfloat16."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import migrate
from tests.helpers import graph_def, weights
from tests.pipeline.graphs import assert_close, noise, run_onnx

v1 = tf.compat.v1
X, MATRIX, SPEC = noise(1, 3), weights(3, 4), tf.TensorSpec([None, 3])
IDS = np.int64([[3, 12], [0, 7], [-1, 7], [99, 5]])


def convert(model, tmp_path, **options):
    return migrate.convert(model, tmp_path / "out", build=False, **options)


def module_with(folder, traces, **methods):
    module = tf.Module()
    for name, method in methods.items():
        setattr(module, name, tf.function(method))
        for arguments in traces:
            getattr(module, name).get_concrete_function(*arguments)
    tf.saved_model.save(module, str(folder), signatures={})
    return folder


def test_a_hub_module_is_called_for_inference(tmp_path):
    def call(inputs, training=True, batch_norm_momentum=0.5):
        y = inputs["words"] @ MATRIX * batch_norm_momentum + inputs["mask"][:, :1]
        return {"pooled": -y if training else y, "layers": [y * 2, y * 3]}

    traces = [({"words": SPEC, "mask": SPEC}, training, tf.TensorSpec([])) for training in (True, False)]
    result = convert(module_with(tmp_path / "saved", traces, __call__=call), tmp_path)
    got, want = run_onnx(result.onnx_path, words=X, mask=-X), X @ MATRIX / 2 - X[:, :1]
    assert sorted(got) == ["layers_0", "layers_1", "pooled"]
    assert_close(got["pooled"], want)
    assert_close(got["layers_1"], want * 3)


def test_the_trace_is_chosen_by_its_ops_and_by_the_given_shape(tmp_path):
    def predict(x, noisy):
        return tf.nn.dropout(x, 0.5) + 1 if noisy else x * x.shape[1]

    traces = [(tf.TensorSpec([1, size]), noisy) for noisy in (True, False) for size in (2, 3)]
    result = convert(module_with(tmp_path / "saved", traces, predict=predict), tmp_path, inputs={"x": (1, 3)})
    assert_close(run_onnx(result.onnx_path, x=X)["output_0"], X * 3)


@pytest.mark.parametrize(
    ("traces", "methods", "words"),
    [
        ([(SPEC, True)], {"__call__": lambda x, training: x + 1}, "only for training"),
        ([(SPEC, 2), (SPEC, 3)], {"__call__": lambda x, gain: x * gain}, "several forms"),
        ([(SPEC,)], {"encode": lambda x: x + 1, "decode": lambda x: x - 1}, "decode, encode"),
        ([], {"__call__": lambda x: x + 1}, "no method that was traced"),
    ],
)
def test_no_trace_is_guessed(tmp_path, traces, methods, words):
    with pytest.raises(migrate.InputError, match=words):
        convert(module_with(tmp_path / "saved", traces, **methods), tmp_path)
    if "decode" in methods:
        result = convert(tmp_path / "saved", tmp_path, signature="decode")
        assert_close(run_onnx(result.onnx_path, x=X)["output_0"], X - 1)


def test_a_method_writes_no_file(tmp_path):
    def call(x):
        tf.io.write_file(str(tmp_path / "marker"), "written")
        return x + 1

    convert(module_with(tmp_path / "saved", [(SPEC,)], __call__=call), tmp_path)
    assert not (tmp_path / "marker").exists()


def lookups(package):
    layers, vocabulary = package.layers, [7, 3, 12]
    ids = package.Input((2,), dtype="int64", name="ids")
    plain = layers.IntegerLookup(vocabulary=vocabulary, num_oov_indices=3, mask_token=0)(ids)
    found = {"plain": plain, "back": layers.IntegerLookup(vocabulary=vocabulary, invert=True)(plain)}
    for mode in ("multi_hot", "count", "tf_idf"):
        extra = {"idf_weights": [0.5, 2.0, 3.0]} if mode == "tf_idf" else {}
        found[mode] = layers.IntegerLookup(vocabulary=vocabulary, output_mode=mode, **extra)(ids)
    found["bins"] = layers.CategoryEncoding(3, "count")(layers.Discretization([2.5, 7.0])(ids))
    return package.Model(ids, {name: layers.Identity(name=name)(value) for name, value in found.items()})


@pytest.mark.parametrize(("package", "form"), [(tf_keras, "saved"), (tf_keras, "m.h5"), (keras, "m.keras")])
def test_numeric_lookup_layers(tmp_path, package, form):
    (model := lookups(package)).save(tmp_path / form)
    got = run_onnx(convert(tmp_path / form, tmp_path, data={"ids": IDS}).onnx_path, ids=IDS)
    for name, want in model(IDS).items():
        assert_close(got[name], np.asarray(want))


def test_a_mutable_table_beside_state(tmp_path):
    table, total = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1), tf.Variable(0.0, name="total")
    table.insert(np.int64([7, 3]), [0.5, 2.0])

    @tf.function(input_signature=[tf.TensorSpec(IDS.shape, tf.int64, "ids")])
    def reading(ids):
        return {"y": table.lookup(ids) + total.assign_add(1.0)}

    @tf.function(input_signature=reading.input_signature)
    def learning(ids):
        found = table.lookup(ids)
        table.insert(ids, found + 1)
        return found

    got = run_onnx(convert(reading, tmp_path).onnx_path, ids=IDS, total=np.array(4, "f"))["y"]
    assert_close(got, np.select([IDS == 7, IDS == 3], [5.5, 7], 4).astype("f"))
    with pytest.raises(migrate.ConversionError, match="contents are not in the graph"):
        convert(learning, tmp_path)


def test_the_tables_of_a_saved_model_of_tensorflow_1(tmp_path):
    (file := tmp_path / "vocabulary.txt").write_text("12\n7\n")
    with tf.Graph().as_default(), v1.Session() as session:
        ids = v1.placeholder(tf.int64, IDS.shape, "ids")
        listed = tf.lookup.KeyValueTensorInitializer(np.int64([3]), np.int64([2]))
        fillers = (listed, tf.lookup.TextFileInitializer(str(file), tf.int64, -2, tf.int64, -1))
        rows = sum(v1.lookup.StaticHashTable(filler, 0).lookup(ids) for filler in fillers)
        y = tf.gather(v1.Variable(MATRIX), rows, name="y")
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"ids": ids}, {"y": y}, v1.tables_initializer())
    got = run_onnx(convert(tmp_path / "saved", tmp_path).onnx_path, ids=IDS)["y"]
    assert_close(got, MATRIX[2 * (IDS == 3) + (IDS == 7)])
    (asset := tmp_path / "saved" / "assets" / file.name).unlink()
    asset.symlink_to(file)
    with pytest.raises(migrate.ConversionError, match="contents are not in the graph"):
        convert(tmp_path / "saved", tmp_path)


@pytest.mark.parametrize(("package", "policy"), [(tf_keras, "bfloat16"), (keras, "mixed_bfloat16")])
def test_a_bfloat16_policy(tmp_path, package, policy):
    layers, x = package.layers, noise(1, 6, 3)
    stack = [
        layers.Conv1D(8, 3, dtype=policy),
        layers.BatchNormalization(dtype=policy),
        layers.GRU(4, recurrent_initializer="uniform", dtype=policy),
    ]
    model = package.Sequential([package.Input((6, 3), name="x"), *stack])
    result = convert(model, tmp_path)
    assert result.verdict.startswith("ONNX matches TensorFlow (bfloat16 computed in float32);")
    (got,) = run_onnx(result.onnx_path, x=x).values()
    np.testing.assert_allclose(got, np.asarray(model(x), np.float32), atol=0.02)


def test_a_pair_of_casts_still_rounds(tmp_path):
    model = graph_def(lambda v1: tf.cast(tf.cast(v1.placeholder("float", [1, 3], "x"), "bfloat16"), "float", name="y"))
    result = convert(model, tmp_path)
    assert result.verdict.startswith("ONNX matches TensorFlow;")
    assert (run_onnx(result.onnx_path, x=X)["y"] == X.astype(tf.bfloat16.as_numpy_dtype).astype("f")).all()


def export_of_records(folder):
    """As an Estimator exports: parsed features, a hashed column with an embedding, an indicator, and class names."""
    spec = {
        "age": v1.FixedLenFeature([3], tf.float32),
        "word": v1.VarLenFeature(tf.string),
        "id": v1.VarLenFeature(tf.int64),
    }
    with tf.Graph().as_default(), v1.Session() as session:
        features = v1.parse_example(records := v1.placeholder(tf.string, [None]), spec)
        words = features["word"].with_values(tf.strings.to_hash_bucket_fast(features["word"].values, 3, "hash"))
        counts = (tf.reduce_sum(tf.one_hot(tf.sparse.to_dense(x, -1), 3), 1) for x in (words, features["id"]))
        y = tf.matmul(features["age"] + next(counts) + 2 * next(counts), v1.Variable(MATRIX), name="y")
        session.run(v1.global_variables_initializer())
        outputs = {"scores": y, "classes": tf.as_string(tf.argmax(y, 1))}
        v1.saved_model.simple_save(session, str(folder), {"inputs": records}, outputs)
        example = v1.train.Example()
        example.features.feature["age"].float_list.value[:] = X[0]
        example.features.feature["word"].bytes_list.value[:] = [b"a", b"b"]
        example.features.feature["id"].int64_list.value[:] = [2]
        return session.run([y, "hash:0"], {records: [example.SerializeToString()]})


def test_each_feature_of_a_record_is_an_input(tmp_path):
    want, ids = export_of_records(tmp_path / "saved")
    result = convert(tmp_path / "saved", tmp_path, inputs={"word": (1, 3)})
    assert [spec.name for spec in result.outputs] == ["y"]
    assert any("word (the ids that 'hash' gives, -1 for none)" in note for note in result.notes)
    assert_close(run_onnx(result.onnx_path, age=X, word=np.int64([[*ids, -1]]), id=np.int64([[2]]))["y"], want)


def test_a_partitioned_variable_of_a_hub_module(tmp_path):
    folder = tmp_path / "module"
    with tf.Graph().as_default(), v1.Session() as session:
        rows = v1.get_variable("rows", [4, 3], partitioner=v1.fixed_size_partitioner(3))
        y = tf.matmul(x := v1.placeholder(tf.float32, [1, 3], "x"), rows, transpose_b=True, name="y")
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(folder), {"x": x}, {"y": y})
        want = session.run(y, {x: X})
    (meta,) = (saved := SavedModel.FromString((folder / "saved_model.pb").read_bytes())).meta_graphs
    meta.ClearField("saver_def")
    for key in ("default", "another"):
        meta.signature_def[key].CopyFrom(meta.signature_def["serving_default"])
    del meta.signature_def["serving_default"]
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    assert_close(run_onnx(convert(folder, tmp_path).onnx_path, x=X)["y"], want)


def test_an_adapted_layer_is_not_taken_for_code(tmp_path):
    (lookup := tf_keras.layers.IntegerLookup()).adapt(IDS)
    model = tf_keras.Sequential(
        [tf_keras.Input([2], dtype=tf.int64, name="ids"), lookup, tf_keras.layers.Embedding(9, 3)]
    )
    model.save(tmp_path / "saved")
    (got,) = run_onnx(convert(tmp_path / "saved", tmp_path).onnx_path, ids=IDS[:1]).values()
    assert_close(got, model(IDS[:1]).numpy())


def with_signatures(folder, **functions):
    specs = {"first_state": [tf.TensorSpec([], tf.int32)], "step": []}
    traced = {key: tf.function(f).get_concrete_function(*specs.get(key, [SPEC])) for key, f in functions.items()}
    tf.saved_model.save(tf.Module(), str(folder), traced)
    return folder


def test_the_one_signature_that_takes_samples_is_the_model(tmp_path):
    others = {"first_state": lambda size: tf.zeros([size, 2]), "step": lambda: tf.constant(3)}
    saved = with_signatures(tmp_path / "saved", policy=lambda x: {"y": x @ MATRIX}, **others)
    assert_close(run_onnx(convert(saved, tmp_path).onnx_path, x=X)["y"], X @ MATRIX)
    with pytest.raises(migrate.InputError, match="graph of a SavedModel, under another name"):
        convert((saved / "saved_model.pb").rename(tmp_path / "policy.pb"), tmp_path)


def test_rival_signatures_get_flags_that_were_tried(tmp_path):
    saved = with_signatures(tmp_path / "saved", code=lambda x: {"y": x @ MATRIX}, score=lambda x: {"z": x * 2})
    with pytest.raises(migrate.InputError, match="--signature score --input x=1x3 --output z"):
        convert(saved, tmp_path)
    assert migrate.inspect(saved).command.endswith("--signature code --input x=1x3 --output y")


def test_a_type_of_a_missing_library_does_not_stop_the_signature(tmp_path):
    class Normal(tf.experimental.ExtensionType):
        __name__ = "tests.Normal"
        mean: tf.Tensor

    module = tf.Module()
    module.distribution = tf.function(lambda x: Normal(x @ MATRIX), [SPEC])
    action = tf.function(lambda x: {"y": module.distribution(x).mean}, [SPEC])
    tf.saved_model.save(module, str(tmp_path / "saved"), action.get_concrete_function())
    saved = SavedModel.FromString((file := tmp_path / "saved" / "saved_model.pb").read_bytes())
    for function in saved.meta_graphs[0].object_graph_def.concrete_functions.values():
        if function.output_signature.HasField("type_spec_value"):
            spec = function.output_signature.type_spec_value
            spec.type_spec_class, spec.type_spec_class_name = spec.REGISTERED_TYPE_SPEC, "missing.Normal"
    file.write_bytes(saved.SerializeToString())
    assert b"missing.Normal" in file.read_bytes()
    assert_close(run_onnx(convert(tmp_path / "saved", tmp_path).onnx_path, x=X)["y"], X @ MATRIX)
