"""Read --preprocess, and turn images into a model's input by it."""

from __future__ import annotations

import importlib
import math
import re
import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from migrate.bundle.report import Preprocessing
from migrate.errors import InputError, first_line, suggest
from migrate.samples import images
from migrate.samples.arrays import Stack

PRESETS = {
    "caffe": "bgr mean=103.939,116.779,123.68",
    "torch": "mean=123.675,116.28,103.53 std=58.395,57.12,57.375",
    "tf": "range=-1,1",
}
CHANNELS = {"rgb": 3, "bgr": 3, "grey": 1, "rgba": 4}
CHOICES = {"channels": list(CHANNELS), "resize": ["stretch", "crop", "letterbox"], "interpolation": [*images.FILTERS]}
KEYS = (*CHOICES, "mean", "std", "range", "crop_fraction", "pad")
EXAMPLE = 'For example:  --preprocess "bgr mean=104,117,123 std=58 letterbox"  or  --preprocess prepare.py:function'


@dataclass(frozen=True)
class ImageInput:
    height: int
    width: int
    channels: int
    channels_first: bool
    dtype: np.dtype
    pixel_range: tuple[float, float] | None = None

    @staticmethod
    def of(shape: Sequence[int], dtype: Any) -> ImageInput | None:
        if len(shape) not in (3, 4):
            return None
        if shape[-1] in (1, 3, 4):
            return ImageInput(shape[-3], shape[-2], shape[-1], False, np.dtype(dtype))
        return ImageInput(shape[-2], shape[-1], shape[-3], True, np.dtype(dtype)) if shape[-3] in (1, 3, 4) else None


@dataclass(frozen=True)
class Preprocessor:
    target: ImageInput
    settings: Preprocessing
    function: Callable[[Image.Image], Any] | None = None
    """Only ever what the user has named for this run."""

    def __call__(self, image: Image.Image, where: str, found: images.Survey) -> tuple[np.ndarray, images.Placement]:
        """Return the input without a batch axis, and where the image lies in it."""
        target, settings = self.target, self.settings
        if self.function is not None:
            return self._by_function(self.function, image, where), images.Placement(*image.size)
        pixels, placement = images.resized(image, target.width, target.height, target.channels, settings, found)
        values = (255 * (pixels[..., ::-1] if settings.channels == "bgr" else pixels) - settings.mean) / settings.std
        values = values.transpose(2, 0, 1) if target.channels_first else values
        return (values if target.dtype.kind == "f" else values.round()).astype(target.dtype), placement

    def _by_function(self, function: Callable[[Image.Image], Any], image: Image.Image, where: str) -> np.ndarray:
        target, name = self.target, self.settings.function
        try:
            values = np.asarray(function(image))
        except Exception as error:
            problem = f"{name} fails on {where}: {type(error).__name__}: {first_line(error)}"
            raise InputError(problem, "It gets a Pillow image, and returns an array.") from error
        last, first = (target.height, target.width, target.channels), (target.channels, target.height, target.width)
        sizes = [size for size in values.shape if size != 1]
        layouts = [shape for shape in (last, first) if sizes == [size for size in shape if size != 1]]
        if not layouts or values.dtype.kind not in "fiub":
            raise InputError(
                f"{name} returns {values.dtype} of the shape {list(values.shape)} for {where}.",
                f"The model takes {target.dtype} of the shape {list(first if target.channels_first else last)}.",
            )
        values = values.reshape(last) if layouts[0] == last else values.reshape(first).transpose(1, 2, 0)
        if target.dtype.kind != "f" and (values.astype(target.dtype) != values).any():
            raise InputError(f"{name} returns values for {where} that do not fit in {target.dtype}, the model's type.")
        return (values.transpose(2, 0, 1) if target.channels_first else values).astype(target.dtype)

    def __str__(self) -> str:
        target, settings = self.target, self.settings
        if settings.function is not None:
            return f"Images are prepared by {settings.function}."
        verb = {"stretch": "scaled", "crop": "cropped and scaled", "letterbox": "letterboxed"}[settings.resize]
        colours = "grey" if settings.channels == "grey" else settings.channels.upper()
        ends = [(-mean / std, (255 - mean) / std) for mean, std in zip(settings.mean, settings.std, strict=True)]
        spans = ", ".join(dict.fromkeys(f"{low + 0:.4g} to {high:.4g}" for low, high in ends))
        return f"Images are {verb} to {target.width}x{target.height}, as {colours} from {spans}."


