"""The old command, the old calls, and `scan`."""

import json

import numpy as np
import pytest

from migrate.legacy import UffInputOrder, UffParser, uff
from migrate.legacy import graphsurgeon as gs
from migrate.runtime.backends.installed import backend
from tests.helpers import cli, graph_def, save, small_cnn, weights
from tests.pipeline.graphs import assert_close, noise, run_onnx, run_tensorflow

CONFIG = """
import graphsurgeon as gs
import tensorflow as tf

leak = gs.create_plugin_node("leak", op="LReLU_TRT", negSlope={slope})

def preprocess(dynamic_graph):
    dynamic_graph.collapse_namespaces({{"leak": leak}})
"""


def leaky(tf):
    x = tf.nn.conv2d(tf.placeholder(tf.float32, [None, 6, 8, 3], "image"), weights(3, 3, 3, 5), 1, "SAME")
    with tf.name_scope("leak"):
        x = tf.maximum(x, 0.1 * x)
    tf.tanh(x, "y")


def test_the_old_flags_write_a_bundle(tmp_path):
    model, x = save(tmp_path), noise(1, 6, 8, 3)
    assert cli("convert-to-uff", model, "-O", "logits", "-o", tmp_path / "net.uff", "-t").exit_code == 0
    got = run_onnx(tmp_path / "net-trt/model.onnx", image=x.transpose(0, 3, 1, 2))
    assert_close(got["logits"], run_tensorflow(model, "logits", {"image": x}))


def test_listing_converts_nothing(tmp_path):
    assert '1 Placeholder: "image"' in cli("convert-to-uff", save(tmp_path), "-l").output
    assert [path.name for path in tmp_path.iterdir()] == ["model.pb"]


def test_an_input_node_cuts_and_renames(tmp_path):
    model, x = save(tmp_path), abs(noise(1, 6, 8, 5))
    flags = ["-I", "features,fed,float32,1,6,8,5", "-O", "scores", "--io-layout", "keep", "--no-build"]
    assert cli("convert-to-uff", model, *flags).exit_code == 0
    got = run_onnx(tmp_path / "model-trt/model.onnx", fed=x)
    assert_close(got["scores"], run_tensorflow(model, "scores", {"features": x}))


@pytest.mark.parametrize(("slope", "status"), [(0.1, 0), (0.3, 1)], ids=["true to the graph", "with a wrong slope"])
def test_a_config_is_held_against_the_graph(tmp_path, slope, status):
    (config := tmp_path / "config.py").write_text(CONFIG.format(slope=slope))
    assert cli("convert-to-uff", save(tmp_path, leaky), "-p", config, "-O", "y", "--no-build").exit_code == status


def test_a_config_runs_only_when_it_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.py").write_text("\nraise KeyError('ran')")
    assert cli("convert-to-uff", save(tmp_path), "--no-build").exit_code == 0
    run = cli("convert-to-uff", "model.pb", "-p", "config.py")
    assert run.exit_code == 2
    assert "config.py failed at line 2: KeyError" in run.output


@pytest.mark.parametrize(("order", "shape"), [(UffInputOrder.NCHW, (3, 6, 8)), (UffInputOrder.NHWC, (6, 8, 3))])
def test_the_parser_fills_a_real_network(order, shape, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    builder = backend().trt.Builder(backend().logger)
    network = builder.create_network(0)
    with UffParser(batch_size=2) as parser:
        parser.register_input("image", shape, order)
        parser.register_output("scores")
        assert parser.parse_buffer(uff.from_tensorflow(graph_def(small_cnn), ["scores"]), network)
        assert (tuple(network.get_input(0).shape), tuple(network.get_output(0).shape)) == ((2, *shape), (2, 7))
        assert builder.build_serialized_network(network, builder.create_builder_config()).nbytes


def test_the_parser_says_why_it_failed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    builder, parser = backend().trt.Builder(backend().logger), UffParser()
    parser.register_output("score")
    assert not parser.parse_buffer(uff.from_tensorflow(graph_def(small_cnn)), builder.create_network(0))
    assert "Did you mean 'scores'" in str(parser.error)


def test_an_original_uff_file_is_never_overwritten(tmp_path):
    (target := tmp_path / "model.uff").write_bytes(b"written long ago")
    uff.from_tensorflow_frozen_model(save(tmp_path), ["scores"], output_filename=target)
    assert (tmp_path / "model.uff.old").read_bytes() == b"written long ago"
    assert cli("convert", target, "-o", tmp_path / "out", "--no-build").exit_code == 0


def test_graph_surgery():
    graph = gs.DynamicGraph(graph_def(small_cnn))
    assert [node.name for node in graph.graph_outputs] == ["scores"]
    assert [[node.op for node in chain] for chain in graph.find_node_chains_by_op(["Relu", "Mean"])] == [
        ["Relu", "Mean"]
    ]
    assert np.array_equal(gs.extract_numpy_array(graph.node_map["logits/b"]), weights(5, 7).ravel())
    graph.forward_inputs(graph.find_nodes_by_op("Relu"))
    assert graph.node_map["Mean"].input[0] == "add"
    graph.remove(graph.graph_outputs)
    assert [node.name for node in graph.graph_outputs] == ["logits"]


SOURCES = {
    "build.py": (
        "import tensorrt as trt\nimport uff\n# builder.max_batch_size = 1\nparser = trt.UffParser()\n"
        "open('ran', 'w')\nbuilder.max_workspace_size = 1\n",
        [(2, "import uff"), (4, "trt.UffParser"), (6, "max_workspace_size")],
    ),
    "main.cpp": (
        '#include "NvUffParser.h"\n/* enqueueV2 */\nbuilder->setMaxBatchSize(1);\n',
        [(1, "NvUffParser.h"), (3, "setMaxBatchSize")],
    ),
    "run.sh": ("tar --output x\ntrtexec --uff=m.uff \\\n  --output=y\n", [(2, "--uff"), (3, "--output")]),
    "infer.txt": ("[property]\n#uff-file=old.uff\nuff-file=m.uff\n", [(3, "uff-file")]),
    "other.py": ("cursor.execute(query)\n", []),
}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_scan_lists_each_line_and_runs_nothing(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.chdir(tmp_path)
    for name, (text, _) in SOURCES.items():
        (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    findings = json.loads(cli("scan", ".", "--json").stdout)["findings"]
    for name, (_, expected) in SOURCES.items():
        assert [(found["line"], found["found"]) for found in findings if found["file"] == name] == expected
    assert all(found["replacement"] for found in findings)
    assert not (tmp_path / "ran").exists()
