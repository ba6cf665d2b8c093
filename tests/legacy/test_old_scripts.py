"""A script of the UFF flow builds and infers after `scan --fix`."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from migrate import InputError, MismatchError, legacy
from migrate.bundle.folder import Bundle
from migrate.legacy import cuda, uff
from tests.helpers import cli, graph_def, save, small_cnn
from tests.legacy import stand_in
from tests.legacy.test_legacy import CONFIG, leaky
from tests.pipeline.graphs import assert_close, noise, run_tensorflow
from tests.runtime.cpu_backend import OnCpu

SCRIPT = """
import numpy as np
import pycuda.autoinit
import pycuda.driver as cuda
import tensorrt as trt
import uff

LOGGER = trt.Logger(trt.Logger.ERROR)
assert trt.__version__[0] >= '7'

def build():
    uff.from_tensorflow_frozen_model("model.pb", ["scores"], output_filename="model.uff")
    with trt.Builder(LOGGER) as builder, builder.create_network() as network, trt.UffParser() as parser:
        parser.register_input("image", (3, 6, 8))
        parser.register_output("scores")
        parser.parse("model.uff", network)
        builder.max_batch_size = 4
        builder.max_workspace_size = 1 << 28
        return builder.build_cuda_engine(network)

def infer(engine, images):
    stream, hosts, devices = cuda.Stream(), [], []
    for binding in engine:
        size = trt.volume(engine.get_binding_shape(binding)) * engine.max_batch_size
        hosts.append(cuda.pagelocked_empty(size, trt.nptype(engine.get_binding_dtype(binding))))
        devices.append(cuda.mem_alloc(hosts[-1].nbytes))
    channels, height, width = engine.get_binding_shape(engine.get_binding_index("image"))
    hosts[0].reshape(-1, channels, height, width)[:len(images)] = images[:4]
    cuda.memcpy_htod_async(devices[0], hosts[0], stream)
    with engine.create_execution_context() as context:
        context.execute_async(batch_size=len(images), bindings=[int(d) for d in devices], stream_handle=stream.handle)
    cuda.memcpy_dtoh_async(hosts[1], devices[1], stream)
    stream.synchronize()
    return hosts[1].reshape(4, -1)[:len(images)]
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(folder):
    save(folder)
    Path("old.py").write_text(SCRIPT)
    assert cli("scan", "old.py", "--fix", "--check").exit_code == 0
    return runpy.run_path("old.py")


def check_batches(names, engine):
    for size in (3, 1, 4):
        x = noise(size, 6, 8, 3)
        expected = run_tensorflow(Path("model.pb"), "scores", {"image": x})
        assert_close(names["infer"](engine, x.transpose(0, 3, 1, 2)), expected)
    with pytest.raises(InputError, match="takes 1 to 4"):
        names["infer"](engine, noise(5, 3, 6, 8))


def test_a_fixed_script_builds_a_proven_engine_and_feeds_it(tmp_path, monkeypatch, capsys):
    names = script(tmp_path)
    plan, bundle = bytes(names["build"]().serialize()), Bundle.open("model-script-trt")
    assert plan
    assert bundle.engine_path.is_file()
    assert f"UffParser: {bundle.report.verdict}" in capsys.readouterr().err
    assert (bundle.report.reference, bundle.report.workspace) == ("TensorFlow", 1 << 28)
    assert bundle.report.inputs[0].profile(0)[::2] == [[1, 3, 6, 8], [4, 3, 6, 8]]

    gpu = OnCpu().gpu
    monkeypatch.setattr(cuda, "_gpu", lambda: gpu)
    names["infer"].__globals__["cuda"] = cuda
    check_batches(names, stand_in.Engine(bundle.path))
    foreign = stand_in.Engine(bundle.path, name="Unnamed Network 0")
    assert (tuple(legacy.sample_shape(foreign, 0)), legacy.largest_batch(foreign)) == ((-1, 3, 6, 8), 1)


@pytest.mark.gpu
def test_a_fixed_script_runs_on_the_gpu(tmp_path):
    names = script(tmp_path)
    check_batches(names, names["build"]())
    assert Bundle.open("model-script-trt").report.status == "validated"


