"""Run `migrate.diagnose`: check the ONNX model and the engine, and search the first one that fails."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from migrate.bundle import ownership
from migrate.bundle import replacing as folders
from migrate.bundle.folder import Bundle
from migrate.diagnosis import finding
from migrate.diagnosis.finding import Diagnosis
from migrate.diagnosis.stored import Stored, replacing
from migrate.errors import ConversionError, InputError
from migrate.events import Log, Progress
from migrate.options import Options
from migrate.report import html
from migrate.runtime.backends.installed import machine
from migrate.validation.arrays import Comparison
from migrate.validation.limits import check_numbers
from migrate.versions import require_converter

if TYPE_CHECKING:
    from migrate.diagnosis.trials import Trial


def diagnose(
    bundle: str | os.PathLike[str],
    *,
    model: Any = None,
    store: bool = False,
    runs: int = Options.runs,
    allow_code: bool = Options.allow_code,
    progress: Progress | None = None,
) -> Diagnosis:
    """Find the first node of the original model at which the ONNX model or the engine gives other values.

    Args:
        bundle: A bundle, or the DIR.failed of a run whose values differed. The results go to its folder `diagnosis`.
        model: The model that it was converted from, if that has moved or was a live object.
        store: Only store the model's inner values in the bundle, for a machine without TensorFlow.
        runs: How often each engine runs, to catch a fault that does not show every time.
        allow_code: Let the model run code that is stored in it.
        progress: Called with ("stage", text) or ("warning", text).
    """
    check_numbers(runs, None, None)
    opened = Bundle.open(bundle)
    if opened.report.plugins:
        raise InputError(
            f"{opened.path} has the kept plugin {opened.report.plugins[0]}, and diagnose cannot run one.",
            "`convert` has checked the graph around it, so check the plugin, its fields and its layout first.",
            "To test a part alone, convert it with --input and --output.",
        )
    if not opened.onnx_path.is_file() or not opened.report.samples:
        raise InputError(
            f"{opened.path} has no model.onnx and samples, so there are no values to compare.",
            f"Its run ended with: {opened.report.verdict}",
        )
    if importlib.util.find_spec("onnx") is None:
        raise ConversionError("diagnosing needs the onnx package, to cut the graph.", "Install it:  pip install onnx")
    folder = opened.path / "diagnosis"
    try:
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="trt-migrate-") as scratch:
            case = _Case(opened, model, allow_code, runs, Path(scratch), progress or (lambda kind, text: None))
            if store:
                stored = case.store(None)
                tensors = max(map(len, stored.anchors.values()))
                return Diagnosis(folder, f"Stored {tensors} inner tensors for each of {len(stored.anchors)} samples")
            earlier = {name for name in ownership.of_diagnosis(opened.path) if not name.startswith("reference/")}
            if isinstance(model, str | os.PathLike) and Path(model).resolve() in {
                folder.resolve() / n for n in earlier
            }:
                raise InputError(f"{model} is a result of the last diagnosis.", "Name the model that was converted.")
            folders.remove(folder, earlier)
            found = case.diagnose()
            page = html.page("diagnosis.html", found=found, report=opened.report)
            portable = dataclasses.replace(found, path=Path(), minimal_path=found.minimal_path and Path("minimal"))
            with folders.work_folder(folder / "results") as new:
                for name, text in zip(ownership.DIAGNOSIS_RESULTS, (portable.to_json(), page), strict=True):
                    (new / name).write_text(text, encoding="utf-8", errors="backslashreplace")
                folders.move_files(new, folder, ownership.DIAGNOSIS_RESULTS)
    except OSError as error:
        raise InputError(
            f"cannot write {folder}: {error.strerror or error}.", "Check the free space, or diagnose a copy."
        ) from error
    return found


class _Case:
    def __init__(
        self, bundle: Bundle, model: Any, allow_code: bool, runs: int, scratch: Path, progress: Progress
    ) -> None:
        from migrate.diagnosis.network import Network

        self.bundle, self.report, self.folder = bundle, bundle.report, bundle.path / "diagnosis"
        self.model, self.allow_code, self.runs, self.scratch = model, allow_code, runs, scratch
        self.net, self.samples = Network.load(bundle.onnx_path), list(bundle.samples())
        self.log, self._store_command = Log(progress), f"trt-migrate diagnose {shlex.quote(str(bundle.path))} --store"
        self.announce: Callable[[str], None] = lambda text: progress("stage", text)
        if missing := [name for name in self.samples[0].outputs if name not in self.net.outputs]:
            raise InputError(f"{bundle.onnx_path} has no output {missing[0]!r}.", "Convert the model again.")

    def store(self, first: str | None) -> Stored:
        try:
            require_converter()
        except ConversionError:
            raise ConversionError(
                f"{self.bundle.path} lacks the inner values to compare with, and this install cannot compute them.",
                f"On a machine with TensorFlow, run:  {self._store_command}",
                "Then copy the bundle here again.",
            ) from None
        from migrate.diagnosis import matching, original

        self.announce("Computing the model's inner values")
        source = original.recorded_source(self.bundle) if self.model is None else self.model
        opened = original.Original(source, original.recorded_options(self.report, self.allow_code), self.report)
        return matching.store(opened, self.bundle, self.net, self.log, first)

    def diagnose(self) -> Diagnosis:
        from migrate.diagnosis import trials

        subjects: dict[str, Trial] = {}
        if importlib.util.find_spec("onnxruntime") is not None:
            subjects["ONNX model"] = trials.in_onnx_runtime(self.scratch)
        if machine().gpu is not None:
            engine = {"engine": trials.as_engine(self.scratch, self.report, self.runs)}
            # A CPU only imitates float16, so the engine is tried first.
            subjects = {**engine, **subjects} if self.net.uses_half else {**subjects, **engine}
        for name, trial in subjects.items():
            self.announce(f"Running the {name}")
            for with_probes in (False, True) if self.report.probes else (False,):
                if failures := self._failures(trial, with_probes):
                    return self._locate(trial, failures)
        if "engine" in subjects:
            return self._without_fault(" and the ".join(subjects))
        if not subjects or any(c.subject == "engine" and not c.passed for c in self.report.comparisons):
            raise ConversionError(
                "the fault is in the engine, and there is no GPU here." if subjects else "nothing here runs the model.",
                f"Run this on the machine with the GPU. If it lacks TensorFlow, first run here:  {self._store_command}",
            )
        return Diagnosis(self.folder, f"ONNX matches {self.report.reference}; without a GPU, no engine was run")

    def _failures(self, trial: Trial, with_probes: bool) -> dict[str, Comparison]:
        """Return the earliest wrong output of each sample that fails."""
        from migrate.diagnosis.search import whole

        results = trial(whole(self.net, self.report, self.samples, with_probes))
        return {
            name: min(wrong, key=lambda comparison: self.net.position.get(comparison.output, 0))
            for name, comparisons in zip(self.report.samples, results, strict=True)
            if (wrong := [comparison for comparison in comparisons if not comparison.passed])
        }

    def _without_fault(self, tried: str) -> Diagnosis:
        from migrate.diagnosis import trials

        found = Diagnosis(self.folder, f"No fault: the {tried} gave the values of {self.report.reference}")
        if self.bundle.engine_path.is_file():
            try:
                own = trials.as_engine(self.scratch, self.report, self.runs, self.bundle.engine_path)
                failures = self._failures(own, with_probes=False)
            except ConversionError:
                found.details.append("That engine is a new one: the bundle's own does not load here.")
            else:
                if (sample := next(iter(failures), None)) is not None:
                    verdict = "The bundle's engine is wrong, and a new one from model.onnx is right"
                    details = [failures[sample].describe(), "Build it again, and validate that build."]
                    return Diagnosis(self.folder, verdict, "engine", sample=sample, details=details)
        return found

    def _locate(self, trial: Trial, failures: dict[str, Comparison]) -> Diagnosis:
        from migrate.diagnosis.search import Search

        stored = Stored.read(self.bundle, self.net.fingerprint())
        if stored is None or not failures.keys() & stored.anchors.keys():
            stored = self.store(next(iter(failures)))
        name = next(name for name in failures if name in stored.anchors)
        sample, values = self.samples[self.report.samples.index(name)], stored.values(self.bundle, name)
        search = Search(
            self.net, self.report, sample, stored.anchors[name], values, trial, failures[name], self.announce
        )
        self.announce("Comparing every inner tensor")
        search.survey()
        end = search.first_in_survey() if failures[name].subject == "onnx" and search.surveyed else search.bisect()
        found = finding.describe(search, end, stored.origins, self.folder)
        found.sample = name
        if (piece := search.minimal(end)) is None:
            found.details.append("No piece of the graph reproduces the fault: only the whole bundle does.")
            return found
        found.minimal_path = self.folder / "minimal"
        size, total = len(piece.model.graph.node), len(self.net.model.graph.node)
        found.details.append(f"The minimal bundle reproduces the fault with {size} of the {total} ONNX nodes.")
        with replacing(found.minimal_path, ownership.of_bundle) as new:
            finding.write_minimal(piece, found, self.report, new)
        return found
