"""Read the user's own inputs: --data."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from migrate.compare import Tensors
from migrate.errors import InputError, first_line, suggest
from migrate.options import Options
from migrate.report.journal import Journal
from migrate.sources.model import Input, engine_name

ARRAYS = (".npz", ".npy")
IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
MOST_SAMPLES = 32


def read_data(
    options: Options, inputs: Sequence[Input], pinned: Sequence[str], journal: Journal
) -> list[tuple[str, Tensors]]:
    """Each sample, with the words that name it in a message."""
    data = options.data
    pictures: list[Path] = []
    if data is None:
        _check_pixel_range(options.pixel_range, pictures)
        return []
    found: list[tuple[str, Any]]
    if isinstance(data, str | os.PathLike):
        files = _files(Path(data))
        pictures = [file for file in files if not _is_array(file)]
        arrays = list(filter(_is_array, files))
        found = [(str(file), _load(file)) for file in _spread(arrays, journal)]
        found += _image_samples(pictures, inputs, options, journal) if pictures else []
    else:
        found = (
            [(f"data[{i}]", item) for i, item in enumerate(data)]
            if isinstance(data, list | tuple)
            else [("data", data)]
        )
        found = _spread(found, journal)
    _check_pixel_range(options.pixel_range, pictures)
    if not found:
        raise InputError("data= holds no samples.", "Give at least one, or leave it out.")
    return [(where, _named(where, item, inputs, pinned)) for where, item in found]


def _check_pixel_range(span: tuple[float, float] | None, pictures: Sequence[Path]) -> None:
    if span is not None and not pictures:
        raise InputError("--pixel-range applies to images, and --data names none.", "Name images, or leave it out.")


def _spread(items: list[Any], journal: Journal) -> list[Any]:
    if len(items) <= MOST_SAMPLES:
        return items
    journal.note(f"Using {MOST_SAMPLES} of the {len(items)} samples, evenly spread.")
    return [items[index * len(items) // MOST_SAMPLES] for index in range(MOST_SAMPLES)]


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"--data {path} does not exist.", "Check the path.")
    if not path.is_dir():
        return [path]
    visible = (p for p in path.rglob("*") if not any(part.startswith(".") for part in p.relative_to(path).parts))
    files = sorted(p for p in visible if p.suffix.lower() in ARRAYS + IMAGES and p.is_file())
    if not files:
        raise InputError(
            f"the folder {path} holds no .npz, .npy or image files.", "Put sample inputs there, or leave out --data."
        )
    return files


def _is_array(path: Path) -> bool:
    return path.suffix.lower() not in IMAGES


def _refuse_stand_in(path: Path) -> None:
    with path.open("rb") as file:
        head = file.read(32)
    if not head:
        raise InputError(f"{path} is empty.", "Copy or save it again.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data.", "Fetch the real file:  git lfs pull")


def _load(path: Path) -> Any:
    try:
        _refuse_stand_in(path)
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it is not a plain NumPy file" if "pickle" in str(error) else first_line(error)
        raise InputError(
            f"cannot read {path}: {cause}.", "Save the inputs with numpy.savez(path, NAME=array)."
        ) from error


def _named(where: str, item: Any, inputs: Sequence[Input], pinned: Sequence[str]) -> Tensors:
    names = [spec.name for spec in inputs]
    takes = f"The inputs are {', '.join(map(repr, names))}."
    if not isinstance(item, Mapping) or list(item) == ["arr_0"]:
        if len(inputs) > 1:
            raise InputError(
                f"{where} holds one unnamed array, and the model has {len(inputs)} inputs.",
                takes,
                "Use an .npz with those names.",
            )
        item = {names[0]: item["arr_0"] if isinstance(item, Mapping) else item}
    try:
        arrays = {engine_name(key): np.asarray(value) for key, value in item.items() if engine_name(key) not in pinned}
    except ValueError as error:
        raise InputError(f"{where} is not an array: {first_line(error)}", "Give each input as one array.") from error
    for name in sorted(arrays.keys() - set(names)):
        raise InputError(f"{where} has an array {name!r}, which is no input.", suggest(name, names), takes)
    for name in sorted(set(names) - arrays.keys()):
        raise InputError(f"{where} has no array for input {name!r}.", takes)
    return {spec.name: _typed(where, spec, arrays[spec.name]) for spec in inputs}


def _typed(where: str, spec: Input, array: np.ndarray) -> np.ndarray:
    if spec.dtype.kind not in "fiub":  # The export refuses such an input, and says where to cut.
        return array
    if array.dtype.kind not in {"f": "f", "b": "b"}.get(spec.dtype.kind, "iu"):
        raise InputError(
            f"{where} gives {spec.name!r} as {array.dtype}, and the model takes {spec.dtype}.",
            f"Prepare the data as the model expects it, and save it as {spec.dtype}.",
        )
    if not array.size:
        raise InputError(f"{where} gives {spec.name!r} no values: its shape is {list(array.shape)}.", "Save it again.")
    with np.errstate(over="ignore"):
        typed = array.astype(spec.dtype)
    if (np.isinf(typed) != np.isinf(array) if spec.dtype.kind == "f" else typed != array).any():
        raise InputError(
            f"{where} gives {spec.name!r} values that do not fit in {spec.dtype}, the model's type.",
            f"They run from {array.min():g} to {array.max():g}. Scale them as the model expects.",
        )
    return typed


def _image_samples(
    files: list[Path], inputs: Sequence[Input], options: Options, journal: Journal
) -> list[tuple[str, Any]]:
    spec = inputs[0]
    shape = list(spec.given.opt if spec.given else spec.declared or ())
    shape[:1] = [1] if len(shape) == 4 and shape[0] < 0 else shape[:1]
    channels_first = len(shape) in (3, 4) and shape[-1] not in (1, 3, 4) and shape[-3] in (1, 3, 4)
    if len(inputs) > 1 or len(shape) not in (3, 4) or not (channels_first or shape[-1] in (1, 3, 4)):
        raise InputError(
            "images fit only a model with one input of 1, 3 or 4 channels.", "Save the inputs as .npz files instead."
        )
    if -1 in shape:
        raise InputError(
            f"input {spec.name!r} needs a size to scale the images to.", f"Give one:  --input {spec.name}=1x300x300x3"
        )
    channels, height, width = shape[-3:] if channels_first else (shape[-1], *shape[-3:-1])
    low, high = options.pixel_range or ((0, 1) if spec.dtype.kind == "f" else (0, 255))
    limits = (
        np.finfo(spec.dtype) if spec.dtype.kind == "f" else np.iinfo("u1" if spec.dtype.kind == "b" else spec.dtype)
    )
    if low == high or not all(limits.min <= end <= limits.max for end in (low, high)):
        raise InputError(
            f"--pixel-range {low:g} {high:g} is no range of {spec.dtype} values.", "For example:  --pixel-range 0 255"
        )
    journal.note(f"Images are scaled to {width}x{height}, as RGB from {low:g} to {high:g}. --pixel-range changes that.")
    batch = shape[0] if len(shape) == 4 else 1
    samples = []
    for start in _spread(list(range(0, len(files), batch)), journal):
        pixels = np.stack([_picture(files[(start + i) % len(files)], width, height, channels) for i in range(batch)])
        values = low + (pixels.transpose(0, 3, 1, 2) if channels_first else pixels) * ((high - low) / 255)
        samples.append(
            (
                str(files[start]),
                (values if spec.dtype.kind == "f" else values.round()).astype(spec.dtype).reshape(shape),
            )
        )
    return samples


def _picture(path: Path, width: int, height: int, channels: int) -> np.ndarray:
    from PIL import Image, ImageOps

    try:
        _refuse_stand_in(path)
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # 16 bits, which Pillow would clip rather than scale.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels]).resize(
                (width, height), Image.Resampling.BILINEAR
            )
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"cannot read the image {path}: {first_line(error)}.", "Remove it, or copy it again."
        ) from error
    return np.asarray(image, np.float64).reshape(height, width, channels)
