"""The contents of report.json. docs/bundle.md describes each field."""

from __future__ import annotations

import dataclasses
import json
import types
import typing
from dataclasses import dataclass, field
from typing import Any

from migrate.validation.compare import TOLERANCES, Comparison, Criteria

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of the engine. An open dimension is -1 in `shape`; only inputs have a range."""

    name: str
    dtype: str
    shape: list[int]
    min_shape: list[int] | None = None
    opt_shape: list[int] | None = None
    max_shape: list[int] | None = None
    source: str = ""
    """The tensor of the original model."""
    channels_first: bool = False
    """`--io-layout` moved the last axis to the second place."""


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float
    ok: bool


@dataclass
class Report:
    format_version: int = FORMAT_VERSION
    status: str = "failed"
    """"validated", "built", "checked", "mismatch" or "failed"."""
    verdict: str = ""
    reference: str = "TensorFlow"
    """What the stored outputs come from, as the verdict names it."""
    model: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    precision: str = "fp32"
    io_layout: str = "keep"
    target: str | None = None
    workspace: int | None = None
    inputs: list[TensorSpec] = field(default_factory=list)
    outputs: list[TensorSpec] = field(default_factory=list)
    probes: list[str] = field(default_factory=list)
    """Inner tensors that are compared too, because an output alone says too little."""
    pinned: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    rewrites: list[dict[str, Any]] = field(default_factory=list)
    ops: dict[str, dict[str, int]] = field(default_factory=dict)
    unconverted: list[dict[str, str]] = field(default_factory=list)
    criteria: Criteria = field(default_factory=lambda: Criteria(TOLERANCES["fp32"]))
    samples: list[str] = field(default_factory=list)
    state: list[str] = field(default_factory=list)
    """Inputs that take the output NAME_next of the call before. state.npz holds their first values."""
    sequence: list[str] = field(default_factory=list)
    """Sample files of consecutive calls from the first state. They hold no state."""
    comparisons: list[Comparison] = field(default_factory=list)
    onnx_sha256: str = ""
    engine: dict[str, Any] = field(default_factory=dict)
    accuracy: dict[str, dict[str, float]] = field(default_factory=dict)
    """Of the INT8 model, by output."""
    candidates: list[dict[str, Any]] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    """What trt-migrate wrote into the folder. Nothing else there is ever deleted or overwritten."""

    @property
    def failed(self) -> bool:
        return self.status in ("failed", "mismatch")

    @property
    def chosen(self) -> dict[str, Any] | None:
        """The candidate that is model.onnx, if the bundle has candidates."""
        return next((candidate for candidate in self.candidates if candidate["chosen"]), None)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1)


def from_plain(kind: Any, value: Any) -> Any:
    """Rebuild dataclasses from JSON's types. Unknown keys are ignored; a wrong type raises TypeError."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else from_plain(arguments[0], value)
    expected = dict if dataclasses.is_dataclass(kind) else (int, float) if kind is float else origin or kind
    if kind is not Any and not isinstance(value, expected):
        raise TypeError(f"{str(value)[:40]!r} stands where a {getattr(kind, '__name__', kind)} belongs")
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{key: from_plain(hints[key], item) for key, item in value.items() if key in hints})
    if origin is list:
        return [from_plain(arguments[0], item) for item in value]
    if origin is dict:
        return {key: from_plain(arguments[1], item) for key, item in value.items()}
    return value