def test_a_script_is_fixed_and_starts_without_the_converter(tmp_path):
    Path("old.py").write_text(SCRIPT + "\nprint('started')\nbuild()")
    code = (
        "import sys, runpy; sys.modules.update(dict.fromkeys(['tensorflow', 'tf2onnx', 'onnx', 'onnx_graphsurgeon']))\n"
        f"sys.path.insert(0, {str(Path(legacy.__file__).parents[2])!r}); from migrate.cli import main\n"
        "main(['scan', 'old.py', '--fix'], standalone_mode=False); runpy.run_path('old.py')"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "started" in run.stdout, run.stderr
    assert "converting needs tensorflow" in run.stderr


def parsed(source, shape=(3, 6, 8), output="scores", batch=None, **options):
    builder = legacy.tensorrt.Builder(legacy.tensorrt.Logger(legacy.tensorrt.Logger.ERROR))
    legacy.configure(builder, batch=batch)
    network, parser = legacy.create_network(builder), legacy.UffParser(**options)
    parser.register_input("image", shape)
    parser.register_output(output)
    (parser.parse_buffer if isinstance(source, bytes) else parser.parse)(source, network)
    return builder, network, parser


def test_a_fixed_batch_stays_in_the_shape_so_that_no_buffer_is_too_small():
    engine = stand_in.Engine(parsed(uff.from_tensorflow(graph_def(small_cnn)), batch_size=2)[2].result.path)
    assert (tuple(legacy.sample_shape(engine, "scores")), legacy.largest_batch(engine)) == ((2, 7), 1)


def test_sample_data_is_in_the_proof():
    x = 50 * noise(2, 3, 6, 8)
    parser = parsed(uff.from_tensorflow(graph_def(small_cnn)), max_batch_size=2, data=x, bundle="here")[2]
    assert (parser.result.path, parser.result.status) == (Path("here"), "checked")
    assert any(np.array_equal(sample.inputs["image"], x) for sample in Bundle.open("here").samples())


def test_an_edited_network_is_built_as_it_is_and_not_called_validated(caplog):
    builder, network, parser = parsed(uff.from_tensorflow(graph_def(small_cnn)), batch=3)
    best = network.add_topk(network.get_output(0), legacy.tensorrt.TopKOperation.MAX, 1, 2).get_output(1)
    best.name = "the best class"
    network.mark_output(best)
    assert b"the best class" in bytes(legacy.build_plan(builder, network))
    assert parser.result.engine_path is None
    assert "not validated, since the script has changed the network" in caplog.text
    legacy.configure(builder, batch=5)
    with pytest.raises(InputError, match="Move that line"):
        legacy.build_plan(builder, network)


def test_a_wrong_config_gives_no_engine_though_the_script_ignores_the_parser(tmp_path):
    Path("config.py").write_text(CONFIG.format(slope=0.3))
    builder, network, _ = parsed(
        uff.from_tensorflow_frozen_model(save(tmp_path, leaky), ["y"], "config.py"), output="y"
    )
    with pytest.raises(MismatchError, match="reference=None"):
        legacy.build_engine(builder, network)


def test_a_bundle_of_the_old_command_is_converted_again_for_the_scripts_batch(tmp_path):
    assert cli("convert-to-uff", save(tmp_path), "--no-build").exit_code == 0
    assert parsed("model.uff")[2].result.path == Path("model-trt")
    assert parsed("model.uff", batch=2)[2].result.inputs[0].max_shape == [2, 3, 6, 8]
    Path("model.pb").unlink()
    assert "--input image=1x3x6x8..2x3x6x8" in str(parsed("model.uff", batch=2)[2].error)


def test_the_command_in_a_fixed_config_makes_its_model(tmp_path):
    uff.from_tensorflow(graph_def(small_cnn), ["scores"], output_filename="m.uff")
    keys = "uff-file=m.uff uff-input-blob-name=image uff-input-dims=3;6;8;0 output-blob-names=MarkOutput_0 batch-size=2"
    Path("infer.txt").write_text(keys.replace(" ", "\n"))
    command = re.search("Now run, in its folder:  trt-migrate (.*)", cli("scan", ".", "--fix").stdout)[1]
    assert cli(*shlex.split(command)).exit_code == 0
    assert Bundle.open("m-trt").report.inputs[0].max_shape == [2, 3, 6, 8]
    assert cli("scan", ".", "--check").exit_code == 0
