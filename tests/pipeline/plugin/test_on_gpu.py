"""Compile peaks.cu, and take its bundles through every command. This needs nvcc, `tensorrt` and TensorRT's headers.

TRT_MIGRATE_HEADERS names the headers' folder, and TRT_MIGRATE_PLUGIN_BUNDLES one that model.py has written.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.pipeline.plugin.model import write_bundles

pytestmark = pytest.mark.gpu


def python(*arguments):
    """Each run has its own process, since a plugin stays registered once its library is loaded."""
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=300)


def command(*arguments):
    return python("-m", "migrate", *arguments)


def compiled(folder, *flags):
    if not hasattr(pytest.importorskip("tensorrt"), "Builder") or shutil.which("nvcc") is None:
        pytest.skip("it needs `tensorrt` and nvcc")
    places = [os.environ.get("TRT_MIGRATE_HEADERS", "/usr/include"), *Path("/usr/include").glob("*-linux-gnu")]
    if (headers := next((place for place in places if Path(place, "NvInfer.h").is_file()), None)) is None:
        pytest.skip("TensorRT's headers are not here; set TRT_MIGRATE_HEADERS")
    # It links to the loaded libnvinfer without a run path, so it loads only after TensorRT has.
    nvinfer = Path(re.search(r"/\S+/libnvinfer\.so\S*", Path("/proc/self/maps").read_text())[0])
    source, library = Path(__file__).with_name("peaks.cu"), folder / "libpeaks.so"
    words = ["-shared", "-Xcompiler=-fPIC", "-arch=native", "-w", f"-I{headers}", f"-L{nvinfer.parent}"]
    subprocess.run(["nvcc", *words, *flags, source, f"-l:{nvinfer.name}", "-o", library], check=True)
    return library


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("library"))


@pytest.fixture(scope="module")
def bundles(library, tmp_path_factory):
    if folder := os.environ.get("TRT_MIGRATE_PLUGIN_BUNDLES"):
        return Path(folder)
    pytest.importorskip("tensorflow", reason="without TensorFlow, set TRT_MIGRATE_PLUGIN_BUNDLES")
    write_bundles(folder := tmp_path_factory.mktemp("bundles"))
    return folder


@pytest.fixture
def fresh(bundles, tmp_path):
    return shutil.copytree(bundles / "proven", tmp_path / "bundle")


@pytest.fixture(scope="module")
def built(bundles, library, tmp_path_factory):
    bundle = shutil.copytree(bundles / "proven", tmp_path_factory.mktemp("built") / "bundle")
    succeeds(command("build", bundle, "--plugin", library, "--runs", 8))
    return bundle


def succeeds(run):
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def status(bundle):
    return json.loads((bundle / "report.json").read_text())["status"]


def check_engine(bundle, library, sample, folder):
    program = (
        "import sys, numpy as np, migrate\n"
        "with migrate.Engine(sys.argv[1], plugins=[sys.argv[2]]) as engine:\n"
        "    np.savez(sys.argv[4], **engine(x=np.load(sys.argv[3])['in:x']))"
    )
    succeeds(python("-c", program, bundle, library, sample, folder / "got.npz"))
    got, want = np.load(folder / "got.npz"), np.load(sample)
    assert (sorted(got), got["peaks_1"].dtype) == (["peaks", "peaks_1", "y"], np.int32)
    for name in got:
        np.testing.assert_allclose(got[name], want[f"out:{name}"], atol=1e-4)


def test_build_validate_bench_and_engine(built, library, tmp_path):
    assert status(built) == "validated"
    assert "Engine matches TensorFlow" in succeeds(command("validate", built, "--plugin", library, "--runs", 8))
    succeeds(command("bench", built, "--plugin", library, "--seconds", 0.1))
    check_engine(built, library, built / "samples/000.npz", tmp_path)


def test_check_py(fresh, library):
    assert "Engine matches TensorFlow" in succeeds(python(fresh / "check.py", "--plugin", library))


@pytest.mark.parametrize("way", ["build", "validate", "bench", "check.py", "Engine"])
def test_a_missing_library_is_asked_for(built, way):
    if way == "Engine":
        run = python("-c", "import sys, migrate; migrate.Engine(sys.argv[1])", built)
    else:
        run = python(built / way) if way == "check.py" else command(way, built)
        assert run.returncode == 2
    assert re.search(r"(?s)needs the plugin Peaks_TRT.*--plugin", run.stderr)


@pytest.mark.parametrize("way", ["build", "check.py"])
def test_an_altered_weight_exits_1(fresh, library, way):
    model = onnx.load(fresh / "model.onnx")
    kernel = next(tensor for tensor in model.graph.initializer if list(tensor.dims) == [4, 3, 3, 3])
    values = numpy_helper.to_array(kernel).copy()
    values.flat[0] += 0.5
    kernel.CopyFrom(numpy_helper.from_array(values, kernel.name))
    onnx.save(model, fresh / "model.onnx")
    flags = ("--plugin", library, "--runs", 2)
    run = python(fresh / way, *flags) if way == "check.py" else command(way, fresh, *flags)
    assert (run.returncode, "values differ" in run.stderr) == (1, True), run.stderr


def test_without_a_reference_the_engine_is_built_and_not_validated(bundles, library, tmp_path):
    bundle = shutil.copytree(bundles / "unproven", tmp_path / "bundle")
    succeeds(command("build", bundle, "--plugin", library))
    assert status(bundle) == "built"
    succeeds(command("bench", bundle, "--plugin", library, "--seconds", 0.1))
    check_engine(bundle, library, bundles / "proven/samples/000.npz", tmp_path)


def test_a_plain_plugin_is_told_its_new_base_class(fresh, tmp_path):
    run = command("build", fresh, "--plugin", compiled(tmp_path, "-DPLAIN"))
    assert (run.returncode, "Derive the plugin from IPluginV2Ext" in run.stderr) == (3, True), run.stderr
