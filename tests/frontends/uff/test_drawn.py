"""The drawn graphs: the export agrees with the evaluation, and `convert` warns where NVIDIA's parser does not."""

import numpy as np
import pytest

import migrate
from migrate.frontends.uff.lower import OPERATIONS
from migrate.validation.cpu import CpuSession
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model
from tests.frontends.uff.drawn import GRAPHS, draw, read

DIFFERENCES = {
    "softmax over another axis": """
        softmax_image-planar softmax_image-nhwc softmax_image-nchw softmax_with_axis-planar softmax_rank3-planar
        softmax_rank4-planar softmax_pooled-planar softmax_mean_kept-planar softmax_mean_kept-nchw
        softmax_mean_dropped-planar softmax_mean_old_file-planar softmax_flatten-planar flatten_softmax_pooled-planar
    """,
    "along the height": "lrn-planar lrn_wide-planar lrn_even-planar",
    "NHWC constant": "add_whole_image-planar add_whole_image_conv-planar",
    "negative axis": "concat_-1-planar concat_-1-nchw",
    "on the other side": "deconv_same_odd_size-planar",
    "flattened the axes": "flatten-planar softmax_flatten-planar",
    "as if it were interleaved": "flatten_input_dense-planar reshape_input_dense-planar",
    "lost the order": "gate_kept-planar gate_dropped-planar gate_reduce-planar gate_conv-planar",
    "second axis": "gather-planar",
    "padded other axes": "pad_input-planar pad_input-nhwc pad_scaled_input-planar",
    "padding's zeros": "pool_max_padded-planar",
    "dropped or flattened axes": "reduce_argmax-planar",
    "NHWC bounds": "slice-planar slice_conv-planar slice_shrunk-planar",
    "negative bounds": "slice_negative-nchw",
}
"""The graphs for which the parser of TensorRT 8.5 makes layers that compute something else, or that do not fit."""


def test_every_standard_operation_is_drawn():
    assert {node.op for name in GRAPHS for node in read(*draw(name)).order} >= set(OPERATIONS)
    assert {name for names in DIFFERENCES.values() for name in names.split()} <= set(GRAPHS)


@pytest.mark.parametrize("name", [name for name in GRAPHS if name != "detector-planar"])
def test_a_drawn_graph(name):
    content, feed, order = draw(name)
    model = read(content, feed, order)
    exported = model.export()
    got = CpuSession(to_model(Graph(exported.builder, exported.outputs)).SerializeToString()).run(feed)
    for output, want in model.reference().run(feed).items():
        np.testing.assert_allclose(got[output], want, rtol=1e-4, atol=1e-5, strict=True)
    causes = [cause for cause, names in DIFFERENCES.items() if name in names.split()]
    assert len(model.log.warnings) == len(causes), model.log.warnings
    assert all(cause in " ".join(model.log.warnings) for cause in causes)


@pytest.mark.parametrize(("name", "count"), [("softmax_mean_old_file-planar", 1), ("detector-planar", 0)])
def test_convert_says_if_results_will_differ(tmp_path, name, count):
    warnings = migrate.convert(draw(name)[0], tmp_path / "out", build=False).warnings
    assert sum("Results will differ from the old engine's: at '" in warning for warning in warnings) == count
