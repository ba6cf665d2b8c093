"""Which variants a bundle gets, for which TensorRT and on which promise."""

import json

import numpy as np
import onnx
import pytest

import migrate
from rewrites.ir.serialise import to_model
from tests.rewrites.layers import conv, dense, drawn, graph_of


def converted(tmp_path, network, shape, **options):
    onnx.save(to_model(graph_of(network, shape)), tmp_path / "model.onnx")
    result = migrate.convert(tmp_path / "model.onnx", tmp_path / "out", build=False, **options)
    return result, {v["name"]: v for v in json.loads(result.to_json())["candidates"] if not v["reserve"]}


def pictures(shape, count=4):
    return [np.random.default_rng(seed).random(shape, np.float32) for seed in range(count)]


@pytest.mark.parametrize("finite", [False, True])
def test_zero_weights_need_the_promise_of_finite_inputs(tmp_path, finite):
    result, variants = converted(tmp_path, lambda x: conv(x, 40), (1, 4, 128, 128), finite=finite)
    assert ("fp32-finite" in variants) == finite
    assert any(("rest on --finite" if finite else "--finite adds a variant") in note for note in result.notes)
    assert not any(r["name"] == "convolve_in_blocks" for r in variants.get("fp32-tuned", {}).get("rewrites", ()))


@pytest.mark.parametrize("target", ["8.2", "8.5"])
def test_tensorrt_8_gets_its_own_tunings_and_no_zero_weights(tmp_path, target):
    _, variants = converted(tmp_path, lambda x: conv(conv(x, 40, 5), 3), (1, 1, 128, 128), target=target, finite=True)
    assert list(variants) == ["fp32", "fp32-tuned"]
    names = [record["name"] for record in variants["fp32-tuned"]["rewrites"]]
    assert (names, variants["fp32"]["chosen"]) == (["gather_window_rows", "add_window_rows"], True)


def test_tensorrt_10_gets_the_tunings_that_are_not_for_rtx_alone(tmp_path):
    def network(x):
        return conv(conv(x, 32, 1).apply("ConvTranspose", x.like(drawn(32, 8, 2, 2)), strides=[2, 2]), 40, 1)

    _, variants = converted(tmp_path, network, (1, 64, 128, 128), target="10")
    assert [record["name"] for record in variants["fp32-tuned"]["rewrites"]][:1] == ["convolve_into_subpixels"]
    assert {"ConvTranspose", "MatMul"}.isdisjoint(variants["fp32-tuned"]["ops"])
    assert variants["fp32"]["chosen"]


def deep(x):
    for _ in range(3):
        x = conv(x, 8, 1).apply("Relu")
    return x


@pytest.mark.parametrize(
    ("target", "tolerance", "has_int8"), [("8.5", 0.025, True), ("8.5", 0.0005, False), ("rtx", 0.025, False)]
)
def test_auto_reaches_int8_on_classic_tensorrt_where_the_tolerance_allows(tmp_path, target, tolerance, has_int8):
    shape, options = (1, 8, 8, 8), {"precision": "auto", "target": target, "rtol": tolerance, "atol": tolerance}
    result, variants = converted(tmp_path, deep, shape, data=pictures(shape), **options)
    assert ("int8" in variants) == has_int8
    assert any("INT8 is no variant" in note for note in result.notes) == (tolerance == 0.0005)


def test_layers_that_are_not_in_int8_can_run_in_fp16(tmp_path):
    def network(x):  # TensorRT has no INT8 kernel for groups of two.
        return conv(conv(conv(x, 8).apply("Relu"), 8, groups=4).apply("Relu"), 8)

    shape = (1, 8, 8, 8)
    _, variants = converted(tmp_path, network, shape, data=pictures(shape), precision="int8", target="8.5")
    plain, mixed = (variants[name]["ops"] for name in ("int8", "int8-fp16"))
    assert (plain.get("Cast"), mixed["Cast"], mixed["QuantizeLinear"]) == (None, 2, plain["QuantizeLinear"])


def cancelling(x):
    return dense(dense((x @ (10 * drawn(512, 64))).apply("Sin"), 64).apply("Relu"), 8)


@pytest.mark.parametrize(
    ("network", "target", "is_offered"), [(cancelling, "8.5", True), (cancelling, "rtx", False), (deep, "8.5", False)]
)
def test_tf32_is_offered_for_layers_that_only_the_tolerance_keeps_in_fp32(tmp_path, network, target, is_offered):
    shape = (1, 8, 8, 8) if network is deep else (16, 512)
    _, variants = converted(tmp_path, network, shape, data=pictures(shape), precision="fp16", target=target)
    assert any(variant["tf32_islands"] for variant in variants.values()) == is_offered
