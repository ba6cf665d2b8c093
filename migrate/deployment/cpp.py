"""A CMake project that runs a bundle's engine, with the samples and the criteria in a form that needs no library."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from migrate.bundle import integrity
from migrate.bundle.folder import Bundle
from migrate.deployment import files
from migrate.deployment.folder import Engine
from migrate.errors import InputError
from migrate.events import Log
from migrate.validation.arrays import NOISE_FACTOR, Tensors, scale_of
from migrate.validation.compare import Criteria, Sample
from migrate.validation.detections import row_rules

SOURCES = "CMakeLists.txt tensor.h tensor.cpp engine.h engine.cpp check.cpp".split()
TYPES = "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool".split()
"""In the order of `Type` in tensor.h."""


def write(bundle: Bundle, folder: Path, log: Log) -> Engine:
    report, engine = bundle.report, f"{files.engine_stem(bundle)}.engine"
    specs = {spec.name: spec for spec in report.inputs}

    def bound(arrays: Tensors, prefix: str = "") -> Tensors:
        return {prefix + name: files.as_bound(array, specs[name]) for name, array in arrays.items()}

    def stored(sample: Sample) -> bytes:
        outputs = {f"out:{name}": array for name, array in sample.outputs.items()}
        return packed({**bound(sample.inputs, "in:"), **outputs, **_rules(sample.outputs, report.criteria)})

    files.write(folder / "data/state.bin", packed(bound(bundle.first_state())))
    for kind, samples in (("sample", bundle.samples()), ("call", bundle.sequence())):
        for number, sample in enumerate(samples):
            files.write(folder / f"data/{kind}-{number}.bin", stored(sample))
    unprovable = ""
    try:
        integrity.require_discriminating(bundle, report.criteria, log, with_probes=False)
    except InputError as error:
        unprovable = str(error)
        log.warn(f"The C++ check will refuse to pass an engine: {unprovable}")
    preprocessing = None if report.preprocessing is None or report.preprocessing.function else report.preprocessing
    values = {"report": report, "engine": engine, "unprovable": unprovable, "preprocessing": preprocessing}
    files.render("cpp/model.h", folder, padded=files.padded_outputs(bundle), **values)
    files.render("cpp/example.cpp", folder, types={name: name.replace("bool", "boolean") for name in TYPES}, **values)
    files.copy_templates(folder, *(f"cpp/{name}" for name in SOURCES))
    files.carry(bundle, folder / "bundle")
    files.keep_private(folder, bundle)
    return Engine("bundle", engine)


def next_steps(engine: Engine, flags: str) -> list[str]:
    return [
        f"python3 {files.BUILDER}{flags}",
        "cmake -S . -B build && cmake --build build",
        f"build/check {engine.file} data{' LIBRARY.so' * bool(flags)}",
    ]


def packed(tensors: Tensors) -> bytes:
    """Return what `readTensors` in tensor.cpp reads."""
    parts = [f"tensors 1 {len(tensors)}\n".encode()]
    for name, array in tensors.items():
        head = [len(name.encode()), TYPES.index(array.dtype.name), array.ndim, *array.shape]
        parts += [" ".join(map(str, head)).encode(), b"\n", name.encode(), array.tobytes()]
    return b"".join(parts)


def _rules(want: Tensors, criteria: Criteria) -> Tensors:
    """Work the criteria out as numbers for check.cpp, which knows the meaning of each place."""
    tolerance, rules = criteria.tolerance, {}
    for name, array in want.items():
        scale, noise = scale_of(array), criteria.noise.get(name)
        is_float = array.dtype.kind == "f"
        usual = (
            [tolerance.rtol, max(tolerance.atol * scale, 1e-37), 0] if is_float else [0, 0, tolerance.ties * array.size]
        )
        noisy = [0.0] * 3
        if noise is not None:
            size = NOISE_FACTOR * (scale or 1.0)
            noisy = [math.ceil(NOISE_FACTOR * noise.share * array.size), size * noise.largest, size * noise.rms]
        rules[f"rule:{name}"] = np.array(usual + noisy, np.float64)
    grouped = {name: want[name] for name in criteria.detections if name in want}
    lists = row_rules(grouped, tolerance, criteria.noise)
    for number, (depth, limits, filled) in enumerate(lists):
        for name, limit in limits.items():
            rules |= {f"list:{name}": np.array([number, depth]), f"limit:{name}": limit, f"filled:{name}": filled}
    for name, array in grouped.items():
        is_count = any(array.size == len(filled) for *_, filled in lists) and (array == np.round(array)).all()
        if is_count and f"list:{name}" not in rules:
            rules[f"count:{name}"] = np.array([0, 0.49, 0, 0, 0, 0])
    return rules
