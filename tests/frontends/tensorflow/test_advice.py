"""The command that `inspect` prints converts as it stands."""

import shlex

import numpy as np
import pytest
import yaml
from tensorflow.python.ops import gen_audio_ops

import migrate
from migrate.zoo.draft import write_manifest
from tests.helpers import cli, graph_def, save, weights
from tests.pipeline.graphs import assert_close, noise, run_onnx


def head(tf, x, name="y"):
    return tf.tanh(x @ weights(x.shape[-1], 5), name)


def cnn(tf, image):
    return head(tf, tf.reduce_mean(tf.nn.conv2d(image, weights(3, 3, 3, 4), 1, "SAME"), [1, 2]))


def strings(tf):
    return tf.placeholder(tf.string, [None], "text")


def decoded_in_a_loop(tf):
    def decode(text):
        image = tf.io.decode_image(tf.io.decode_base64(text), 3, expand_animations=False)
        return tf.image.resize_images(image, [6, 8])

    cnn(tf, tf.identity(tf.map_fn(decode, strings(tf), tf.float32), "images"))


def decoded_in_an_old_loop(tf):
    tf.disable_control_flow_v2()
    try:
        decoded_in_a_loop(tf)
    finally:
        tf.enable_control_flow_v2()


def decoded_at_any_size(tf):
    cnn(tf, tf.cast(tf.image.decode_png(tf.placeholder(tf.string, [], "text"), 3), tf.float32)[None])


def parsed(tf):
    features = tf.parse_example(strings(tf), {key: tf.FixedLenFeature([2], tf.float32) for key in "ab"})
    head(tf, tf.concat([features["a"], features["b"]], 1))


def words_in_and_out(tf):
    ids = tf.strings.to_hash_bucket_fast(strings(tf), 12, "ids")
    tf.gather(list("abcde"), tf.argmax(head(tf, tf.gather(weights(12, 4), ids)), 1, name="best"), name="word")


def python_at_both_ends(tf):
    x = tf.py_func(np.sort, [tf.placeholder(tf.float32, [None, 4], "x")], tf.float32, name="sorted")
    tf.py_func(np.sort, [tf.tanh(x @ weights(4, 5), "y")], tf.float32)


def sampled(tf):
    mean = head(tf, tf.placeholder(tf.float32, [None, 4], "x"), "mean")
    head(tf, mean + tf.random_normal(tf.shape(mean)))


def drawn_action(tf):
    tf.random.categorical(head(tf, tf.placeholder(tf.float32, [None, 4], "x")), 1)


def keyword(tf):
    audio, rate = tf.audio.decode_wav(tf.placeholder(tf.string, [], "wav"), 1, 800)
    head(tf, tf.reshape(gen_audio_ops.mfcc(gen_audio_ops.audio_spectrogram(audio, 256, 128, True), rate), [1, 65]) / 99)


def fed_batch_size(tf):
    x = head(tf, tf.placeholder(tf.float32, [None, 4], "x"), "h")
    tf.add(x, tf.ones([tf.placeholder(tf.int32, [], "batch"), 5]), "y")


WAYS = {
    decoded_in_a_loop: ([[1, 6, 8, 3]], ["y"], []),
    decoded_in_an_old_loop: ([[1, 6, 8, 3]], ["y"], []),
    decoded_at_any_size: ([[224, 224, 3]], ["y"], []),
    parsed: ([[1, 2], [1, 2]], ["y"], []),
    words_in_and_out: ([[1]], ["best"], []),
    python_at_both_ends: ([[1, 4]], ["y"], []),
    sampled: ([[1, 4], [1, 5]], ["y"], []),
    drawn_action: ([[1, 4]], ["y"], []),
    keyword: ([[800, 1]], ["y"], [16000]),
    fed_batch_size: ([[1, 4]], ["y"], [1]),
}


def converts(command, folder):
    run = cli(*shlex.split(command)[1:], "-o", folder / "out", "--no-build")
    assert run.exit_code == 0, run.output


@pytest.mark.parametrize("model", WAYS)
def test_the_command_gets_around_what_does_not_convert(tmp_path, model):
    found = migrate.inspect(save(tmp_path, model))
    assert found.problem
    assert found.remedy
    chosen = [spec.opt_shape for spec in found.inputs], [spec.name for spec in found.outputs], [*found.pins.values()]
    assert chosen == WAYS[model]
    converts(found.command, tmp_path)


