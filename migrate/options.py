"""The options of a conversion with their defaults, and the forms in which they may be typed."""

from __future__ import annotations

import ast
import json
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from migrate.errors import InputError, suggest
from migrate.targets import Target
from migrate.validation.limits import check_numbers

PRECISIONS = ("fp32", "tf32", "fp16", "int8", "auto")
IO_LAYOUTS = ("keep", "nchw", "uff")
TASKS = ("classification", "detection", "segmentation")
BOX_ORDERS = ("yxyx", "xyxy", "xywh", "cxcywh")
IGNORED_LABEL = 255

ShapeLike: TypeAlias = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]] | None
"""`(1, 224, 224, 3)`, `(min, max)`, `(min, opt, max)`, the same as text, several such texts, or None as declared."""


@dataclass(frozen=True)
class Options:
    """`migrate.convert` describes each field."""

    inputs: Mapping[str, ShapeLike] | Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    pins: Mapping[str, Any] | None = None
    data: Any = None
    pixel_range: tuple[float, float] | None = None
    preprocess: Any = None
    calibration_samples: int | None = None
    precision: str = "fp32"
    finite: bool = False
    io_layout: str = "keep"
    target: str | None = None
    reference: Any = None
    plugins: Sequence[str | os.PathLike[str]] = ()
    plugin_outputs: Sequence[str] = ()
    signature: str | None = None
    build: bool = True
    require_gpu: bool = False
    workspace: int | str | None = None
    rtol: float | None = None
    atol: float | None = None
    runs: int = 100
    allow_code: bool = False
    edit: Callable[[Any], Any] | None = None
    lowerings: Mapping[str, Callable[..., Any]] | None = None
    custom_objects: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("precision", self.precision, PRECISIONS),
            ("io_layout", self.io_layout, IO_LAYOUTS),
        ):
            if value not in choices:
                raise InputError(
                    f"{value!r} is no {name}.", suggest(str(value), choices), f"Use one of {', '.join(choices)}."
                )
        if self.require_gpu and not self.build:
            raise InputError("--require-gpu and --no-build contradict each other.", "Leave one out.")
        if (count := self.calibration_samples) is not None:
            if not isinstance(count, int) or count < 1:
                raise InputError(f"--calibration-samples is {count!r}.", "Give a whole number above 0.")
            if self.data is None or self.precision not in ("int8", "auto"):
                raise InputError("--calibration-samples needs --data, and --precision int8 or auto.")
        check_numbers(self.runs, self.rtol, self.atol)
        self.input_ranges()
        if self.target is not None:
            Target.parse(self.target)
        if self.workspace is not None:
            parse_bytes(self.workspace)

    def input_ranges(self) -> dict[str, ShapeRange | None]:
        given = [self.inputs] if isinstance(self.inputs, str) else self.inputs or {}
        shapes = given if isinstance(given, Mapping) else split_assignments(given, "--input", joined_by=";")
        ranges = {name: None if shape is None else ShapeRange.parse(name, shape) for name, shape in shapes.items()}
        counts = {name: len(found.profiles) for name, found in ranges.items() if found and found.profiles}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{count} for {name!r}" for name, count in counts.items())
            raise InputError(
                f"the numbers of ranges differ: {listed}.", "Give an input one range, or one for each profile."
            )
        return ranges

    def output_names(self) -> list[str]:
        return [self.outputs] if isinstance(self.outputs, str) else list(self.outputs or ())


