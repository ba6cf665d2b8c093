"""Frozen TensorFlow graphs to TensorRT engines that are proven against TensorFlow.

The names in `__all__` are the public API. Each is imported on first use, so that `--help` stays quick.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from migrate.bundle.result import Result
    from migrate.commands.bench import Benchmark, bench
    from migrate.commands.build import build, validate
    from migrate.commands.convert import convert
    from migrate.commands.deploy import Deployment, deploy
    from migrate.commands.doctor import doctor
    from migrate.commands.inspect import inspect
    from migrate.diagnosis.finding import Diagnosis
    from migrate.diagnosis.run import diagnose
    from migrate.errors import ConversionError, InputError, MigrateError, MismatchError
    from migrate.evaluation.result import AccuracyError, Evaluation
    from migrate.evaluation.run import evaluate
    from migrate.runtime.engine import Engine
    from migrate.validation.arrays import Comparison
    from migrate.zoo.draft import write_manifest
    from migrate.zoo.jobs import ModelResult
    from migrate.zoo.run import batch
    from migrate.zoo.summary import BatchResult

__version__ = "0.2.0"
__all__ = [
    "AccuracyError",
    "BatchResult",
    "Benchmark",
    "Comparison",
    "ConversionError",
    "Deployment",
    "Diagnosis",
    "Engine",
    "Evaluation",
    "InputError",
    "MigrateError",
    "MismatchError",
    "ModelResult",
    "Result",
    "batch",
    "bench",
    "build",
    "convert",
    "deploy",
    "diagnose",
    "doctor",
    "evaluate",
    "inspect",
    "validate",
    "write_manifest",
]
_HOMES = {
    "AccuracyError": "evaluation.result",
    "BatchResult": "zoo.summary",
    "Benchmark": "commands.bench",
    "Comparison": "validation.arrays",
    "ConversionError": "errors",
    "Deployment": "commands.deploy",
    "Diagnosis": "diagnosis.finding",
    "Engine": "runtime.engine",
    "Evaluation": "evaluation.result",
    "InputError": "errors",
    "MigrateError": "errors",
    "MismatchError": "errors",
    "ModelResult": "zoo.jobs",
    "Result": "bundle.result",
    "batch": "zoo.run",
    "bench": "commands.bench",
    "build": "commands.build",
    "convert": "commands.convert",
    "deploy": "commands.deploy",
    "diagnose": "diagnosis.run",
    "doctor": "commands.doctor",
    "evaluate": "evaluation.run",
    "inspect": "commands.inspect",
    "validate": "commands.build",
    "write_manifest": "zoo.draft",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'migrate' has no attribute {name!r}")
        return getattr(importlib.import_module(f"migrate.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
