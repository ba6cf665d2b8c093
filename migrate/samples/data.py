"""Read the user's own inputs: --data."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from migrate.errors import InputError, first_line, suggest
from migrate.events import Log
from migrate.frontends.model import Input, engine_name
from migrate.options import Options
from migrate.validation.arrays import Tensors

ARRAYS = (".npz", ".npy")
IMAGES = tuple(".jpg .jpeg .jfif .png .bmp .webp .tif .tiff .ppm .pgm .pbm .pnm .pfm .gif .jp2 .avif .tga".split())
MOST_SAMPLES = 32

Unread: TypeAlias = tuple[str, Callable[[], Any]]
"""A sample's name for messages, and a function that reads it."""


def read_data(options: Options, inputs: Sequence[Input], pinned: Sequence[str], log: Log) -> list[tuple[str, Tensors]]:
    """Read the samples that the proof rests on, each with its name for messages."""
    found = _listed(options, inputs, log)
    if len(found) > MOST_SAMPLES:
        log.note(f"The proof uses {MOST_SAMPLES} of the {len(found)} samples, evenly spread.")
    items = [(found[index][0], found[index][1]()) for index in _spread(len(found))]
    samples = [(where, _named(where, item, inputs, pinned)) for where, item in items]
    for name in sorted({engine_name(key) for _, item in items if isinstance(item, Mapping) for key in item}):
        if name in pinned:
            log.note(f"{name!r} is pinned, so its values in --data are not used.")
    return samples


def unused_data(options: Options, inputs: Sequence[Input], pinned: Sequence[str]) -> Iterator[tuple[str, Tensors]]:
    """Yield the samples that `read_data` leaves out."""
    found = _listed(options, inputs, Log())
    used = set(_spread(len(found)))
    for index, (where, read) in enumerate(found):
        if index not in used:
            yield where, _named(where, read(), inputs, pinned)


def _spread(count: int) -> list[int]:
    taken = min(count, MOST_SAMPLES)
    return [index * count // taken for index in range(taken)]


def _listed(options: Options, inputs: Sequence[Input], log: Log) -> list[Unread]:
    data = options.data
    files = _files(Path(data), log) if isinstance(data, str | os.PathLike) else []
    pictures = [file for file in files if not _is_array(file)]
    if options.pixel_range is not None and not pictures:
        raise InputError("--pixel-range applies to images, and --data names none.", "Name images, or leave it out.")
    if files or data is None:
        arrays: list[Unread] = [(str(file), partial(_load, file)) for file in files if _is_array(file)]
        return arrays + (_image_samples(pictures, inputs, options, log) if pictures else [])
    if not isinstance(data, list | tuple):
        return [("data", lambda: data)]
    if not data:
        raise InputError("data= holds no samples.", "Give at least one, or leave it out.")
    return [(f"data[{index}]", partial(data.__getitem__, index)) for index in range(len(data))]


def _files(path: Path, log: Log) -> list[Path]:
    if not path.exists():
        raise InputError(f"--data {path} does not exist.", "Check the path.")
    if not path.is_dir():
        return [path]
    visible = (p for p in path.rglob("*") if not any(part.startswith(".") for part in p.relative_to(path).parts))
    present = sorted(p for p in visible if not p.is_dir())
    files = [p for p in present if p.suffix.lower() in ARRAYS + IMAGES and p.is_file()]
    if not files:
        raise InputError(
            f"the folder {path} holds no .npz, .npy or image files.", "Put sample inputs there, or leave out --data."
        )
    if others := sorted(set(present) - set(files)):
        log.note(f"{len(others)} file(s) of --data are no arrays or images and are not used, such as {others[0]}.")
    return files


def _is_array(path: Path) -> bool:
    return path.suffix.lower() not in IMAGES


def _require_content(path: Path) -> None:
    try:
        with path.open("rb") as file:
            head = file.read(32)
    except OSError as error:
        raise InputError(f"cannot read {path}: {first_line(error)}.", "Check its permissions.") from error
    if not head:
        raise InputError(f"{path} is empty.", "Copy or save it again.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data.", "Fetch the real file:  git lfs pull")


def _load(path: Path) -> Any:
    try:
        _require_content(path)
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
    keys = [engine_name(key) for key in item]
    for name in sorted({key for key in keys if keys.count(key) > 1}):
        raise InputError(f"{where} has two arrays for {name!r}.", "Keep one of them.")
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
    changed = np.isinf(typed) != np.isinf(array) if spec.dtype.kind == "f" else typed != array
    if changed.any() or (array.any() and not typed.any()):
        raise InputError(
            f"{where} gives {spec.name!r} values that do not fit in {spec.dtype}, the model's type.",
            f"They run from {array.min():g} to {array.max():g}. Scale them as the model expects.",
        )
    return typed


def _image_samples(files: list[Path], inputs: Sequence[Input], options: Options, log: Log) -> list[Unread]:
    from migrate.samples import images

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
    for file in files:
        _require_content(file)
    found, colours = images.survey(files, channels), {1: "grey", 3: "RGB", 4: "RGBA"}[channels]
    scaled = f"Images are scaled to {width}x{height}, as {colours} from {low:g} to {high:g}."
    for note in (f"{scaled} --pixel-range changes that.", *found.notes):
        log.note(note)
    batch = shape[0] if len(shape) == 4 else 1

    def read(start: int) -> np.ndarray:
        chosen = (files[(start + row) % len(files)] for row in range(batch))
        pixels = np.stack([images.read_image(file, width, height, channels, found) for file in chosen])
        values = low + (pixels.transpose(0, 3, 1, 2) if channels_first else pixels) * (high - low)
        return (values if spec.dtype.kind == "f" else values.round()).astype(spec.dtype).reshape(shape)

    return [(str(files[start]), partial(read, start)) for start in range(0, len(files), batch)]
