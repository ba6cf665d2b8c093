"""`doctor`: what works on this machine, found by trying it."""

from __future__ import annotations

import dataclasses
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from migrate.bundle.report import TensorSpec
from migrate.commands import packages
from migrate.errors import ConversionError, MigrateError
from migrate.runtime.backends.installed import INSTALL, backend, machine
from migrate.runtime.backends.interface import BuildRequest
from migrate.runtime.cuda import find_gpu
from migrate.runtime.runner import loaded
from migrate.system.processes import isolated
from migrate.versions import installed_versions, require_converter

SQUARES = bytes.fromhex(
    "08083a3f0a100a01780a017812017922034d756c3a001201675a130a0178120e0a0c080112080a0208010a02080462130a0179120e0a0c080112080a0208010a02080442040a00100d"
)
"""The ONNX model y = x * x, for float[1, 4]."""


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
    driver: str | None = None
    compute_capability: str | None = None
    advice: list[str] = dataclasses.field(default_factory=list)
    """Which TensorRT supports this card and driver, and how to install it."""

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1)


def doctor() -> Checkup:
    """Report the installed versions, the GPU, and whether this machine can convert, build and run."""
    plans: list[bytes] = []

    def converts() -> str:
        require_converter()
        return "TensorFlow, tf2onnx and ONNX Runtime are installed"

    def builds() -> str:
        plans.append(isolated("building a test engine", _build_test_engine))
        return f"{machine().library} built a test engine"

    def runs() -> str:
        if not plans:
            raise ConversionError("needs an engine")
        return isolated("running a test engine", _run_test_engine, plans[0])

    abilities = [_tried(name, step) for name, step in (("convert", converts), ("build", builds), ("run", runs))]
    card = isolated("starting", _card)
    if card is None:
        return Checkup(installed_versions(), None, abilities, advice=[] if plans else list(INSTALL))
    capability = ".".join(map(str, card.capability))
    return Checkup(installed_versions(), card.name, abilities, card.driver, capability, packages.advice(card))


def _tried(name: str, step: Callable[[], str]) -> Ability:
    try:
        return Ability(name, True, step())
    except MigrateError as error:
        return Ability(name, False, str(error))


def _card() -> packages.Card | None:
    return packages.Card.of(gpu) if (gpu := find_gpu()) else None


def _build_test_engine() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        (model := Path(folder, "model.onnx")).write_bytes(SQUARES)
        return backend().build(BuildRequest(model, [TensorSpec("x", "float32", [1, 4], [1, 4], [1, 4], [1, 4])]))


def _run_test_engine(plan: bytes) -> str:
    if backend().gpu is None:
        raise ConversionError(
            "CUDA finds no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
            "Without one, engines are built but not run. Finish the proof on the target with `trt-migrate build`.",
        )
    x = np.arange(4, dtype=np.float32)[None]
    with loaded(backend(), plan) as runner:
        if not np.array_equal(runner.run({"x": x})["y"], x * x):
            raise ConversionError("the test engine gave wrong values.", "Update the NVIDIA driver.")
        return f"the test engine ran on the {runner.gpu.name}"
