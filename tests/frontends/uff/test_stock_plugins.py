"""The stock plugins: the export agrees with the evaluation, and both with TensorFlow where it has the same op."""

import re
from functools import partial

import numpy as np
import pytest

import migrate
from migrate.events import Log
from migrate.frontends.tensorflow.library import tf
from migrate.frontends.uff.file import read_uff
from migrate.frontends.uff.model import UffModel
from migrate.frontends.uff.schema import MetaGraph
from migrate.frontends.uff.stock.catalogue import CATALOGUE
from migrate.legacy import uff
from migrate.options import Options
from migrate.pipeline.legalising import legalised
from migrate.validation.cpu import CpuSession
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model
from tests.frontends.uff import drawn_plugins
from tests.frontends.uff.drawn import draw, read
from tests.frontends.uff.files import random as noise
from tests.helpers import save
from tests.pipeline.graphs import run_onnx, run_tensorflow


def exported_results(model, feed):
    exported = model.export()
    graph, _ = legalised(Graph(exported.builder, exported.outputs), exported, lambda _: None)
    return CpuSession(to_model(graph).SerializeToString()).run(feed)


@pytest.mark.parametrize("name", drawn_plugins.GRAPHS)
def test_a_drawn_plugin(name):
    content, feed, order = draw(name)
    model = read(content, feed, order)
    got = exported_results(model, feed)
    for output, want in model.reference().run(feed).items():
        assert want.dtype.kind == "i" or len(np.unique(want)) > 2
        np.testing.assert_allclose(got[output], want, rtol=1e-4, atol=1e-4, strict=True)
    assert not [warning for warning in model.log.warnings if "compiled into" not in warning]


def run(function, **options):
    """Return the inputs of a drawn graph, and its outputs in ONNX Runtime."""
    content, feed, order = drawn_plugins.drawn(partial(function, **options), np.random.default_rng(5))
    return list(feed.values()), list(exported_results(read(content, feed, order), feed).values())


def test_every_plugin_is_drawn():
    assert {node.op for name in drawn_plugins.GRAPHS for node in read(*draw(name)).order} >= set(CATALOGUE)


def tensorflow_crops(planar, boxes, size):
    images = np.repeat(np.arange(len(boxes)), boxes.shape[1])
    crops = tf.image.crop_and_resize(planar.transpose(0, 2, 3, 1), boxes.reshape(-1, 4), images, size).numpy()
    return crops.transpose(0, 3, 1, 2).reshape(*boxes.shape[:2], -1, *size)


def test_crop_and_resize_is_tensorflows():
    (x, boxes), (got,) = run(drawn_plugins.crop_and_resize, height=4)
    np.testing.assert_allclose(got, tensorflow_crops(x, boxes, got.shape[3:]), atol=1e-5)
    assert 0 < (got == 0).mean() < 0.5


def test_a_file_with_only_pooled_size_gets_mask_rcnns_own_alignment():
    def graph(d):
        inputs = d.feed(d.boxes(40)), *(d.uniform(3, 16 >> level, 24 >> level) for level in range(4))
        return d.plugin("PyramidROIAlign_TRT", *inputs, pooled_size=3)

    (boxes, *maps), (got,) = run(graph)
    sides = 1024 * np.sqrt((boxes[..., 2:] - boxes[..., :2]).prod(2))
    levels = np.round(4 + np.log2(sides / 224)).clip(2, 5)
    assert set(levels.flat) == {2, 3, 4, 5}
    for level, x in enumerate(maps, 2):
        np.testing.assert_allclose(got[levels == level], tensorflow_crops(x, boxes, (3, 3))[levels == level], atol=1e-5)