def holds_images(stack: Stack, dtype: np.dtype) -> bool:
    """Tell whether a stack holds pixels that are yet to be prepared for an input of this type."""
    is_shaped = len(stack.shape) == 3 or (len(stack.shape) == 4 and ImageInput.of(stack.shape, dtype) is not None)
    return is_shaped and stack.dtype == np.uint8 and dtype.kind == "f"


def preprocessor(given: Any, target: ImageInput, pixel_range: Sequence[float] | None = None) -> Preprocessor:
    """Follow what the user has given for this run. A function that it names is loaded, so its file runs."""
    settings = parse(given, target, pixel_range)
    function = None if settings.function is None else given if callable(given) else load_function(settings.function)
    return Preprocessor(target, settings, function)


def restored(settings: Preprocessing, target: ImageInput) -> Preprocessor:
    """Follow what a bundle stores, if that is no function."""
    is_known = all(getattr(settings, key) in choices for key, choices in CHOICES.items())
    if not is_known or {CHANNELS[settings.channels], len(settings.mean), len(settings.std)} != {target.channels}:
        raise InputError("the bundle's preprocessing does not fit its input.", "Give one with --preprocess.")
    return Preprocessor(target, settings)


def function_name(given: Any) -> str | None:
    if callable(given):
        return f"{getattr(given, '__module__', '')}:{getattr(given, '__qualname__', type(given).__name__)}"
    return given.strip() if isinstance(given, str) and re.fullmatch(r".+:[^\W\d]\w*", given.strip()) else None


def parse(given: Any, target: ImageInput, pixel_range: Sequence[float] | None = None) -> Preprocessing:
    """Read words, a mapping of the same keys, a function or its name. No code runs."""
    values = {} if function_name(given) else _values(given)
    if pixel_range is not None and (function_name(given) or values.keys() & {"mean", "std", "range"}):
        raise InputError("--pixel-range and --preprocess both set the values of pixels.", "Leave one out.")
    channels = values.get("channels", {1: "grey", 3: "rgb", 4: "rgba"}[target.channels])
    if CHANNELS[channels] != target.channels:
        raise InputError(f"--preprocess asks for {channels}, and the model takes {target.channels} channel(s).")
    resize = values.get("resize", "crop" if "crop_fraction" in values else "stretch")
    (fraction,), (pad,) = _numbers(values, "crop_fraction", [1], [1.0]), _numbers(values, "pad", [1], [0.0])
    if not (0 < fraction <= 1 and 0 <= pad <= 255):
        raise InputError("--preprocess needs a crop_fraction above 0 and up to 1, and a pad from 0 to 255.")
    for key, mode in (("crop_fraction", "crop"), ("pad", "letterbox")):
        if key in values and resize != mode:
            raise InputError(f"--preprocess has {key}, which applies only to {mode}.", f"Add  resize={mode}")
    mean, std = _mean_and_std(values, target, pixel_range)
    interpolation = values.get("interpolation", "bilinear")
    return Preprocessing(channels, mean, std, resize, fraction, pad, interpolation, function_name(given))


