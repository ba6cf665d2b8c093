"""`doctor`: what works on this machine, found by trying it."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from migrate.errors import ConversionError, MigrateError
from migrate.runtime import cuda
from migrate.runtime import proof as jobs
from migrate.runtime.backends import installed as library
from migrate.runtime.backends.installed import trt
from migrate.runtime.runner import Runner
from migrate.system.processes import isolated
from migrate.versions import installed_versions


@dataclass(frozen=True)
class Ability:
    name: str
    works: bool
    detail: str


@dataclass(frozen=True)
class Checkup:
    versions: dict[str, str]
    gpu: str | None
    abilities: list[Ability]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1)


def doctor() -> Checkup:
    """The installed versions, the GPU, and whether this machine can convert, build and run."""
    from migrate.commands.convert import require_converter

    abilities, gpu = [], None
    try:
        require_converter()
        abilities.append(Ability("convert", True, "TensorFlow, tf2onnx and ONNX Runtime are installed"))
    except MigrateError as error:
        abilities.append(Ability("convert", False, str(error)))
    try:
        machine = isolated("starting", jobs.machine)
        gpu, plan = machine.gpu, isolated("building a test engine", _build_test_engine)
        abilities.append(Ability("build", True, f"{machine.library} built a test engine"))
    except MigrateError as error:
        abilities += [Ability("build", False, str(error)), Ability("run", False, "needs an engine")]
        return Checkup(installed_versions(), gpu, abilities)
    try:
        if gpu is None:
            has_bindings = importlib.util.find_spec("cuda") is not None
            raise ConversionError(
                "CUDA finds no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
                if has_bindings
                else "pip install cuda-bindings",
                "Without one, engines are built but not run. Finish the proof on the target with `trt-migrate build`.",
            )
        isolated("running a test engine", _run_test_engine, plan)
        abilities.append(Ability("run", True, f"the test engine ran on the {gpu}"))
    except MigrateError as error:
        abilities.append(Ability("run", False, str(error)))
    return Checkup(installed_versions(), gpu, abilities)


def _build_test_engine() -> bytes:
    builder = trt.Builder(library.logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    x = network.add_input("x", trt.DataType.FLOAT, trt.Dims([1, 4]))
    network.mark_output(network.add_elementwise(x, x, trt.ElementWiseOperation.PROD).get_output(0))
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    if plan is None:
        raise ConversionError(f"{library.describe()} cannot build a test engine.", *library.logger().errors[-2:])
    return bytes(plan)


def _run_test_engine(plan: bytes) -> None:
    x = np.arange(4, dtype=np.float32)[None]
    with cuda.context(), closing(Runner(plan)) as runner:
        (squares,) = runner.run({"x": x}).values()
    if not np.array_equal(squares, x * x):
        raise ConversionError("the test engine gave wrong values.", "Update the NVIDIA driver.")