@dataclass(frozen=True)
class ShapeRange:
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]
    profiles: tuple[ShapeRange, ...] = ()
    """Several ranges, one for each of the engine's optimisation profiles. This one then spans them all."""

    @classmethod
    def parse(cls, name: str, given: Any) -> ShapeRange:
        texts = given.split(";") if isinstance(given, str) else given
        if isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts):
            if len(texts) > 1:
                return cls._spanning(name, [cls.parse(name, text) for text in texts])
            given = texts[0]
        example = (
            f"Write one size or a range, as in  --input {name}=1x224x224x3  or  --input {name}=1x32x32x3..8x64x64x3"
        )
        try:
            if isinstance(given, str):
                shapes = [_parse_shape(part) for part in given.split("..")]
            else:
                nested = len(given) > 0 and isinstance(given[0], Iterable)
                shapes = [tuple(map(operator.index, shape)) for shape in (given if nested else [given])]
        except (ValueError, TypeError):
            raise InputError(
                f"{given!r} is no shape for input {name!r}: each size must be a number.", example
            ) from None
        if len(shapes) > 3 or len({len(shape) for shape in shapes}) > 1:
            raise InputError(
                f"{given!r} is no range for input {name!r}: it needs two or three shapes of one rank.", example
            )
        low, usual, high = shapes[0], shapes[1 if len(shapes) == 3 else -1], shapes[-1]
        if min(low, default=1) < 1:
            raise InputError(
                f"input {name!r} has a size below 1 in {given!r}; an open dimension needs a range.", example
            )
        if not all(a <= b <= c for a, b, c in zip(low, usual, high, strict=True)):
            raise InputError(f"the range {given!r} of input {name!r} does not grow from left to right.", example)
        if math.prod(high) >= 2**31:
            raise InputError(
                f"input {name!r} would have {math.prod(high):,} elements; TensorRT allows fewer than 2**31."
            )
        return cls(low, usual, high)

    @classmethod
    def _spanning(cls, name: str, parts: list[ShapeRange]) -> ShapeRange:
        if len({len(part.min) for part in parts}) > 1:
            raise InputError(f"the ranges of input {name!r} differ in rank.", "Give each of them every axis.")
        low, high = map(min, *(part.min for part in parts)), map(max, *(part.max for part in parts))
        return cls(tuple(low), parts[0].opt, tuple(high), tuple(parts))

    def profile(self, index: int) -> ShapeRange:
        return self.profiles[index] if self.profiles else self

    @property
    def open_shape(self) -> list[int]:
        return [a if a == b else -1 for a, b in zip(self.min, self.max, strict=True)]

    def holds(self, shape: Sequence[int]) -> bool:
        if self.profiles:
            return any(profile.holds(shape) for profile in self.profiles)
        return len(shape) == len(self.min) and all(
            a <= s <= b for a, s, b in zip(self.min, shape, self.max, strict=True)
        )

    def __str__(self) -> str:
        shapes = dict.fromkeys((self.min, self.opt, self.max))
        return ";".join(map(str, self.profiles)) or "..".join("x".join(map(str, shape)) or "[]" for shape in shapes)


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.strip(" \t[]()").rstrip(",")
    return tuple(map(int, re.split(r"\s*[xX\u00d7,]\s*|\s+", sizes))) if sizes else ()


def split_assignments(texts: Iterable[str], flag: str, joined_by: str = "") -> dict[str, str | None]:
    """Read NAME or NAME=TEXT. A name may be repeated only if its texts can be joined."""
    result: dict[str, str | None] = {}
    for text in texts:
        name, equals, rest = (part.strip() for part in text.partition("="))
        if joined_by and rest and result.get(name):
            rest = f"{result.pop(name)}{joined_by}{rest}"
        if not name or name in result:
            raise InputError(
                f"{flag} {text!r} " + ("repeats a name." if name else "has no name."), f"Write  {flag} NAME=..."
            )
        result[name] = rest if equals else None
    return result


def parse_pins(texts: Iterable[str]) -> dict[str, Any]:
    """Read --set NAME=VALUE, where the value is JSON or a Python literal."""
    pins = {}
    for name, text in split_assignments(texts, "--set").items():
        try:
            try:
                pins[name] = json.loads(text or "")
            except ValueError:
                pins[name] = ast.literal_eval((text or "").capitalize())
        except (ValueError, SyntaxError):
            raise InputError(
                f"--set {name} needs a JSON value, not {text or ''!r}.", "For example: false, 1.0 or [0.6, 0.7]"
            ) from None
    return pins


def parse_bytes(size: int | str) -> int:
    """Read bytes, or a number with K, M or G, which count in 1024s."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg]?)(?:i?b)?", str(size).strip().lower())
    if match is None:
        raise InputError(f"{size!r} is no amount of memory.", "Write it as in 512M or 2G.")
    return int(float(match[1]) * 1024 ** " kmg".index(match[2] or " "))
