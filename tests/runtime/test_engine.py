"""`migrate.Engine`: NumPy in, NumPy out, and state that stays on the GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import migrate
from migrate.runtime.backends.installed import backend
from tests.runtime.handmade import FIRST_STATE, MATRIX, check_py, classifier, following, noise, smoother


@pytest.fixture
def bundle(runtime, tmp_path):
    return migrate.build(classifier(tmp_path / "bundle"), runs=1).path


def assert_right(scores, x):
    powers = np.exp(x @ MATRIX)
    np.testing.assert_allclose(scores, powers / powers.sum(1, keepdims=True), rtol=1e-4)


def test_results_follow_the_input_and_outlive_the_next_call(bundle):
    batches = [noise(size, 8, seed=seed) for seed, size in enumerate([4, 4, 4, 1, 1, 1, 3, 4])]
    with migrate.Engine(bundle) as engine:
        results = [engine(x=x)["scores"] for x in batches]
        x = noise(8, 3).T
        for given in ({"x": x}, {"x:0": x.astype(np.float64)}, {"x": x.tolist()}):
            assert_right(engine(given)["scores"], x)
    for scores, x in zip(results, batches, strict=True):
        assert_right(scores, x)


def test_threads_share_an_engine(bundle):
    batches = [noise(1 + seed // 4 % 4, 8, seed=seed) for seed in range(40)]
    with migrate.Engine(bundle) as engine, ThreadPoolExecutor(4) as pool:
        for result, x in zip(pool.map(lambda x: engine(x=x), batches), batches, strict=True):
            assert_right(result["scores"], x)


def test_a_mistake_is_explained_and_the_engine_goes_on(bundle):
    class Elsewhere:
        def __init__(self):
            self.__cuda_array_interface__ = {"shape": (1, 8), "typestr": "<f4", "data": (4096, False)}

    mistakes = {
        "Did you mean 'x'": {"X": noise(1, 8)},
        "is missing": {},
        r"takes \[1, 8\] to \[4, 8\]": {"x": noise(5, 8)},
        r"has shape \[8\]": {"x": noise(8)},
        "is uint8": {"x": np.ones((1, 8), np.uint8)},
        "not on the engine's GPU": {"x": Elsewhere()},
    }
    with migrate.Engine(bundle) as engine:
        for message, given in mistakes.items():
            with pytest.raises(migrate.InputError, match=message):
                engine(given)
            assert_right(engine(x=noise(2, 8))["scores"], noise(2, 8))
    with pytest.raises(migrate.InputError, match="closed"):
        engine(x=noise(2, 8))


def test_state_is_carried_reset_and_set(runtime, tmp_path):
    bundle = migrate.build(smoother(tmp_path / "bundle"), runs=2)
    assert "30 calls in a row" in bundle.verdict
    with migrate.Engine(bundle.path) as engine:
        for _ in range(2):
            memory = FIRST_STATE
            for x in (noise(1, 8, seed=seed) for seed in range(5)):
                memory, results = following(x, memory), engine(x=x)
                assert list(results) == ["y"]
                np.testing.assert_allclose(results["y"], -memory, atol=1e-6)
            engine.reset()
        np.testing.assert_allclose(engine(x=x, memory=x)["memory_next"], x, atol=1e-6)
        np.testing.assert_allclose(engine(x=x)["y"], -x, atol=1e-6)


def test_one_engines_output_is_anothers_input_on_the_gpu(runtime, tmp_path):
    bundle, xs = migrate.build(smoother(tmp_path / "bundle"), runs=1).path, [noise(1, 8, seed=s) for s in range(40)]

    def chain(_):
        with migrate.Engine(bundle) as first, migrate.Engine(bundle) as second:
            a = b = FIRST_STATE
            for x in xs:
                a = following(x, a)
                b = following(-a, b)
                np.testing.assert_allclose(second(x=first.on_device(x=x)["y"])["y"], -b, atol=1e-5)

    is_real = "TRT_MIGRATE_LIBRARY" not in os.environ  # The stand-in driver records one CUDA graph at a time.
    with ThreadPoolExecutor(4 if is_real else 1) as pool:
        list(pool.map(chain, range(4)))


def test_state_never_visits_the_host_and_memory_is_freed(on_cpu, tmp_path):
    bundle, driver = migrate.build(smoother(tmp_path / "bundle"), runs=1).path, backend().driver
    copied, blocks = driver.copied_to_host, len(driver.memory)
    with migrate.Engine(bundle) as engine:
        engine(x=noise(1, 8))
    assert driver.copied_to_host - copied == noise(1, 8).nbytes
    assert len(driver.memory) == blocks


def test_a_program_runs_the_boards_engine_from_the_bundle_alone(runtime, tmp_path):
    bundle = classifier(tmp_path / "bundle")
    assert check_py(bundle).returncode == 0
    np.save(tmp_path / "x.npy", x := noise(3, 8))
    program = """
import numpy as np
from check import Engine
import migrate
assert "runtime.zip" in migrate.__file__
with Engine(".") as engine:
    np.save("../y.npy", engine(x=np.load("../x.npy"))["scores"])
"""
    paths = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    subprocess.run([sys.executable, "-c", program], cwd=bundle, check=True, env={**os.environ, "PYTHONPATH": paths})
    assert_right(np.load(tmp_path / "y.npy"), x)


@pytest.mark.gpu
def test_torch_tensors_go_in_and_out_without_a_copy(tmp_path):
    torch = pytest.importorskip("torch")
    x = noise(3, 8)
    with migrate.Engine(migrate.build(classifier(tmp_path / "bundle"), runs=1).path) as engine:
        scores = engine.on_device(x=torch.from_numpy(x).cuda())["scores"]
        tensor = torch.as_tensor(scores, device="cuda")
        assert tensor.data_ptr() == scores.__cuda_array_interface__["data"][0]
        assert_right(tensor.cpu().numpy(), x)
