"""`deploy`: the files that put a bundle into Triton, DeepStream or a C++ program."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from migrate.bundle import integrity, ownership
from migrate.bundle.folder import AGAIN, REPORT, Bundle, next_command
from migrate.bundle.report import Preprocessing
from migrate.deployment import cpp, files, triton
from migrate.deployment.deepstream import config as deepstream
from migrate.deployment.deepstream.frames import Frames
from migrate.deployment.folder import RECORD, Engine, publish
from migrate.errors import InputError, suggest
from migrate.events import Log, Progress
from migrate.samples import preprocessing

KINDS = ("triton", "deepstream", "cpp")
Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Deployment:
    """What `deploy` has written. No engine is among it: the first of the `next_steps` builds and validates each."""

    path: Path
    to: str
    engines: dict[str, Path]
    """Where each model's engine will be, by the model's name."""
    files: list[str]
    next_steps: list[str]
    """Shell lines for the machine with the GPU."""
    notes: list[str]
    warnings: list[str]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, default=str)


def deploy(
    bundle: Place | Sequence[Place],
    output_dir: Place,
    *,
    to: str,
    name: str | None = None,
    config: Place | None = None,
    preprocess: str | Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Deployment:
    """Write a Triton repository, an nvinfer config or a CMake project: `to` is "triton", "deepstream" or "cpp".

    Triton takes several bundles or folders of bundles, and `name` for a single model. DeepStream takes the old nvinfer
    `config` to update, and `preprocess` in the place of the stored preprocessing. It needs neither a GPU nor TensorRT.
    """
    if to not in KINDS:
        raise InputError(f"cannot deploy to {to!r}.", suggest(str(to), KINDS), f"Use one of {', '.join(KINDS)}.")
    for flag, value, kind in (
        ("name", name, "triton"),
        ("config", config, "deepstream"),
        ("preprocess", preprocess, "deepstream"),
    ):
        if value is not None and to != kind:
            raise InputError(f"--{flag} applies only with --to {kind}.", "Leave it out.")
    log, destination, old = Log(progress), Path(output_dir), None if config is None else Path(config)
    bundles = _named(_found([bundle] if isinstance(bundle, str | os.PathLike) else bundle, log), name)
    if len(bundles) > 1 and to != "triton":
        raise InputError(f"--to {to} takes one bundle, and there are {len(bundles)}.", "Deploy each to its own folder.")

    def write(model: str, one: Bundle, folder: Path) -> Engine:
        _require_proven(one, log)
        if to == "triton":
            return triton.write(one, folder, model, log)
        if to == "cpp":
            return cpp.write(one, folder, log)
        return deepstream.write(one, folder, destination, old, _given(preprocess, one), log)

    def fill(folder: Path) -> dict[str, Engine]:
        engines, refusals = {}, []
        for model, one in bundles.items():
            try:
                engines[model] = write(model, one, folder)
            except InputError as error:
                if len(bundles) == 1:
                    raise
                refusals.append(f"{one.path}: {error}".replace("\n", "\n  "))
        if refusals:
            problem = f"{len(refusals)} of {len(bundles)} bundles cannot be deployed, so nothing was written."
            raise InputError(problem, *refusals, "To deploy the others, name them one after another.")
        files.copy_templates(folder, files.BUILDER)
        return engines

    record = publish(destination, to, fill, [*(one.path for one in bundles.values()), *filter(None, [old])], log)
    flags = " --plugin LIBRARY.so" * any(one.report.plugins for one in bundles.values())
    if to == "triton":
        steps = triton.next_steps(flags)
    elif to == "cpp":
        steps = cpp.next_steps(record.engines[next(iter(bundles))], flags)
    else:
        steps = deepstream.next_steps(deepstream.MAKEFILE in record.files, flags)
    engines = {model: destination / record.engines[model].file for model in bundles}
    steps = [f"cd {shlex.quote(os.path.join('.', destination))}", *steps]
    return Deployment(destination, to, engines, [*record.files, RECORD], steps, log.notes, log.warnings)


def _found(places: Sequence[Place], log: Log) -> list[tuple[str, Bundle]]:
    """Open each bundle, or those below a folder, and name it after its path."""
    found = []
    for root in map(Path, places):
        inner = [] if (root / REPORT).exists() else _bundles_below(root)
        if not inner:
            found.append((root.resolve().name, Bundle.open(root).usable()))
        for bundle in map(Bundle.open, inner):
            if bundle.report.failed:
                log.warn(f"{bundle.path} is the record of a failed run, and is left out.")
            else:
                found.append(("-".join(bundle.path.relative_to(root).parts), bundle))
    if not found:
        raise InputError("there is no bundle to deploy.", "Name a folder that `trt-migrate convert` or `batch` wrote.")
    return found


def _bundles_below(root: Path) -> list[Path]:
    found, seen = [], set()
    for here, folders, names in os.walk(root, followlinks=True):
        is_bundle = REPORT in names and ("model.onnx" in names or ownership.record(Path(here)))
        is_left = RECORD in names or os.path.realpath(here) in seen
        found += [Path(here)] if is_bundle and not is_left else []
        seen.add(os.path.realpath(here))
        folders[:] = [] if is_bundle or is_left else sorted(name for name in folders if not name.startswith("."))
    return found


def _named(found: list[tuple[str, Bundle]], name: str | None) -> dict[str, Bundle]:
    """A model's name is a folder's and a part of a URL."""
    if name is not None and len(found) > 1:
        raise InputError(f"--name names one model, and there are {len(found)}.", "Deploy them one by one.")
    named: dict[str, Bundle] = {}
    for path, bundle in found:
        plain = re.sub(r"[^\w.-]", "_", path if name is None else name, flags=re.ASCII).lstrip(".-")[:200] or "model"
        plain += "_" * (plain in (RECORD, files.BUILDER))
        if name not in (None, plain):
            raise InputError(
                f"{name!r} is no name for a model.", f"Use letters, digits, _, . and -, as in  --name {plain}"
            )
        if named.setdefault(plain, bundle).path.resolve() != bundle.path.resolve():
            problem = f"{named[plain].path} and {bundle.path} would both be the model {plain}."
            raise InputError(problem, "Deploy them one by one into the same folder, each with its own --name.")
    return named


def _require_proven(bundle: Bundle, log: Log) -> None:
    if not bundle.onnx_path.is_file():
        raise InputError(f"{bundle.path} has no model.onnx.", AGAIN)
    if bundle.model_hash() != bundle.report.onnx_sha256:
        problem = f"{bundle.onnx_path} has changed since it was proven."
        raise InputError(problem, f"Check it first:  {next_command(bundle.path)}")
    integrity.require_discriminating(bundle, bundle.report.criteria, log)


def _given(words: str | Mapping[str, Any] | None, bundle: Bundle) -> Preprocessing | None:
    if words is None:
        return None
    frames = Frames.of(bundle.report)
    image = preprocessing.ImageInput(
        frames.height, frames.width, frames.channels, frames.channels_first, np.dtype("f4")
    )
    return preprocessing.parse(words, image)
