"""The contents of report.json. docs/bundle.md describes each field."""

import json
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Sequence

from migrate.bundle.plain import from_plain, to_plain
from migrate.events import Stage
from migrate.validation.arrays import TOLERANCES, Comparison, Tolerance
from migrate.validation.compare import Criteria

FORMAT_VERSION = 1


class TensorSpec(NamedTuple):
    """An input or output of the engine. An open dimension is -1 in `shape`; only inputs have a range."""

    name: str
    dtype: str
    shape: List[int]
    min_shape: Optional[List[int]] = None
    opt_shape: Optional[List[int]] = None
    max_shape: Optional[List[int]] = None
    source: str = ""
    """The tensor of the original model."""
    channels_first: bool = False
    """`--io-layout` moved the last axis to the second place."""
    profiles: Sequence[Sequence[List[int]]] = ()
    """The smallest, usual and largest shape in each optimisation profile, if they differ between profiles."""

    def profile(self, index: int) -> Sequence[List[int]]:
        ends = (self.min_shape, self.opt_shape, self.max_shape)
        return self.profiles[index] if self.profiles else [self.shape if end is None else end for end in ends]


def profile_numbers(inputs: Sequence[TensorSpec]) -> range:
    return range(max([1, *(len(spec.profiles) for spec in inputs)]))


class Preprocessing(NamedTuple):
    """How an image becomes the input: it is resized, and each value is (pixel - mean) / std, with pixels 0..255."""

    channels: str = "rgb"
    """"rgb", "bgr", "rgba" or "grey"."""
    mean: Sequence[float] = (0.0, 0.0, 0.0)
    std: Sequence[float] = (1.0, 1.0, 1.0)
    """Like `mean`, one number for each channel, in the order of `channels`."""
    resize: str = "stretch"
    """"stretch", "crop" (the centre) or "letterbox" (centred)."""
    crop_fraction: float = 1.0
    """The share of the shorter side that "crop" keeps."""
    pad: float = 0.0
    """The pixel value of the bars of "letterbox"."""
    interpolation: str = "bilinear"
    function: Optional[str] = None
    """The user's own function, which replaces all of the above. It runs only with --allow-code."""


class RewriteRecord(NamedTuple):
    name: str
    applied: int = 0
    skipped: Mapping[str, int] = {}
    rolled_back: Optional[str] = None


class VariantRecord(NamedTuple):
    """One of the ONNX models that `build` chooses from."""

    name: str
    file: str
    precision: str
    reserve: bool = False
    """It is tried only if no earlier variant of its precision passes."""
    rewrites: Sequence[RewriteRecord] = ()
    """Those that only serve speed."""
    ops: Mapping[str, int] = {}
    chosen: bool = False
    passed: Optional[bool] = None
    problem: Optional[str] = None
    latency_ms: Optional[Mapping[str, float]] = None
    tf32_islands: bool = False
    """Its fp32 convolutions and products may run in TF32."""

    @property
    def allows_tf32(self) -> bool:
        return self.precision == "tf32" or self.tf32_islands


class EngineRecord(NamedTuple):
    library: str = ""
    precision: str = "fp32"
    tf32: bool = False
    sha256: Optional[str] = None
    """None if the engine was built only as a check, and is not in the bundle."""
    gpu: Optional[str] = None
    runs: Optional[int] = None
    odd_runs: Optional[int] = None
    latency_ms: Optional[Mapping[str, float]] = None
    tolerance: Optional[Tolerance] = None
    """That of the last `build` or `validate`, which no later one inherits."""
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    """Those of the report's remarks that the next build replaces."""


class Report(NamedTuple):
    format_version: int = FORMAT_VERSION
    status: str = "failed"
    """"validated", "built", "checked", "mismatch" or "failed"."""
    verdict: str = ""
    reference: str = "TensorFlow"
    """What the stored outputs come from, as the verdict names it."""
    model: Mapping[str, str] = {}
    versions: Mapping[str, str] = {}
    precision: str = "fp32"
    io_layout: str = "keep"
    target: Optional[str] = None
    """What --target named."""
    made_for: str = "rtx"
    """The target that chose the passes: that one, or else the installed TensorRT."""
    unsafe_on: Sequence[str] = ()
    """Targets that are known to compute a part of the model wrongly, and whose workarounds it lacks."""
    workspace: Optional[int] = None
    inputs: Sequence[TensorSpec] = ()
    outputs: Sequence[TensorSpec] = ()
    preprocessing: Optional[Preprocessing] = None
    """None if the conversion was given neither images nor a preprocessing."""
    probes: Sequence[str] = ()
    """Inner tensors that are compared too, because an output alone says too little."""
    plugins: Sequence[str] = ()
    """The kept plugins. Only an engine can run them, so the ONNX model is proven around them."""
    pinned: Mapping[str, Any] = {}
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    stages: Sequence[Stage] = ()
    rewrites: Sequence[RewriteRecord] = ()
    ops: Mapping[str, Mapping[str, int]] = {}
    unconverted: Sequence[Mapping[str, str]] = ()
    criteria: Criteria = Criteria(TOLERANCES["fp32"])
    samples: Sequence[str] = ()
    state: Sequence[str] = ()
    """Inputs that take the output NAME_next of the call before. state.npz holds their first values."""
    sequence: Sequence[str] = ()
    """Sample files of consecutive calls from the first state. They hold no state."""
    comparisons: Sequence[Comparison] = ()
    onnx_sha256: str = ""
    engine: Optional[EngineRecord] = None
    accuracy: Mapping[str, Mapping[str, float]] = {}
    """Of the INT8 model, by output."""
    candidates: Sequence[VariantRecord] = ()
    files: Sequence[str] = ()
    """What trt-migrate wrote into the folder. Nothing else there is ever deleted or overwritten."""

    @property
    def failed(self) -> bool:
        return self.status in ("failed", "mismatch")

    @property
    def chosen(self) -> Optional[VariantRecord]:
        """The variant that is model.onnx, if the bundle has several."""
        return next((variant for variant in self.candidates if variant.chosen), None)

    def to_json(self) -> str:
        plain = to_plain(self)
        plain["engine"] = {key: value for key, value in (plain["engine"] or {}).items() if value is not None}
        return json.dumps(plain, indent=1)

    @staticmethod
    def from_json(plain: Dict[str, Any]) -> "Report":
        report: Report = from_plain(Report, {**plain, "engine": plain.get("engine") or None})
        return report if "made_for" in plain else _upgraded(report)


def _upgraded(report: Report) -> Report:
    """Derive the keys that release 0.1.0 did not write."""
    engine, usual = report.engine, TOLERANCES.get(report.precision, TOLERANCES["fp32"])
    if engine is not None:
        starts = ("The engine is built from the form", "Your own code must set")
        engine = engine._replace(notes=[note for note in report.notes if note.startswith(starts)])
    is_widened = report.criteria.tolerance.ties == usual.ties and report.criteria.tolerance != usual
    criteria = report.criteria._replace(usual=usual if is_widened else None)
    return report._replace(made_for=report.target or "rtx", engine=engine, criteria=criteria)
