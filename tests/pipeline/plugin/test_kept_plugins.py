"""Kept plugins: the node that is written, and the commands' logic around it."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import AttributeProto

import migrate
from tests.frontends.uff.files import Uff, random
from tests.helpers import cli
from tests.pipeline.plugin.model import FEATURES, OUTPUTS, SHAPE, convert, uff


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    monkeypatch.setenv("TRT_MIGRATE_LIBRARY", "tests.pipeline.plugin.on_cpu:WithPeaks")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return convert(tmp_path_factory.mktemp("plugin")).path


@pytest.fixture
def bundle(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "bundle")


@pytest.fixture
def flag(converted):
    return "--plugin", converted.parent / "libpeaks.so"


def kept(folder, source, *stated, **options):
    result = convert(folder, "kept", source, reference=None, plugin_outputs=stated, **options)
    graph = onnx.load(result.onnx_path).graph
    return graph, {node.name: node for node in graph.node if node.domain == "trt.plugins"}


def test_two_outputs_pass_every_command(bundle, flag):
    assert cli("build", bundle, *flag, "--runs", 2).exit_code == 0
    report = migrate.validate(bundle, plugins=flag[1:], runs=2)
    assert report.status == "validated"
    assert [(spec.name, spec.dtype, spec.shape) for spec in report.outputs] == [
        ("y", "float32", [2, 6, 5, 2]),
        ("peaks", "float32", FEATURES),
        ("peaks_1", "int32", [2, 4]),
    ]
    assert cli("bench", bundle, *flag, "--seconds", 0.01).exit_code == 0
    for command, flags in (("build", ()), ("validate", ()), ("bench", ("--plugin", bundle / "check.py"))):
        run = cli(command, bundle, *flags)
        assert run.exit_code == 2
        assert all(word in run.output for word in ("Peaks_TRT", "--plugin"))


@pytest.mark.parametrize("layout", ["nchw", "uff"])
def test_the_plugin_gets_nchw_in_every_io_layout(tmp_path, layout):
    assert convert(tmp_path, io_layout=layout, build=True, runs=2).status == "validated"


def test_a_wrong_field_is_a_mismatch(tmp_path):
    with pytest.raises(migrate.MismatchError, match="Check Peaks_TRT"):
        convert(tmp_path, pins={"peaks.first": 8}, build=True, runs=2)


def test_without_a_reference_nothing_is_validated(tmp_path, flag):
    result = convert(tmp_path, reference=None, build=True)
    assert (result.status, "the plugins are not proven" in result.verdict) == ("built", True)
    assert migrate.build(result.path, plugins=flag[1:]).status == "built"
    assert cli("bench", result.path, *flag, "--seconds", 0.01).exit_code == 0
    for words in (["validate"], ["build", "--require-gpu"]):
        run = cli(*words, result.path, *flag)
        assert (run.exit_code, "--reference" in run.output) == (2, True)


def test_diagnose_refuses(bundle):
    with pytest.raises(migrate.InputError, match="kept plugin Peaks_TRT"):
        migrate.diagnose(bundle)


def test_fields_keep_their_types_and_can_be_set(tmp_path):
    source = uff(gain=2, on=True, mode="fast", sizes=[1, 2], none=[])
    _, nodes = kept(tmp_path, source, *OUTPUTS, pins={"peaks.gain": 2.0, "peaks.plugin_version": 2})
    assert {a.name: AttributeProto.AttributeType.Name(a.type) for a in nodes["peaks"].attribute} == {
        **{"gain": "FLOAT", "offsets": "FLOATS", "first": "INT", "on": "INT", "sizes": "INTS"},
        **{"mode": "STRING", "plugin_version": "STRING"},
    }


def test_plugins_in_a_row_with_a_constant_and_an_unread_output(tmp_path):
    u = Uff()
    first = u.plugin("First_TRT", u.input(SHAPE), random(3, 2), "x", name="first")
    u.finish(u.plugin("Second_TRT", first, name="second"))
    stated = ("first=2x7", "first:1=2x1:int32", "second=2x3", "second:2=2x9:int32")
    graph, nodes = kept(tmp_path, bytes(u), *stated, outputs=["second_2"])
    assert [(len(node.input), len(node.output)) for node in nodes.values()] == [(3, 2), (1, 3)]
    assert [(value.name, value.type.tensor_type.elem_type) for value in graph.output] == [("second_2", 6)]
    assert [value.name for value in graph.input] == ["x"]


def test_a_concat_joins_all_outputs(tmp_path):
    u = Uff()
    u.finish(u.node("Concat", u.plugin("Parts_TRT", u.input(SHAPE), name="parts"), name="y", axis=1))
    graph, _ = kept(tmp_path, bytes(u), "parts=2x3", "parts:1=2x4")
    assert [size.dim_value for size in graph.output[0].type.tensor_type.shape.dim] == [2, 7]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"plugin_outputs": ["peak=2x4"]}, "names no kept plugin"),
        ({"plugin_outputs": ["peaks:1=2x4:complex"]}, "needs one shape"),
        ({"plugin_outputs": ["peaks:1"]}, "needs one shape"),
        ({"plugin_outputs": ["peaks=2x4", "peaks:0=2x4"]}, "repeats an output"),
        ({"plugin_outputs": OUTPUTS[:1], "outputs": ["peaks_1"]}, "--plugin-output peaks:1=SHAPE"),
        ({"plugin_outputs": [OUTPUTS[0], "peaks:1=2x5:int32"]}, r"int32\[2, 4\] in TensorFlow"),
        ({"plugin_outputs": [OUTPUTS[0], "peaks:1=2x4"]}, r"float32\[2, 4\] after the plugins"),
        ({"pins": {"peaks.first": 2**40}}, "cannot pass on"),
        ({"data": np.zeros([3, 6, 5, 2], np.float32)}, "shape"),
    ],
)
def test_bad_statements_are_refused(tmp_path, options, words):
    with pytest.raises(migrate.InputError, match=words):
        convert(tmp_path, **options)
    assert not (tmp_path / "proven").exists()