def _mean_and_std(
    values: Mapping[str, str], target: ImageInput, pixel_range: Sequence[float] | None
) -> tuple[list[float], list[float]]:
    dtype, counts = target.dtype, [1, target.channels]
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo("u1" if dtype.kind == "b" else dtype)
    if not values.keys() & {"mean", "std"}:
        usual = target.pixel_range or (0, 1 if dtype.kind == "f" else 255)
        low, high = pixel_range or _numbers(values, "range", [2], list(usual))
        if low == high or not all(limits.min <= end <= limits.max for end in (low, high)):
            typed = f"--pixel-range {low:g} {high:g}" if pixel_range else f"range={low:g},{high:g}"
            raise InputError(f"{typed} is no range of {dtype} values.", "For example:  --pixel-range 0 255")
        return [0 - low * 255 / (high - low)] * target.channels, [255 / (high - low)] * target.channels
    if "range" in values:
        raise InputError("--preprocess has a range as well as a mean or a std.", "Leave one out.")
    mean, std = (
        np.resize(_numbers(values, key, counts, [usual]), target.channels) for key, usual in (("mean", 0), ("std", 1))
    )
    if not std.all():
        raise InputError("--preprocess has a std of 0.", EXAMPLE)
    if 0 < mean.max() < 1 and std.max() <= 1:
        scaled = (",".join(f"{255 * number:g}" for number in numbers) for numbers in (mean, std))
        raise InputError(
            "the mean and std of --preprocess are for pixels from 0 to 255, and these look made for 0 to 1.",
            "Write  mean={} std={}".format(*scaled),
        )
    ends = (np.array([[0], [255]]) - mean) / std
    if ends.min() < limits.min or ends.max() > limits.max:
        raise InputError(
            f"--preprocess gives values from {ends.min():g} to {ends.max():g}, and the model takes {dtype}.",
            "Such a model normalises its input itself: leave out the mean and the std.",
        )
    return mean.astype(float).tolist(), std.astype(float).tolist()


def as_words(given: Any) -> str:
    """Check the keys and choices of a preprocessing that names no function, and write it as on the command line."""
    return " ".join(f"{key}={value}" for key, value in _values(given).items())


def _values(given: Any) -> dict[str, str]:
    if isinstance(given, Mapping):
        given = " ".join(f"{key}={','.join(map(str, np.ravel(value)))}" for key, value in given.items())
    if not isinstance(given, str | None):
        raise InputError(f"{given!r} is no preprocessing.", EXAMPLE)
    typed = re.sub(r"\s*([=,])\s*", r"\1", re.sub(r"[\[\]()]", "", given or "")).lower().replace("gray", "grey")
    bare = {choice: f"{key}={choice}" for key, choices in CHOICES.items() for choice in choices}
    values: dict[str, str] = {}
    for word in (word for part in typed.split() for word in PRESETS.get(part, part).split()):
        key, _, value = bare.get(word, word).partition("=")
        if (key := key.replace("-", "_")) not in KEYS:
            raise InputError(f"--preprocess has no {key!r}.", suggest(key, [*KEYS, *bare, *PRESETS]), EXAMPLE)
        if key in CHOICES and value not in CHOICES[key]:
            raise InputError(f"--preprocess has {key}={value}.", f"Use one of {', '.join(CHOICES[key])}.")
        if values.setdefault(key, value) != value:
            raise InputError(f"--preprocess sets {key} to both {values[key]} and {value}.", "Leave one out.")
    return values


def _numbers(values: Mapping[str, str], key: str, counts: Sequence[int], usual: list[float]) -> list[float]:
    try:
        numbers = list(map(float, values[key].split(","))) if key in values else usual
    except ValueError:
        numbers = []
    if len(numbers) not in counts or not all(map(math.isfinite, numbers)):
        wanted = " or ".join(map(str, sorted(set(counts))))
        raise InputError(f"--preprocess needs {wanted} number(s) for {key}, not {values[key]!r}.", EXAMPLE)
    return numbers


def load_function(name: str) -> Callable[[Image.Image], Any]:
    home, _, attribute = name.rpartition(":")
    if home.endswith(".py") and not Path(home).is_file():
        raise InputError(f"--preprocess names {home}, which does not exist.", "Check the path.")
    try:
        names = runpy.run_path(home) if home.endswith(".py") else vars(importlib.import_module(home))
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load {home}: {type(error).__name__}: {first_line(error)}", EXAMPLE) from error
    function: Callable[[Image.Image], Any] | None = names.get(attribute)
    if not callable(function):
        raise InputError(f"{home} has no function {attribute!r}.", suggest(attribute, names))
    return function
