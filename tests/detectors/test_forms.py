"""Each form of a suppression picks what NumPy picks, and the plugin is offered only where it would."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import migrate
from migrate.bundle.folder import Bundle
from migrate.diagnosis.network import Network
from migrate.pipeline.stored_model import check_file
from migrate.runtime import selection
from migrate.targets import Target
from migrate.validation.cpu import CpuSession
from rewrites.ir.builder import Builder
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model
from rewrites.legalise.suppression import suppress
from rewrites.targets.fitting import fit
from rewrites.targets.plugins import PLUGIN
from tests.detectors.cases import CASES, KINDS, SSD, drawn, expected, form, graph_of, samples
from tests.frontends.uff import files

CLASSIC = Target.parse("8.5")


def assert_gives(graph, pairs):
    session = CpuSession(to_model(graph).SerializeToString())
    for feed, want in pairs:
        got = session.run(feed)
        np.testing.assert_array_equal(got["number"], want["number"])
        np.testing.assert_allclose(got["rows"], want["rows"], 0, 1e-6)


@pytest.mark.parametrize("with_plugin", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_hard_inputs(name, with_plugin):
    graph = form(graph_of(*CASES[name]), CLASSIC, with_plugin)
    ops = graph.op_counts()
    assert (PLUGIN in ops, "CumSum" in ops) == (with_plugin, False)
    assert ("Loop" in ops) == (not with_plugin and name in ("looped", "tensorflow"))
    assert [kind for kind, (_, want) in samples(name).items() if not want["number"].any()] == ["empty"]
    assert_gives(graph, samples(name).values())


@pytest.mark.parametrize("n", [1, 2, 9, 10, 11, 21])
def test_lists_of_any_length(n):
    case = (2, n, 1, 3, replace(SSD, score_threshold=0.3))
    feeds = [drawn(kind, *case) for kind in KINDS]
    assert_gives(form(graph_of(*case), CLASSIC, False), [(feed, expected(feed, case[-1])) for feed in feeds])


@pytest.mark.parametrize("target", ["8.2", "10"])
@pytest.mark.parametrize("name", ["boxes_by_class", "tensorflow"])
def test_an_open_batch_on_other_targets(name, target):
    graph = form(graph_of("batch", *CASES[name][1:]), Target.parse(target), True)
    assert PLUGIN in graph.op_counts()
    onnx.checker.check_model(to_model(graph), full_check=True)
    assert_gives(graph, samples(name).values())


@pytest.mark.parametrize("change", [{"score_threshold": -0.1}, {"candidates": 10, "rows": 11}])
def test_no_plugin_where_it_would_differ(change):
    assert PLUGIN not in form(graph_of(1, 300, 1, 3, replace(SSD, **change)), CLASSIC, True).op_counts()


def test_no_plugin_for_soft_suppression():
    b = Builder()
    picks = suppress(b.input("boxes", "f4", [1, 9, 4]), b.input("scores", "f4", [1, 9]), 4, 0.5, 0.1, sigma=0.5)
    assert PLUGIN not in form(Graph(b, {"scores": picks[1]}), CLASSIC, True).op_counts()


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize(("shape", "axis"), [((5,), 0), ((129, 3), 0), ((2, 3, 5000), -1)])
def test_running_sums_need_no_loop(shape, axis, exclusive):
    b, x = Builder(), np.random.default_rng(0).integers(-(2**20), 2**20, shape, np.int32)
    graph = fit(Graph(b, {"y": b.input("x", np.int32, shape).cumsum(axis, exclusive=exclusive)}), CLASSIC)[0]
    assert "CumSum" not in graph.op_counts()
    got = CpuSession(to_model(graph).SerializeToString()).run({"x": x})["y"]
    np.testing.assert_array_equal(got, x.cumsum(axis) - exclusive * x)


def converted(folder, **options):
    (folder / "ssd.uff").write_bytes(bytes(files.ssd()))
    return Bundle.open(migrate.convert(folder / "ssd.uff", folder / "bundle", build=False, **options).path)


def test_a_bundle_offers_the_plugin_in_a_file_that_onnx_runtime_runs(tmp_path):
    bundle = converted(tmp_path, target="8.5", precision="auto")
    variants, sample = {variant.name: variant for variant in bundle.report.candidates}, next(bundle.samples())
    assert PLUGIN not in bundle.report.ops["final"]
    for name in ("fp32-plugin", "fp16-plugin"):
        assert variants[name].ops["Conv"] == 4  # Two layers, and the merged heads of each.
        with bundle.whole(variants[name], tmp_path) as path:
            network = Network.load(path)
        assert network.uses_half == (name == "fp16-plugin")
        got = CpuSession(network.cut(dict.fromkeys(network.outputs), {}).SerializeToString()).run(sample.inputs)
        assert all(comparison.passed for comparison in bundle.report.criteria.compare("onnx", got, sample.outputs))
        (call,) = (node for node in network.model.graph.node if node.op_type == PLUGIN)
        fields = {field.name: onnx.helper.get_attribute_value(field) for field in call.attribute}
        wanted = {"numClasses": 4, "backgroundLabelId": 0, "topK": 12, "keepTopK": 10, "shareLocation": 1}
        assert wanted.items() <= fields.items()


@pytest.mark.parametrize("target", ["rtx", "11"])
def test_a_target_without_the_plugin_is_offered_none(tmp_path, target):
    assert not [variant for variant in converted(tmp_path, target=target).report.candidates if PLUGIN in variant.ops]


def test_the_commands_work_once_the_plugin_is_chosen(tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_MIGRATE_LIBRARY", "tests.runtime.cpu_backend:OnCpu")
    monkeypatch.setattr(selection, "_beats", lambda result, _: result.error is None and PLUGIN in result.variant.ops)
    folder = converted(tmp_path, target="10", io_layout="uff").path
    assert migrate.build(folder, runs=1).status == "validated"
    bundle = Bundle.open(folder)
    assert PLUGIN in bundle.report.ops["final"]
    assert PLUGIN in (folder / "report.html").read_text()
    sample = next(bundle.samples())
    with migrate.Engine(folder) as engine:
        np.testing.assert_allclose(engine(**sample.inputs)["NMS"], sample.outputs["NMS"], atol=1e-5)
    assert all(comparison.passed for comparison in check_file(bundle, bundle.report.criteria))
    assert migrate.diagnose(folder).node is None
