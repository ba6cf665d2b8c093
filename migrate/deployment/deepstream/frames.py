"""nvinfer scales a frame to the input's size, and writes net-scale-factor * (pixel - offsets) as float32."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from migrate.bundle.report import Preprocessing, Report
from migrate.deployment.deepstream.keyfile import KeyFile, joined
from migrate.errors import InputError

COLOURS = {"rgb": 0, "bgr": 1, "grey": 2}
FILTERS = {"nearest": 0, "bilinear": 1, "bicubic": 2, "area": 3, "lanczos": 4}
ELSEWHERE = "Use --to triton, whose repository DeepStream's nvinferserver reads, or --to cpp."
MOST_FRAMES = 1024


class Frames(NamedTuple):
    channels: int
    height: int
    width: int
    channels_first: bool
    fewest: int
    most: int
    """The batches that the engine's first profile takes. nvinfer uses no other."""

    @staticmethod
    def of(report: Report) -> Frames:
        if report.state:
            raise InputError(f"the model keeps the state {report.state[0]!r}, which nvinfer does not carry.", ELSEWHERE)
        spec, *others = report.inputs
        if others:
            names = ", ".join(repr(spec.name) for spec in report.inputs)
            raise InputError(
                f"nvinfer feeds one image, and the model takes {names}.", "Pin the others with --set.", ELSEWHERE
            )
        low, usual, high = spec.profile(0)
        is_last = len(usual) == 4 and usual[3] in (1, 3) and not spec.channels_first
        if len(usual) != 4 or not (is_last or usual[1] in (1, 3)):
            raise InputError(f"{spec.name!r} is {usual}, and no batch of images with 1 or 3 channels.", ELSEWHERE)
        if spec.dtype != "float32":
            raise InputError(
                f"{spec.name!r} is {spec.dtype}, and nvinfer writes float32.",
                "Convert an SSD with --io-layout uff. Otherwise name the float32 tensor behind it with --input.",
            )
        if usual[1:] != high[1:]:
            raise InputError(
                f"{spec.name!r} is tuned for {usual} and takes up to {high}; nvinfer feeds one size.",
                "Convert with one height and width in --input.",
            )
        channels, height, width = (usual[3], *usual[1:3]) if is_last else usual[1:]
        return Frames(channels, height, width, not is_last, low[0], min(high[0], MOST_FRAMES))


def keys_for(settings: Preprocessing) -> dict[str, list[float]]:
    """Return the keys that prepare a frame as `settings` say, or refuse what nvinfer would do otherwise."""
    nearest = _nearest(settings)
    for is_lacking, what in (
        (settings.function is not None, f"run {settings.function}"),
        (settings.resize == "crop", "crop the centre"),
        (settings.resize == "letterbox" and settings.pad != 0, "pad with anything but black"),
        (len(set(settings.std)) > 1, "divide each channel by its own std"),
        (min(settings.std) <= 0, "invert the pixels"),
    ):
        if is_lacking:
            raise InputError(
                f"nvinfer cannot {what}, as the preprocessing asks.",
                f'Give one that it has, such as  --preprocess "{nearest}"',
                "`trt-migrate evaluate` with the same flag shows what that costs in accuracy.",
            )
    is_boxed = int(settings.resize == "letterbox")
    return {
        "model-color-format": [COLOURS[settings.channels]],
        "net-scale-factor": [1 / settings.std[0]],
        "offsets": list(map(float, settings.mean)),
        "maintain-aspect-ratio": [is_boxed],
        "symmetric-padding": [is_boxed],
        "scaling-filter": [FILTERS[settings.interpolation]],
    }


def _nearest(settings: Preprocessing) -> str:
    mean, std = ",".join(f"{number:g}" for number in settings.mean), abs(float(np.mean(settings.std)))
    return f"{settings.channels} mean={mean} std={std:.4g}" + " letterbox" * (settings.resize == "letterbox")


def differences(config: KeyFile, settings: Preprocessing) -> list[str]:
    """List the keys by which a config gives the model other values than `settings` do."""
    wanted: dict[str, list[float]] = {
        "model-color-format": [COLOURS[settings.channels]],
        "net-scale-factor": [1 / std for std in settings.std],
        "offsets": list(settings.mean),
        "maintain-aspect-ratio": [settings.resize == "letterbox"],
    }
    found = {key: config.numbers(key, key == "net-scale-factor") for key in wanted}
    return [
        f"{key}={joined(map(float, found[key]))}, not {joined(map(float, dict.fromkeys(want)))}"
        for key, want in wanted.items()
        if not np.allclose(np.resize(np.array(found[key]), len(want)), want, rtol=1e-3)
    ]
