"""Build and validate the engines of one model: the by-hand route's, the UFF parser's, and each of the product's.

They share the machine's timing cache, so equal layers get equal kernels on all sides. Each result is stored as it
comes, in FOLDER/engines, and is not made again.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from migrate.bundle.folder import Bundle
from migrate.bundle.report import VariantRecord
from migrate.errors import ConversionError, MigrateError
from migrate.runtime import proof, selection, witness
from migrate.runtime.backends.common import TensorRT
from migrate.runtime.backends.installed import backend
from migrate.runtime.backends.interface import BuildRequest, UffRequest
from migrate.runtime.runner import Runner, loaded
from migrate.validation.arrays import Comparison, Tensors
from migrate.validation.compare import fault

PRECISIONS = ("fp32", "fp16", "auto")
"""A model's folder has a bundle for each."""
Row = dict[str, dict[str, Any]]
"""What is known of each engine of a model."""


def results(folder: Path) -> Row:
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("engines/*.json"))}


def engine_path(folder: Path, name: str) -> Path:
    return folder / "engines" / f"{name}.engine"


def feed(runner: Runner, inputs: Tensors) -> Tensors:
    """tf2onnx keeps the ":0" of a name, and a UFF engine may have further axes of size 1."""
    return {
        name: inputs[name.removesuffix(":0")].reshape(runner.context.profiles[0][name][1]) for name in runner.inputs
    }


def variants(bundle: Bundle) -> list[VariantRecord]:
    return selection.in_order(bundle.report.candidates or [selection.default_variant(bundle.report)])


def build_all(folder: Path, precision: str, runs: int, tf32: bool) -> None:
    """Build what competes in one precision. `auto` has the others' variants too, and is built after them.

    Only the engines with or without TF32 are built: in TensorRT-RTX, a process's first builder decides that for all.
    """
    (folder / "engines").mkdir(exist_ok=True)
    found: Any = backend()
    is_classic = isinstance(found, TensorRT) and not found.target.is_rtx
    _builder = is_classic and found.trt.Builder(found.logger)  # It keeps the kernels loaded.
    for name, is_tf32, build, check in _entries(folder, Bundle.open(folder / precision), runs):
        if (path := engine_path(folder, name)).with_suffix(".json").exists() or is_tf32 != tf32:
            continue
        start, problem = time.monotonic(), None
        path.with_suffix(".json").write_text(json.dumps({"problem": "its build did not end"}))
        try:
            path.write_bytes(build())
            problem = fault(check(path))
        except MigrateError as error:
            problem = " ".join(str(error).split())[:300]
            path.unlink(missing_ok=True)
        result = {"problem": problem, "tf32": is_tf32, "build_seconds": round(time.monotonic() - start)}
        path.with_suffix(".json").write_text(json.dumps(result))
        print(folder.name, name, result, flush=True)


Entry = tuple[str, bool, Callable[[], bytes], Callable[[Path], list[Comparison]]]


def _entries(folder: Path, bundle: Bundle, runs: int) -> Iterator[Entry]:
    precision, settings = bundle.report.precision, proof.Settings(bundle.report.criteria, runs)
    for variant in variants(bundle):
        passed = {name: 0.0 for name, found in results(folder).items() if not found["problem"]}
        if selection.is_worth_trying(variant, variants(bundle), passed):
            build, check = partial(_own, bundle, variant), partial(_check_own, bundle, variant, settings)
            yield variant.name, variant.allows_tf32, build, check
    if (folder / "peer.onnx").exists():
        kind = "tf32" if precision == "auto" else precision
        yield f"peer-{kind}", kind == "tf32", partial(_by_hand, bundle, kind), partial(_check_other, bundle, runs)
    if (folder / "model.uff").exists() and backend().has_uff_parser and precision != "auto":
        yield f"uff-{precision}", False, partial(_old, bundle), partial(_check_other, bundle, runs)


def _own(bundle: Bundle, variant: VariantRecord) -> bytes:
    with bundle.whole(variant, bundle.path.parent) as model:
        return backend().build(BuildRequest(model, bundle.report.inputs, variant.allows_tf32))


def _check_own(bundle: Bundle, variant: VariantRecord, settings: proof.Settings, engine: Path) -> list[Comparison]:
    found = proof.prove(bundle, engine, settings)
    if found.odd_runs and variant.name != variants(bundle)[0].name:
        raise ConversionError(f"{found.odd_runs} runs differed from the first run on the same input")
    if not bundle.report.probes:
        return found.comparisons
    with bundle.whole(variant, bundle.path.parent) as model:
        request = BuildRequest(model, bundle.report.inputs, variant.allows_tf32)
        return found.comparisons + proof.prove_probes(bundle, request, settings)


def _by_hand(bundle: Bundle, kind: str) -> bytes:
    """In fp16, a weakly typed TensorRT gets the fp32 model and its own flag. The others get a model with casts."""
    found: Any = backend()
    folder = bundle.path.parent
    if kind != "fp16" or not found.target.is_weakly_typed:
        specs = [spec._replace(name=f"{spec.name}:0") for spec in bundle.report.inputs]
        model = folder / ("peer-fp16.onnx" if kind == "fp16" else "peer.onnx")
        return bytes(found.build(BuildRequest(model, specs, tf32=kind == "tf32")))
    builder = (trt := found.trt).Builder(found.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    parser, config = trt.OnnxParser(network, found.logger), builder.create_builder_config()
    config.set_flag(trt.BuilderFlag.FP16)
    config.clear_flag(trt.BuilderFlag.TF32)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    plan = parser.parse_from_file(str(folder / "peer.onnx")) and found.compile(builder, network, config, ())
    if not plan:
        raise ConversionError(f"{found.library} cannot build it.", *found.errors[-3:])
    return bytes(plan)


def _old(bundle: Bundle) -> bytes:
    """With the bindings of the bundle's engine."""
    report, content = bundle.report, (bundle.path.parent / "model.uff").read_bytes()
    shapes, order = {spec.name: tuple(spec.shape[1:]) for spec in report.inputs}, witness.orders(report, content)[0]
    outputs, batch = [report.outputs[0].name], report.inputs[0].shape[0]
    return backend().build_uff(UffRequest(content, shapes, order, outputs, batch, report.precision == "fp16"))


def _check_other(bundle: Bundle, runs: int, engine: Path) -> list[Comparison]:
    """Hold a peer's engine to the rules that its rival is held to."""
    comparisons = []
    with loaded(backend(), engine.read_bytes()) as runner:
        for sample in bundle.samples():
            for outputs in proof.distinct_results(runner, feed(runner, sample.inputs), runs):
                got = {name.removesuffix(":0"): value for name, value in outputs.items()}
                comparisons += witness.compare(bundle.report.criteria, got, sample.outputs)
    return comparisons