def test_batched_nms_is_tensorflows_if_all_boxes_compete():
    def graph(d):
        fields = {"numClasses": 3, "shareLocation": 1, "backgroundLabelId": -1, "topK": 40, "keepTopK": 30}
        inputs = d.feed(d.boxes(40, 1, spill=0.1)), d.scores(40, 3)
        return d.plugin("BatchedNMS_TRT", *inputs, scoreThreshold=0.75, iouThreshold=0.3, **fields)

    inputs, (count, boxes, scores, classes) = run(graph)
    want = tf.image.combined_non_max_suppression(*inputs, 30, 30, 0.3, 0.75)
    assert count.tolist() == want.valid_detections.numpy().tolist()
    np.testing.assert_allclose(boxes, want.nmsed_boxes, atol=1e-6)
    np.testing.assert_array_equal(classes, np.where(scores > 0, want.nmsed_classes, -1))
    assert (classes == -1).any()


@pytest.mark.parametrize("fields", [{}, {"isNormalized": 0}])
def test_an_inverted_box_is_suppressed_as_the_upright_one(fields):
    def graph(d):
        inputs = (
            d.feed(np.array([[[[0.1, 0.1, 0.6, 0.6]], [[0.6, 0.1, 0.1, 0.6]]]])),
            d.feed(np.array([[[0.9], [0.8]]])),
        )
        limits = {"topK": 2, "keepTopK": 2, "scoreThreshold": 0.0, "iouThreshold": 0.9}
        return d.plugin(
            "BatchedNMS_TRT", *inputs, numClasses=1, shareLocation=1, backgroundLabelId=-1, **limits, **fields
        )

    assert run(graph)[1][0].item() == 1


def test_flatten_concat_puts_its_length_on_its_axis():
    assert run(drawn_plugins.flatten_concat, axis=2)[1][0].shape == (2, 1, 12, 1)


def test_a_layer_plugin_takes_the_channels_of_an_nhwc_graph():
    def graph(d):
        x = d.node("Pool", d.uniform(5, 6, 3), orders="N+C", func="max", kernel=[1, 1], strides=[1, 1])
        return d.plugin("Normalize_TRT", x, weights=[1.0, 2.0, 3.0], acrossSpatial=0, channelShared=0, eps=1e-10)

    content, feed, _ = drawn_plugins.drawn(graph, np.random.default_rng(0))
    (got,) = exported_results(read(content, feed, "NHWC"), feed).values()
    np.testing.assert_allclose(got, tf.nn.l2_normalize(feed["x0"], 3) * [1, 2, 3], atol=1e-5)


def test_a_norm_over_the_image_is_divided_by_the_weights_of_its_channels():
    def graph(d):
        x = d.feed(np.full((1, 2, 1, 2), 3.0))
        return d.plugin("Normalize_TRT", x, weights=[2.0, 0.25], acrossSpatial=1, channelShared=0, eps=0.0)

    content, feed, order = drawn_plugins.drawn(graph, np.random.default_rng(0))
    (got,) = exported_results(read(content, feed, order), feed).values()
    np.testing.assert_allclose(got.ravel(), [0.25, 0.25, 2, 2])


BOX_HEAD_CONFIG = """
import graphsurgeon as gs

def preprocess(graph):
    crops = gs.create_plugin_node("crops", op="CropAndResize", crop_height=3, crop_width=4)
    graph.collapse_namespaces({"cropping": crops})
    graph.node_map["crops"].input[:] = ["features", "boxes"]
    graph.remove(["fold", "between", "flat"])
    for source, reader in (("crops", "conv"), ("conv", "deconv"), ("deconv", "dense")):
        graph.node_map[reader].input.insert(0, source)
"""


