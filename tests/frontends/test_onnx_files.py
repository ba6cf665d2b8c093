"""ONNX files as other tools write them, against ONNX Runtime on the original."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from migrate.events import Log
from migrate.frontends.read import read
from migrate.options import Options
from migrate.pipeline.targeting import rewritten
from migrate.targets import RTX, Target
from rewrites import driver
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model
from rewrites.legalise.steps import legalise
from rewrites.order import DEFAULT
from tests.frontends.tensorflow.ops.trials import Trial
from tests.helpers import cli, weights

CONSTANTS = {
    **{name: np.int64(number) for number, name in enumerate(["last", "zero", "one", "two", "three"], -1)},
    "many": np.int64(40),
    **{f"axis{axis}": np.int64([axis]) for axis in range(3)},
    "yes": np.True_,
    "nought": np.float32(0),
    "w": weights(4, 4),
    "kernel": weights(4, 4, 3),
    "cells": weights(2, 12, 4),
    "loops": weights(2, 12, 3),
    "image": weights(2, 3, 5, 6),
    "twice": np.float32([1, 1, 2.5]),
    "wider": np.float32([1, 1, 1, 2]),
    "crops": np.int64([-1, 2, 1, -1]),
    "borders": np.int64([0, 0, 1, 0, 0, 2]),
}
START = "shape = Shape(x) n = Gather(shape, zero) first = Gather(x, zero) "
STEP = "row = Gather(x, i) mixed = MatMul(h, w) sum = Add(row, mixed) next = Tanh(sum) "
KEPT = "column = Gather<axis=1>(x, zero) is = Greater(column, nought) kept = Compress<axis=0>(x, is) "
SOME = f"{KEPT} all = Concat<axis=0>(kept, x) turned = Transpose(all) frames = Unsqueeze(turned, axis0) "
BOXES = (
    f"{KEPT} boxes = Mul(kept, kept) wide = Add(boxes, boxes) side = Gather<axis=1>(kept, one) "
    "is_first = Less(side, nought) which = Cast<to=7>(is_first) "
)
MODELS = {
    "a loop of tf2onnx": f"""{START} c, h9, w9, y = Loop("", yes, zero, first, w) <body = b (
        int64 unread, bool go, int64 i, float[4] h, float[4, 4] own) =>
        (bool on, int64 j, float[4] next, float[4, 4] own, float[4] out) {{
        {STEP} j = Add(i, one) a = Cast<to=1>(j) z = Cast<to=1>(n) on = Less(a, z) out = Identity(next) }}>""",
    "a list that is stacked": f"""{START} none = SequenceEmpty() h9, all = Loop(n, yes, first, none) <body = b (
        int64 i, bool go, float[4] h, seq(float[4]) list) => (bool on, float[4] next, seq(float[4]) more) {{
        {STEP} more = SequenceInsert(list, next) on = Identity(go) }}>
        y = ConcatFromSequence<axis=1, new_axis=1>(all)""",
    "a list that is read": f"""{START} some = SequenceConstruct(first) all = Loop(n, yes, some) <body = b (
        int64 i, bool go, seq(float[4]) list) => (bool on, seq(float[4]) more) {{ h = SequenceAt(list, last)
        {STEP} more = SequenceInsert(list, next) on = Identity(go) }}> y = ConcatFromSequence<axis=0>(all)""",
    "a list of rows": f"""{START} rows = SplitToSequence<keepdims=0>(x, one) count = SequenceLength(rows)
        y = Loop(count, yes, first) <body = b (int64 i, bool go, float[4] h) => (bool on, float[4] next) {{
        row = SequenceAt(rows, i) next = Mul(h, row) on = Identity(go) }}>""",
    "a loop with a break": f"""{START} h9, y = Loop(many, yes, first) <body = b (int64 i, bool go, float[4] h) =>
        (bool on, float[4] next, float[4] out) {{ mixed = MatMul(h, w) next = Sin(mixed) out = Identity(next)
        best = ArgMax<keepdims=0>(next) on = Greater(best, zero) }}>""",
    "a tensor that grows": """y = Loop(many, yes, x) <body = b (int64 i, bool go, float[?, 4] past) =>
        (bool on, float[?, 4] more) { near = Einsum<equation="qd,kd->kq">(past, past) mixed = MatMul(near, past)
        row = Gather(mixed, axis0) new = Sin(row) more = Concat<axis=0>(past, new) total = ReduceSum<keepdims=0>(new)
        on = Greater(total, nought) }>""",
    "a scan": f"""{START} h9, y = Scan(first, x) <num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
        body = b (float[4] h, float[4] row) => (float[4] next, float[4] out) {{
        next = Add(h, row) out = Neg(next) }}>""",
    "a branch that would fail": f"""{START} long = Greater(n, three) y = If(long) <
        then_branch = a () => (float[4] p) {{ p = Gather(x, three) }},
        else_branch = b () => (float[4] q) {{ q = Identity(first) }}>""",
    "regions": f"{BOXES} y = RoiAlign<output_height=2, output_width=3, sampling_ratio=2>(image, wide, which)",
    "regions on a grid of their own": f"""{BOXES} y = RoiAlign<output_height=2, mode="max", spatial_scale=2.0,
        coordinate_transformation_mode="output_half_pixel">(image, wide, which)""",
    "a border that crops": 'p = Pad(x, crops) q = Pad<mode="edge">(x, crops) y = Add(p, q)',
    "distinct values": "whole = Round(x) values, places, y, times = Unique(whole)",
    "layers over a chosen length": f"""{SOME} padded = Pad<mode="reflect">(frames, borders)
        c = Conv<strides=[2]>(padded, kernel) long = Resize<mode="linear">(c, "", twice)
        scale = Gather(w, one) y = InstanceNormalization(long, scale, scale)""",
    "an LSTM over a chosen length": f"""{SOME} steps = Transpose<perm=[2, 0, 1]>(frames)
        rows, h = LSTM<hidden_size=3, direction="bidirectional">(steps, cells, loops) y = Add(rows, h)""",
}
UNEVEN = f"""{START} none = SequenceEmpty() all = Loop(n, yes, none) <body = b (int64 i, bool go, seq(float[?]) list) =>
    (bool on, seq(float[?]) more) {{ row = Gather(x, i) is = Greater(row, nought) part = Compress(row, is)
    more = SequenceInsert(list, part) on = Identity(go) }}> y = ConcatFromSequence<axis=0>(all)"""


def saved(folder, nodes, shape="T, 4", opset=17, **constants):
    imports = f'["" : {opset}' + ', "com.microsoft" : 1' * ("com.microsoft" in nodes)
    model = onnx.parser.parse_model(
        f"<ir_version: 8, opset_import: {imports}]> g (float[{shape}] x) => (float[?] y) {{ {nodes} }}"
    )
    model.graph.output[0].ClearField("type")
    for name, value in {**CONSTANTS, **constants}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def trials(path, samples):
    """The converted model for TensorRT-RTX and for 8.5."""
    ends = [list(samples[end].shape) for end in (0, -1)]
    model = read(path, Options(inputs={"x": ends}), Log())
    feeds, exported = [{"x": x} for x in samples], model.export()
    expected = list(map(model.reference().run, feeds))
    sizes = zip(exported.builder.inputs[0].shape, *ends, strict=True)
    exported.builder.ranges.update({size: (low, high) for size, low, high in sizes if low < high})
    graph = driver.run(legalise(Graph(exported.builder, exported.outputs)), DEFAULT).graph
    for target in (RTX, Target((8, 5))):
        yield Trial(to_model(rewritten(graph, target, pytest.fail)[0]).SerializeToString(), feeds, expected, 0, "")


def rows(ranged):
    """Samples in which no row, some rows and all rows start above zero."""
    samples = [weights(n if ranged else 5, 4, seed=seed) * 2 for seed, n in enumerate((3, 3, 4, 6, 7))]
    return [-abs(samples[0]), *samples, abs(samples[-1])]


@pytest.mark.parametrize("ranged", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_models(name, ranged, tmp_path):
    for trial in trials(saved(tmp_path, MODELS[name]), rows(ranged)):
        assert not trial.faults_in_onnx_runtime()


@pytest.mark.gpu
@pytest.mark.parametrize("ranged", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_engines(name, ranged, tmp_path):
    assert not next(trials(saved(tmp_path, MODELS[name]), rows(ranged))).faults_on_the_gpu()


def test_a_list_of_tensors_of_different_sizes_needs_a_fixed_count(tmp_path):
    path = saved(tmp_path, UNEVEN)
    assert not next(trials(path, rows(False))).faults_in_onnx_runtime()
    result = cli("convert", path, "-o", tmp_path / "out", "--input", "x=2x4..6x4", "--no-build")
    assert result.exit_code == 3
    assert "different sizes" in result.output


def test_a_loop_of_opset_18_suits_older_targets(tmp_path):
    nodes = (
        MODELS["a loop of tf2onnx"].replace("Identity(next)", "ReduceMax(next, axis0)").replace("[4] out", "[1] out")
    )
    nodes = nodes.replace('Loop("", yes', "Loop(n, yes").replace("Gather(x, i)", "Gather(x, unread)")
    for trial in trials(saved(tmp_path, nodes, opset=18), rows(True)):
        assert not trial.faults_in_onnx_runtime()


NETWORK = """a = Conv<pads=[1, 1, 1, 1]>(x, k, bias) r = LeakyRelu(a) g = GlobalAveragePool(r) e = Sigmoid(g)
    t = Mul(r, e) s = Add(t, a) u = AveragePool<kernel_shape=[2, 2]>(s) v = MaxPool<kernel_shape=[2, 2]>(s)
    c = Concat<axis=1>(u, v) z = Resize<mode="linear">(c, "", wider)
    f = Flatten(z) h = Gemm(f, dense, bias) j = MatMul(h, w) y = Softmax(j)"""


@pytest.mark.parametrize("kind", ["QUInt8", "QInt8", "dynamic", "pairs"])
def test_what_onnx_runtime_has_quantised(kind, tmp_path):
    samples = [weights(n, 3, 4, 4, seed=n) for n in (1, 2, 3)]
    path = saved(tmp_path, NETWORK, "N, 3, 4, 4", 13, k=weights(4, 3, 3, 3), bias=weights(4), dense=weights(144, 4))
    model = onnx.load(path)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["N", 4]))
    if kind == "dynamic":
        quantization.quantize_dynamic(model, path, weight_type=quantization.QuantType.QUInt8)
    else:
        feeds = iter({"x": x} for x in samples)
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})()
        form = quantization.QuantFormat["QDQ" if kind == "pairs" else "QOperator"]
        codes = quantization.QuantType["QInt8" if kind == "pairs" else kind]
        options = {"per_channel": True, "reduce_range": True, "activation_type": codes}
        quantization.quantize_static(model, path, reader, form, **options)
    assert kind == "pairs" or {"ConvInteger", "QLinearConv"} & {node.op_type for node in onnx.load(path).graph.node}
    for_rtx, for_classic = trials(path, samples)
    assert not for_rtx.faults_in_onnx_runtime()
    assert not for_classic.faults_in_onnx_runtime()
    assert kind not in ("QUInt8", "pairs") or for_rtx.engine()


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("y = com.microsoft.Inverse(x)", "only ONNX Runtime has this op"),
        ("y = SplitToSequence(x)", "is a sequence"),
        ("maybe = Optional(x) y = OptionalGetElement(maybe)", "no optional values"),
        ("y = Concat(x, x)", "do not fit"),
        ("y = Loop(two, yes, x) <body = b (int64 i) => (int64 i) {}>", "its body does not have"),
        (MODELS["a list of rows"].replace("Mul(h, row)", "Unheard(h)"), "Cut"),
    ],
)
def test_refusals(nodes, words, tmp_path):
    result = cli("convert", saved(tmp_path, nodes), "-o", tmp_path / "out", "--input", "x=4x4", "--no-build")
    assert result.exit_code in (2, 3)
    assert words in result.output


@pytest.mark.parametrize(("declared", "kind"), [("seq(float[2])", "sequence"), ("string[2]", "string")])
def test_inputs_that_are_no_numbers(declared, kind, tmp_path):
    text = f'<ir_version: 8, opset_import: ["" : 17]> g ({declared} x) => ({declared} y) {{ y = Identity(x) }}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    result = cli("convert", tmp_path / "model.onnx", "-o", tmp_path / "out", "--no-build")
    assert result.exit_code == 3
    assert f"has the type {kind}" in result.output