def test_a_custom_op_gives_the_type_and_the_shape_that_its_readers_take(tmp_path):
    def model(tf):
        x = tf.identity(tf.placeholder(tf.uint8, [1, 9, 9, 2], "x"), "custom")
        tf.nn.conv2d(tf.cast(x, tf.float32), weights(3, 3, 2, 4), 1, "SAME")

    graph = graph_def(model)
    del graph.node[1].attr["T"]
    graph.node[1].op = "Unpacked"
    (tmp_path / "model.pb").write_bytes(graph.SerializeToString())
    found = migrate.inspect(tmp_path / "model.pb")
    assert [(spec.name, spec.dtype, spec.opt_shape) for spec in found.inputs] == [("custom", "uint8", [1, 224, 224, 2])]
    converts(found.command, tmp_path)


def test_convert_prints_both_sides_of_a_node_and_keeps_the_range(tmp_path):
    def model(tf):
        x = head(tf, tf.placeholder(tf.float32, [None, 4], "x"), "before")
        head(tf, tf.math.zeta(x, x, "zeta"))

    path = save(tmp_path, model)
    run = cli("convert", path, "--input", "x=1x4..3x4", "-o", tmp_path / "out")
    lines = [line.partition(":  ")[2] for line in run.output.splitlines() if line.strip().startswith("To ")]
    assert lines == ["--input zeta=1x5..3x5 --output y", "--input x=1x4..3x4 --output before"]
    assert "with 1 layer(s) that have weights" in run.output
    converts(f"trt-migrate convert {path} {lines[0]}", tmp_path)
    x = noise(2, 5)
    assert_close(run_onnx(tmp_path / "out" / "model.onnx", zeta=x)["y"], np.tanh(x @ weights(5, 5)))


def test_a_guess_is_named_beside_the_flags_that_hold_it(tmp_path):
    for model, is_guessed in ((decoded_at_any_size, True), (decoded_in_a_loop, False)):
        run = cli("convert", save(tmp_path, model), "-o", tmp_path / model.__name__)
        assert (run.exit_code, run.output.count("To start"), "is a guess" in run.output) == (3, 1, is_guessed)


def test_no_cut_is_printed_where_none_keeps_a_layer(tmp_path):
    found = migrate.inspect(save(tmp_path, lambda tf: tf.identity(tf.strings.length(strings(tf)), "y")))
    assert found.problem
    assert found.remedy is None


@pytest.mark.long
def test_a_drafted_manifest_has_the_cut(tmp_path):
    (tmp_path / "zoo").mkdir()
    save(tmp_path / "zoo", words_in_and_out)
    (entry,) = yaml.safe_load(write_manifest(tmp_path / "zoo", tmp_path / "zoo.yaml", jobs=1).read_text())["models"]
    assert (entry["inputs"], entry["outputs"]) == ({"ids": "1"}, ["best"])
    assert "cannot take strings" in entry["note"]


def test_a_sparse_feature_keeps_its_embedding(tmp_path):
    def model(tf):
        words = tf.parse_example(strings(tf), {"word": tf.VarLenFeature(tf.string)})["word"]
        ids = words.with_values(tf.strings.to_hash_bucket_fast(words.values, 12, "ids"))
        head(tf, tf.nn.safe_embedding_lookup_sparse(tf.constant(weights(12, 4)), ids))

    converts(migrate.inspect(save(tmp_path, model)).command, tmp_path)
    found = run_onnx(tmp_path / "out" / "model.onnx", ids=np.array([7], np.int64))["y"]
    assert_close(found, np.tanh(weights(12, 4)[[7]] @ weights(4, 5)))


@pytest.mark.parametrize("is_old", [True, False])
def test_a_decoder_with_a_built_in_batch_and_a_fed_length(tmp_path, is_old):
    def model(tf):
        state = head(tf, tf.placeholder(tf.float32, [None, 4], "x"), "encoded")
        lengths = tf.placeholder(tf.int32, [None], "lengths")

        def step(time, done, state, rows):
            following = tf.where(done, state, head(tf, tf.concat([tf.ones([3, 2]), state], 1)))
            return time + 1, done | (time + 1 >= lengths), following, rows.write(time, following)

        start = [0, lengths <= 0, state, tf.TensorArray(tf.float32, 0, dynamic_size=True)]
        if is_old:
            tf.disable_control_flow_v2()
        try:
            rows = tf.while_loop(lambda time, done, *_: ~tf.reduce_all(done), step, start)[-1]
        finally:
            tf.enable_control_flow_v2()
        tf.identity(rows.stack(), "steps")

    found = migrate.inspect(save(tmp_path, model), outputs=["steps"])
    assert ([spec.opt_shape for spec in found.inputs], found.pins) == ([[3, 4]], {"lengths": [32] * 3})
    converts(found.command, tmp_path)