def test_a_box_head_without_its_reshapes_computes_what_tensorflow_did(tmp_path):
    """The config deletes them and connects each layer's data first, as that of sampleUffMaskRCNN does."""

    def model(tf):
        image, boxes = tf.placeholder(tf.float32, [2, 8, 9, 3], "image"), tf.placeholder(tf.float32, [2, 5, 4], "boxes")
        features = tf.nn.conv2d(image, noise(1, 1, 3, 4), 1, "SAME", name="features")
        with tf.name_scope("cropping"):
            x = tf.image.crop_and_resize(features, tf.reshape(boxes, [-1, 4]), np.repeat([0, 1], 5), [3, 4])
        x = tf.nn.conv2d(tf.reshape(x, [-1, 3, 4, 4], "fold"), noise(2, 2, 4, 6), 1, "VALID", name="conv")
        x = tf.reshape(x, [-1, 2, 3, 6], "between")
        shape = tf.raw_ops.Shape(input=x)
        x = tf.nn.conv2d_transpose(x, noise(3, 2, 2, 6), tf.stack([shape[0], 5, 6, 2]), 2, "VALID", name="deconv")
        tf.nn.softmax(tf.matmul(tf.reshape(x, [-1, 60], "flat"), noise(60, 3), name="dense"), name="classes")

    frozen, feed = save(tmp_path, model), {"image": noise(2, 8, 9, 3), "boxes": np.abs(noise(2, 5, 4)) % 1}
    (config := tmp_path / "config.py").write_text(BOX_HEAD_CONFIG)
    content = uff.from_tensorflow_frozen_model(frozen, ["classes"], config)
    result = migrate.convert(content, tmp_path / "out", data=feed, build=False)
    got = run_onnx(result.onnx_path, **feed)["classes"]
    np.testing.assert_allclose(got, run_tensorflow(frozen, "classes", feed).reshape(2, 5, 3), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("function", "options", "output"),
    [
        pytest.param(drawn_plugins.faster_rcnn, {"order": "N+C"}, "classes", marks=pytest.mark.long),
        (drawn_plugins.mask_rcnn, {}, "masks"),
        pytest.param(drawn_plugins.mask_rcnn, {"tao": True}, "masks", marks=pytest.mark.long),
        (drawn_plugins.batched_nms, {"scale": 12.0, "isNormalized": 0}, "NMS_3"),
    ],
)
def test_a_detector_converts_for_a_range_of_batches(tmp_path, function, options, output):
    content, feed, _ = drawn_plugins.drawn(partial(function, **options), np.random.default_rng(0))
    inputs = {name: "1x{0}..3x{0}".format("x".join(map(str, x.shape[1:]))) for name, x in feed.items()}
    result = migrate.convert(content, tmp_path / "out", inputs=inputs, data=feed, build=False)
    (found,) = [c for c in result.comparisons if c.output == output]
    assert re.fullmatch(r"(\d+) of \1 detections matched", found.note)
    assert 6 <= found.total <= 72


def test_numbers_that_the_file_lacks_are_named():
    assert "anchors of 32 to 512 pixels" in read(*draw("plugin_proposal_layer")).log.warnings[0]


@pytest.mark.parametrize(
    ("name", "field", "value", "message"),
    [
        ("proposal", "post_nms_top_n_u_int", 1 << 40, "post_nms_top_n=1099511627776, outside 1..65536"),
        ("detection_layer", "num_classes_u_int", 9, "the deltas should be 48 x 36 numbers"),
        ("region", "num_u_int", 9, "channels do not hold 9 boxes"),
        ("pyramid_align_legacy", "pooled_size_u_int", 1, "pooled_size=1"),
    ],
)
def test_a_field_that_cannot_be_right_is_named(tmp_path, name, field, value, message):
    meta = MetaGraph.FromString(draw(f"plugin_{name}")[0])
    meta.graphs[0].nodes[-2].fields[field].i = value
    with pytest.raises(migrate.InputError, match=message):
        migrate.convert(meta.SerializeToString(), tmp_path / "out", build=False)


def test_a_library_of_the_users_own_keeps_the_plugin():
    model = UffModel(read_uff(draw("plugin_proposal_layer")[0]), Options(plugins=["own.so"]), Log())
    assert [node.op for node in model.unknown] == ["_ProposalLayer_TRT"]
