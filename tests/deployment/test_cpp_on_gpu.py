"""Build the C++ project against the installed `tensorrt`, and run it. This needs cmake, CUDA and TensorRT's headers.

TRT_MIGRATE_HEADERS names the headers' folder. TRT_MIGRATE_CPP_BUNDLES may name a folder with more bundles to try.
"""

import os
import re
import shutil
from pathlib import Path

import pytest

import migrate
from tests.deployment import bundles
from tests.deployment.bundles import build_engine, run, succeeds
from tests.runtime.handmade import classifier, smoother

pytestmark = pytest.mark.gpu
MORE = os.environ.get("TRT_MIGRATE_CPP_BUNDLES")
MODELS = {"classifier": classifier, "state": smoother, "padded": bundles.padded, "profiles": bundles.two_profiles}
MODELS |= {"detector": bundles.uff_ssd}
MODELS |= {path.parent.name: path.parent for path in (Path(MORE).glob("*/report.json") if MORE else ())}


@pytest.fixture(scope="module")
def toolchain():
    """Return CMake's flags and the environment. A wheel has libnvinfer.so.8, and no libnvinfer.so for CMake to find."""
    if not hasattr(pytest.importorskip("tensorrt"), "Builder") or not (shutil.which("cmake") and shutil.which("nvcc")):
        pytest.skip("it needs `tensorrt`, cmake and nvcc")
    places = [os.environ.get("TRT_MIGRATE_HEADERS", "/usr/include"), *Path("/usr/include").glob("*-linux-gnu")]
    if (headers := next((place for place in places if Path(place, "NvInfer.h").is_file()), None)) is None:
        pytest.skip("TensorRT's headers are not here; set TRT_MIGRATE_HEADERS")
    loaded = dict.fromkeys(
        re.findall(r"/\S+/lib(?:nvinfer|cublas|cudnn)\w*\.so\S*", Path("/proc/self/maps").read_text())
    )
    nvinfer, plugins = (
        next(path for path in loaded if f"/lib{name}.so" in path) for name in ("nvinfer", "nvinfer_plugin")
    )
    flags = [f"-DTENSORRT_INCLUDE={headers}", f"-DTENSORRT_LIBRARY={nvinfer}", f"-DTENSORRT_PLUGINS={plugins}"]
    flags += [f"-DCUDA_ROOT={Path(shutil.which('nvcc')).resolve().parents[1]}"] * (not Path("/usr/local/cuda").is_dir())
    paths = [*map(os.path.dirname, loaded), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    flags.append("-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined")
    return flags, {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(dict.fromkeys(paths))}


def deployed(bundle, folder):
    done = migrate.deploy(bundle, folder, to="cpp")
    built = build_engine(folder)
    assert built.returncode == 0, built.stdout + built.stderr
    return next(iter(done.engines.values()))


def compiled(project, toolchain):
    flags, variables = toolchain
    succeeds("cmake", "-S", project, "-B", project / "build", *flags, env=variables)
    succeeds("cmake", "--build", project / "build", "-j", "4", env=variables)
    return lambda program, engine: run(project / "build" / program, engine, project / "data", env=variables)


@pytest.mark.parametrize("model", MODELS)
def test_the_project_builds_and_passes(model, toolchain, tmp_path):
    bundle = MODELS[model] if isinstance(MODELS[model], Path) else MODELS[model](tmp_path / "bundle")
    engine, program = deployed(bundle, tmp_path / "project"), compiled(tmp_path / "project", toolchain)
    done = program("check", engine)
    assert (done.returncode, "Engine matches" in done.stdout) == (0, True), done.stdout + done.stderr
    assert program("example", engine).returncode == 0


def test_another_models_engine_exits_1(toolchain, tmp_path):
    other = deployed(bundles.rows(tmp_path / "other", "y = Sigmoid(x)"), tmp_path / "other-project")
    migrate.deploy(bundles.rows(tmp_path / "bundle"), tmp_path / "project", to="cpp")
    done = compiled(tmp_path / "project", toolchain)("check", other)
    assert (done.returncode, "values differ" in done.stderr) == (1, True), done.stderr
