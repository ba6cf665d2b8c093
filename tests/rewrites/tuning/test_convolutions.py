"""A conversion offers a tuned variant of each slow kind of convolution, with the same values."""

import pytest

from migrate.bundle.folder import Bundle
from tests.helpers import weights
from tests.pipeline.graphs import assert_close, noise, run_onnx
from tests.rewrites.reports import report_of


def finite(tf, x):
    return tf.cast(x > 0, tf.float32)


def layer(kernel, inputs, outputs, stride=1, rate=1):
    w = weights(kernel, kernel, inputs, outputs) / kernel
    return lambda tf, x: tf.nn.relu(tf.nn.conv2d(finite(tf, x), w, stride, "SAME", dilations=rate) + weights(outputs))


def transposed(kernel, size):
    return lambda tf, x: tf.nn.conv2d_transpose(finite(tf, x), weights(kernel, kernel, 4, 8), [1, size, size, 4], 2)


@pytest.mark.parametrize(
    ("build", "shape", "rewrite"),
    [
        (layer(1, 256, 64), (2, 7, 7, 256), "multiply_instead_of_convolving"),
        (layer(3, 128, 128), (1, 7, 9, 128), "multiply_instead_of_convolving"),
        (layer(3, 128, 192, 2), (1, 8, 9, 128), "multiply_instead_of_convolving"),
        (layer(7, 3, 64, 2), (1, 256, 264, 3), "convolve_in_blocks"),
        (layer(9, 32, 3), (1, 384, 384, 32), "convolve_in_blocks"),
        (transposed(3, 131), (1, 66, 66, 8), "convolve_into_subpixels"),
        (transposed(4, 132), (1, 66, 66, 8), "convolve_into_subpixels"),
    ],
)
def test_a_convolution_is_tuned(tmp_path, build, shape, rewrite):
    report, _ = report_of(tmp_path, build, shape)
    plain, tuned, *_ = report["candidates"]
    assert rewrite in [record["name"] for record in tuned["rewrites"]]
    assert (plain["file"], plain["chosen"], plain["rewrites"]) == ("model.onnx", True, [])
    x, bundle = noise(*shape), Bundle.open(tmp_path / "out")
    with bundle.whole(bundle.report.candidates[1], tmp_path) as model:
        assert_close(run_onnx(model, x=x)["y"], run_onnx(bundle.onnx_path, x=x)["y"])


def test_a_short_sum_stays_a_convolution_on_classic_tensorrt(tmp_path):
    report, _ = report_of(tmp_path, layer(1, 256, 64), (2, 7, 7, 256), target="10")
    assert [variant["name"] for variant in report["candidates"]] == ["fp32", "fp32-unrewritten"]


def test_long_sums_for_few_pixels_are_a_product_on_classic_tensorrt(tmp_path):
    report, _ = report_of(tmp_path, layer(3, 128, 16, 2), (1, 5, 5, 128), target="8.5")
    assert [record["name"] for record in report["candidates"][1]["rewrites"]] == ["multiply_few_pixels"]
