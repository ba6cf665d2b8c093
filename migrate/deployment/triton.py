"""A model's folder in a Triton repository. The rules come from the source of Triton's core and TensorRT backend."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from migrate.bundle.folder import Bundle
from migrate.bundle.report import TensorSpec, profile_numbers
from migrate.deployment import batching, files
from migrate.deployment.folder import Engine
from migrate.errors import InputError
from migrate.events import Log

IMAGE = "nvcr.io/nvidia/tritonserver:25.08-py3"
TYPES = {
    "bool": "BOOL",
    "uint8": "UINT8",
    "int8": "INT8",
    "int32": "INT32",
    "int64": "INT64",
    "float16": "FP16",
    "float32": "FP32",
}


class Tensor(NamedTuple):
    name: str
    type: str
    dims: list[int]
    """Without the batch axis, if Triton batches."""
    file: str = ""


class Warmup(NamedTuple):
    batch: int
    inputs: list[Tensor]


def write(bundle: Bundle, repository: Path, name: str, log: Log) -> Engine:
    report, folder, plan = bundle.report, repository / name, f"{files.engine_stem(bundle)}.plan"
    _require_servable(bundle)
    obstacle = batching.obstacle(bundle)
    batch = 0 if obstacle else batching.largest_batch(report)
    log.note(
        f"{name}: Triton " + (f"joins no requests: {obstacle}." if obstacle else f"batches up to {batch} samples.")
    )
    state = [spec for spec in report.inputs if spec.name in report.state]
    hidden, first = [f"{spec.name}_next" for spec in state], bundle.first_state()
    inputs = [_tensor(spec, batch) for spec in report.inputs if spec not in state]
    outputs = [_tensor(spec, batch) for spec in report.outputs if spec.name not in hidden]
    for tensor in (tensor for tensor in inputs + outputs if not tensor.dims):
        log.note(f"{name}: clients see {tensor.name!r} as [batch, 1], since Triton needs an axis after the batch.")
    for padded in files.padded_outputs(bundle):
        log.note(f"{name}: {padded!r} comes padded. Clients cut it to {padded + '_shape'!r}.")
    files.render(
        "triton/config.pbtxt",
        folder,
        name=name,
        plan=plan,
        batch=batch,
        inputs=inputs,
        outputs=outputs,
        ranges={spec.name: [spec.profile(i) for i in profile_numbers(report.inputs)] for spec in report.inputs},
        profiles=profile_numbers(report.inputs),
        state=[_stored(first[s.name], s, folder / "initial_state" / f"{i}.bin") for i, s in enumerate(state)],
        # Triton pairs the inputs and outputs of state by their places in two sorted lists: h, h_1 and h_1_next, h_next.
        is_misordered=sorted(hidden) != [f"{name}_next" for name in sorted(report.state)],
        # A warm-up request belongs to no sequence, so the backend could not store its state, and the load would fail.
        warmups=[] if state else _warmups(bundle, batch, folder / "warmup"),
    )
    files.carry(bundle, folder / "1/bundle")
    files.keep_private(folder, bundle)
    return Engine(f"{name}/1/bundle", f"{name}/1/{plan}")


def next_steps(flags: str) -> list[str]:
    docker = 'docker run --rm --gpus all -v "$PWD:/models"'
    plugins = " --backend-config=tensorrt,plugins=/models/LIBRARY.so" * bool(flags)
    return [
        f"IMAGE={IMAGE}  # The one that you serve with: a plan loads only in the TensorRT that built it.",
        f'{docker} -u "$(id -u):$(id -g)" -e HOME=/tmp -w /models $IMAGE python3 {files.BUILDER}{flags}',
        f"{docker} -p 127.0.0.1:8000-8002:8000-8002 $IMAGE tritonserver --model-repository=/models{plugins}",
    ]


def _require_servable(bundle: Bundle) -> None:
    report = bundle.report
    for spec in (*report.inputs, *report.outputs):
        if spec.dtype not in TYPES:
            raise InputError(f"{spec.name!r} is {spec.dtype}, which Triton's TensorRT backend lacks.", "Convert again.")
        if not spec.shape:
            remedy = f"pin it with  --set {spec.name}=VALUE" if spec in report.inputs else "leave it out with --output"
            raise InputError(
                f"{spec.name!r} is a scalar, and Triton takes none.",
                "Give it the shape [1] in the model, and convert again.",
                "" if spec.name in report.state else f"Or {remedy}",
            )


def _tensor(spec: TensorSpec, batch: int) -> Tensor:
    return Tensor(spec.name, TYPES[spec.dtype], [size or -1 for size in spec.shape[bool(batch) :]])


def _stored(array: np.ndarray, spec: TensorSpec, path: Path) -> Tensor:
    files.write(path, files.as_bound(array, spec).tobytes())
    return Tensor(spec.name, TYPES[spec.dtype], list(array.shape), path.name)


def _warmups(bundle: Bundle, batch: int, folder: Path) -> list[Warmup]:
    """Take a stored sample for both ends of each profile: zeros or noise may be no valid input."""
    specs: Sequence[TensorSpec] = bundle.report.inputs
    wanted = [[list(spec.profile(i)[end]) for spec in specs] for i in profile_numbers(specs) for end in (0, 2)]
    warmups: list[Warmup] = []
    for sample in bundle.samples():
        arrays = [sample.inputs[spec.name] for spec in specs]
        shapes = [list(array.shape) for array in arrays]
        if shapes in wanted and all(array.size for array in arrays):
            wanted = [other for other in wanted if other != shapes]
            inputs = [
                _stored(array[0] if batch else array, spec, folder / f"{len(warmups)}-{index}.bin")
                for index, (array, spec) in enumerate(zip(arrays, specs, strict=True))
            ]
            warmups.append(Warmup(len(arrays[0]) if batch else 1, inputs))
    return warmups
