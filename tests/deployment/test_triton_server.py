"""A real Triton server loads the repository, on loopback. It has no TensorRT backend, so others are swapped in."""

import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import migrate
from migrate.bundle.folder import Bundle
from migrate.validation.compare import fault
from tests.deployment import bundles
from tests.deployment.bundles import ODD, succeeds
from tests.runtime.handmade import classifier, smoother

PYTHON, HERE = os.environ.get("TRT_MIGRATE_TRITON"), Path(__file__).with_name("triton")
CARRIED = ("ordered", "misordered", "unguarded")
pytestmark = pytest.mark.skipif(PYTHON is None, reason="TRT_MIGRATE_TRITON names no Python with nvidia-pytriton")


def client(function, **arguments):
    return json.loads(succeeds(PYTHON, "-I", HERE / "client.py", function, input=json.dumps(arguments)))


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    zoo = tmp_path_factory.mktemp("zoo")
    classifier(zoo / "classifier")
    smoother(zoo / "smoother")
    bundles.rows(
        zoo / "odd", "y = ReduceMax<axes = [1], keepdims = 0>(x)", "float[N] y", rename={"x": ODD, "y": ODD * 2}
    )
    bundles.rows(zoo / "mixing", "y = Softmax<axis = 0>(x)")
    bundles.padded(zoo / "padded")
    bundles.two_profiles(zoo / "profiles")
    for name in CARRIED:
        bundles.two_states(zoo / name, ("h", "k" if name == "ordered" else "h_1"))
    return zoo


@pytest.fixture(scope="module")
def repository(zoo, tmp_path_factory):
    return migrate.deploy(zoo, tmp_path_factory.mktemp("triton") / "models", to="triton").path


@pytest.fixture(scope="module")
def configs(repository):
    unguarded = repository / "unguarded/config.pbtxt"
    unguarded.write_text(unguarded.read_text().replace("input_output: true", "input_output: false"))
    return client("swap", repository=str(repository), backends=dict.fromkeys(CARRIED, "stateful"))


@pytest.fixture(scope="module")
def url(repository, configs):
    (home,) = Path(PYTHON).parents[1].glob("lib/python3*/site-packages/pytriton/tritonserver")
    backends, version = repository.with_name("backends"), home.parents[2].name.removeprefix("python")
    (backends / "python").mkdir(parents=True)
    for file in (*(home / "backends/python").iterdir(), *(home / "python_backend_stubs" / version).iterdir()):
        (backends / "python" / file.name).symlink_to(file)
    (backends / "stateful").mkdir()
    succeeds("g++", "-shared", "-fPIC", HERE / "stateful.cpp", "-o", backends / "stateful/libtriton_stateful.so")
    for name in configs:
        shutil.copy(HERE / "model.py", repository / name / "1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--model-repository={repository}", f"--backend-directory={backends}", "--exit-timeout-secs=10"]
    flags += ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
    flags += ["--disable-auto-complete-config"]
    variables = {
        **os.environ,
        "PYTHONPATH": str(home.parents[1]),
        "LD_LIBRARY_PATH": str(home.parents[1] / "nvidia_pytriton.libs"),
    }
    variables["PATH"] = os.pathsep.join([os.path.dirname(PYTHON), os.defpath])
    log = repository.with_name("log")
    with (
        log.open("w") as file,
        subprocess.Popen([home / "bin/tritonserver", *flags], stdout=file, stderr=file, env=variables) as server,
    ):
        try:
            deadline = time.monotonic() + 300
            while "Started HTTPService" not in log.read_text():
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()


def ask(url, model, requests, at_once=False):
    typed = [({n: (a.tolist(), a.dtype.name) for n, a in feed.items()}, options) for feed, options in requests]
    results, executions = client("infer", url=url, model=model, requests=typed, at_once=at_once)
    return [{name: np.array(values) for name, values in result.items()} for result in results], executions


def test_the_configs_parse(configs):
    assert {config["platform"] for config in configs.values()} == {"tensorrt_plan"}
    batches = {name: config["max_batch_size"] for name, config in configs.items() if "dynamic_batching" in config}
    assert batches == {"classifier": 4, "odd": 4, "profiles": 4}
    assert configs["odd"]["input"] == [{"name": ODD, "data_type": "TYPE_FP32", "dims": ["8"]}]
    assert configs["mixing"]["input"][0]["dims"] == ["-1", "8"]
    assert configs["profiles"]["instance_group"][0]["profile"] == ["0", "1"]
    assert [warmup["batch_size"] for warmup in configs["profiles"]["model_warmup"]] == [1, 2, 3, 4]


@pytest.mark.parametrize("model", ["classifier", "odd", "mixing", "padded", "profiles"])
def test_a_client_gets_the_bundles_outputs(url, zoo, model):
    bundle = Bundle.open(zoo / model)
    results, _ = ask(url, model, [(sample.inputs, {}) for sample in bundle.samples()])
    for sample, got in zip(bundle.samples(), results, strict=True):
        got = {name: array[:, 0] for name, array in got.items()} if model == "odd" else got
        assert fault(bundle.report.criteria.compare("", got, sample.outputs)) is None


def test_the_requests_of_several_clients_are_batched(url, zoo):
    samples = list(Bundle.open(zoo / "classifier").samples())
    x, want = (np.concatenate([sample[side][name] for sample in samples]) for side, name in enumerate(("x", "scores")))
    _, before = ask(url, "classifier", [({"x": x[:1]}, {})])
    results, after = ask(url, "classifier", [({"x": row[None]}, {}) for row in x], at_once=True)
    np.testing.assert_allclose(np.concatenate([result["scores"] for result in results]), want, rtol=1e-4)
    assert 0 < after - before < len(x)


@pytest.mark.parametrize("model", ["smoother", *CARRIED])
def test_two_sequences_each_have_their_own_state(url, zoo, model):
    """With the Python backend Triton gives the first state. With the other it carries the state too."""
    bundle = Bundle.open(zoo / model)
    calls = list(bundle.sequence())
    order = sorted([(step, number) for step in range(len(calls)) for number in (1, 2)], key=lambda p: p[0] + 3 * p[1])
    marks = [{"sequence_id": n, "sequence_start": s == 0, "sequence_end": s == len(calls) - 1} for s, n in order]
    results, _ = ask(url, model, [(calls[step].inputs, mark) for (step, _), mark in zip(order, marks, strict=True)])
    pairs = [(got, calls[step].outputs) for (step, _), got in zip(order, results, strict=True)]
    assert (fault(bundle.report.criteria.compare_calls("", pairs)) is None) == (model != "unguarded")
