"""The C++ project on a stand-in for TensorRT that replays ONNX Runtime, and against the real headers."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import migrate
from migrate.bundle.folder import Bundle
from migrate.bundle.report import TensorSpec, profile_numbers
from migrate.bundle.writing import write_samples
from migrate.deployment.cpp import packed
from migrate.validation.arrays import TOLERANCES, Noise
from migrate.validation.compare import Criteria, Sample, fault, trimmed
from migrate.validation.cpu import CpuSession
from tests.deployment import bundles
from tests.deployment.bundles import ODD, run, succeeds
from tests.runtime.handmade import classifier, noise

STAND_IN = Path(__file__).with_name("stand_in")
pytestmark = pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("g++")), reason="it needs cmake and g++")


def everything(folder):
    """One model with state, two profiles, an odd name, a padded output, integers and detections."""
    text = """g (float[N, 3, 6, 10] x, float[1] h) => (float[N, 1, 6, 7] NMS, int32[N, 1, 1, 1] NMS_1, float[1] h_next,
        float[N, 3, 6, 10] y, int32[4] y_shape, int64[N, 6, 10] best) {
        MOVING
        NMS_1 = Cast<to = 6>(four)
        h_next = Tanh(h)
        y = Mul(x, h)
        sizes = Shape(x)
        fewer = Min(sizes, most)
        y_shape = Cast<to = 6>(fewer)
        best = ArgMax<axis = 1, keepdims = 0>(x)
    }""".replace("MOVING", bundles.MOVING)
    feeds = [{"x": noise(n, 3, 6, 10, seed=n), "h": 2 + noise(1, seed=n)} for n in (1, 2, 3, 4)]
    constants = {**bundles.CONSTANTS, "most": np.array([9, 2, 6, 7])}
    bundle = Bundle.open(bundles.bundle_of(folder, text, feeds, constants, {"x": ODD}))
    session, first = CpuSession(bundle.onnx_path), {"h": np.float32([3])}

    def sample(feed, results):
        return Sample(feed, {name: trimmed(results, name) for name in results if name != "y_shape"})

    write_samples(folder, [sample(s.inputs, s.outputs) for s in bundle.samples()])
    inputs = [{ODD: noise(1, 3, 6, 10, seed=seed)} for seed in (7, 8, 9)]
    calls = list(map(sample, inputs, session.run_in_a_row(first, inputs)))
    np.savez(folder / "state.npz", **first)
    image, state = bundle.report.inputs
    image = image._replace(profiles=[[[n, 3, 6, 10] for n in ends] for ends in ((1, 2, 2), (3, 4, 4))])
    return bundles.changed(
        folder,
        inputs=[image, state],
        outputs=[TensorSpec(s.name, s.dtype, s.shape) if s.name == "y_shape" else s for s in bundle.report.outputs],
        state=["h"],
        sequence=write_samples(folder, calls, "sequence"),
        criteria=Criteria(TOLERANCES["fp16"], {"y": Noise(0.05, 0.01, 0.001)}, ["NMS", "NMS_1"]),
        preprocessing=bundles.PLAIN,
    )


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpp")
    return migrate.deploy(everything(folder / "bundle"), folder / "project", to="cpp").path.rename(
        folder / "moved here"
    )


@pytest.fixture(scope="module")
def programs(project):
    libraries = [
        f"-D{name}=m" for name in ("TENSORRT_LIBRARY:STRING", "TENSORRT_PLUGINS:STRING", "CUDA_RUNTIME:STRING")
    ]
    flags = [f"-DTENSORRT_INCLUDE={STAND_IN}", f"-DCUDA_INCLUDE={STAND_IN}", "-DCMAKE_BUILD_TYPE=None", *libraries]
    succeeds("cmake", "-S", project, "-B", project / "build", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror", *flags)
    succeeds("cmake", "--build", project / "build")
    return project / "build"


def recorded(project, folder, alter=lambda results: None):
    """Return a plan for the stand-in, and what the Python criteria find wrong with its answers."""
    bundle = Bundle.open(project / "bundle")
    session, state, tensors, faults = CpuSession(bundle.onnx_path), bundle.first_state(), {}, []
    example = Sample({ODD: np.zeros((2, 3, 6, 10), np.float32), **state}, {})
    for number, sample in enumerate([*bundle.samples(), example, *bundle.sequence()]):
        feed = {**state, **sample.inputs}
        alter(results := session.run(feed))
        state = state if "h" in sample.inputs else {"h": results["h_next"]}
        tensors |= {f"{number}:{side}:{n}": a[n] for side, a in (("in", feed), ("out", results)) for n in a}
        faults += bundle.report.criteria.compare("", results, sample.outputs)
    for index in profile_numbers(bundle.report.inputs):
        for spec in bundle.report.inputs:
            low, _, high = map(np.array, spec.profile(index))
            tensors |= {f"{index}:min:{spec.name}": low, f"{index}:max:{spec.name}": high}
    (folder / "recording").write_bytes(packed(tensors))
    (folder / "plan").write_text(str(folder / "recording"))
    return folder / "plan", fault(faults)


def added(name, place, amount):
    return lambda results: results[name].flat.__setitem__(place, results[name].flat[place] + amount)


def one_more(results):
    """A weak detection at the threshold, in one image of four."""
    if len(results["NMS"]) == 4:
        results["NMS"][0, 0, 4], results["NMS_1"][0] = [0, 3, 0.01, 0.1, 0.1, 0.2, 0.2], 5


ANSWERS = {
    "right": (0, lambda results: None),
    "rounded": (0, added("y", 0, 0.01)),
    "one value within the noise": (0, added("y", 0, 0.09)),
    "one value past it": (1, added("y", 0, 0.9)),
    "many values within the noise": (1, added("y", slice(0, 5), 0.09)),
    "NaN": (1, added("y", 3, np.nan)),
    "padding": (0, added("y", 9, 5)),
    "wrong size": (1, added("y_shape", 3, -1)),
    "integers": (1, added("best", slice(0, 9), 1)),
    "state": (1, added("h_next", 0, 0.5)),
    "a box": (1, added("NMS", 3, 0.2)),
    "a class": (1, added("NMS", 8, 1)),
    "the count": (1, added("NMS_1", 0, 1)),
    "one more detection": (0, one_more),
    "rows in another order": (1, lambda results: results.update(NMS=results["NMS"][:, :, [3, 2, 1, 0, 4, 5]])),
}


@pytest.mark.parametrize("answer", ANSWERS)
def test_the_check_judges_as_python_does(project, programs, tmp_path, answer):
    status, alter = ANSWERS[answer]
    plan, problem = recorded(project, tmp_path, alter)
    done = run(programs / "check", plan, project / "data")
    assert (done.returncode, problem is not None) == (status, bool(status)), (done.stderr, problem)
    assert ("Engine matches NumPy (4 samples, and 3 calls in a row)" in done.stdout) == (not status)


def test_the_example_runs(project, programs, tmp_path):
    assert "y [2, 2, 6, 7]\n" in succeeds(programs / "example", recorded(project, tmp_path)[0], project / "data")


def test_bad_files_are_named(project, programs, tmp_path):
    plan, _ = recorded(project, tmp_path)
    cut = shutil.copytree(project / "data", tmp_path / "data") / "sample-1.bin"
    cut.write_bytes(cut.read_bytes()[:-9])
    for engine, status, message in (
        (plan, 2, "sample-1.bin is damaged"),
        (tmp_path / "none", 2, "none is missing"),
        (cut, 3, "does not load"),
    ):
        done = run(programs / "check", engine, cut.parent)
        assert (done.returncode, message in done.stderr) == (status, True), done.stderr


def test_outputs_that_never_change_prove_nothing(tmp_path):
    done = migrate.deploy(classifier(tmp_path / "bundle", bias=60), tmp_path / "out", to="cpp")
    assert "refuse to pass" in done.warnings[0]
    assert 'unprovable = "this engine' in (done.path / "model.h").read_text()


@pytest.mark.parametrize("version", ["8.5", "10", "11"])
def test_it_compiles_against_tensorrts_headers(project, sdks, version):
    if not (found := sorted(sdks.glob(f"tensorrt-{version}*/include"))):
        pytest.skip(f"{sdks} has no tensorrt-{version}")
    for headers in found:
        includes = ["-isystem", headers, "-isystem", "/usr/local/cuda/include"]
        succeeds("g++", "-std=c++17", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", *includes, project / "engine.cpp")
