"""Read the user's own inputs: --data."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from migrate.bundle.folder import PREPROCESS
from migrate.bundle.report import Preprocessing
from migrate.errors import InputError, first_line, suggest
from migrate.events import Log
from migrate.frontends.model import Input, engine_name
from migrate.options import Options
from migrate.samples import arrays, images, preprocessing
from migrate.samples.folders import files_below
from migrate.validation.arrays import Tensors

MOST_SAMPLES = 32

Unread: TypeAlias = tuple[str, Callable[[], Any]]
"""A sample's name for messages, and a function that reads it."""


def read_data(options: Options, inputs: Sequence[Input], pinned: Sequence[str], log: Log) -> list[tuple[str, Tensors]]:
    """Read the samples that the proof rests on, each with its name for messages."""
    found = _listed(options, inputs, log)
    if len(found) > MOST_SAMPLES:
        log.note(f"The proof uses {MOST_SAMPLES} of the {len(found)} samples, evenly spread.")
    items = [(found[index][0], found[index][1]()) for index in spread(len(found), MOST_SAMPLES)]
    samples = [(where, _named(where, item, inputs, pinned)) for where, item in items]
    for name in sorted({engine_name(key) for _, item in items if isinstance(item, Mapping) for key in item}):
        if name in pinned:
            log.note(f"{name!r} is pinned, so its values in --data are not used.")
    return samples


def unused_data(options: Options, inputs: Sequence[Input], pinned: Sequence[str]) -> list[Unread]:
    """List the samples that `read_data` leaves out. Each is read when it is needed."""

    def named(where: str, read: Callable[[], Any]) -> Tensors:
        return _named(where, read(), inputs, pinned)

    found = _listed(options, inputs, Log())
    used = set(spread(len(found), MOST_SAMPLES))
    return [(where, partial(named, where, read)) for index, (where, read) in enumerate(found) if index not in used]


def store_preprocessing(options: Options, inputs: Sequence[Input], folder: Path, log: Log) -> Preprocessing | None:
    """Return the preprocessing that was given, or that images in --data got. A function's file joins the bundle."""
    is_known = options.preprocess is not None or options.pixel_range is not None or any(s.pixel_range for s in inputs)
    if not is_known and all(map(_is_array, _files(options.data, Log()))):
        return None
    settings = preprocessing.parse(options.preprocess, _image_input(inputs)[0], options.pixel_range)
    home, _, function = (settings.function or "").rpartition(":")
    if not home.endswith(".py"):
        return settings
    arrays.require_content(Path(home))
    shutil.copyfile(home, folder / PREPROCESS)
    log.note(f"The bundle holds a copy of {home}. `evaluate` runs it only with --allow-code.")
    return settings._replace(function=f"{PREPROCESS}:{function}")


def spread(count: int, most: int) -> list[int]:
    """Choose up to `most` of `count` places, evenly spread."""
    taken = min(count, most)
    return [index * count // taken for index in range(taken)]


def _listed(options: Options, inputs: Sequence[Input], log: Log) -> list[Unread]:
    data, files = options.data, _files(options.data, log)
    pictures = [file for file in files if not _is_array(file)]
    is_path = isinstance(data, str | os.PathLike)
    is_single = not (pictures or os.path.isdir(data)) if is_path else not isinstance(data, list | tuple | None)
    where, found = str(data) if is_path else "data", arrays.stacks(data) if is_single else {}
    stacked = arrays.for_inputs(found, [spec.name for spec in inputs]) or {}
    is_prepared = options.preprocess is not None or options.pixel_range is not None
    if is_prepared and len(stacked) == 1 and preprocessing.holds_images(stacked[inputs[0].name], inputs[0].dtype):
        return _image_samples(where, stacked[inputs[0].name], inputs, options, log)
    if options.pixel_range is not None and not pictures:
        raise InputError("--pixel-range applies to images, and --data names none.", "Name images, or leave it out.")
    if stacked and (rows := _rows(where, stacked, inputs, options)):
        log.note(f"--data is read as a stack of {len(rows)} samples.")
        return rows
    if files or data is None:
        key = arrays.split_key(data)[1] if files else None
        listed: list[Unread] = [(str(file), partial(arrays.load, file, key)) for file in files if _is_array(file)]
        return listed + (_image_samples(where, pictures, inputs, options, log) if pictures else [])
    if not isinstance(data, list | tuple):
        return [("data", lambda: data)]
    if not data:
        raise InputError("data= holds no samples.", "Give at least one, or leave it out.")
    return [(f"data[{index}]", partial(data.__getitem__, index)) for index in range(len(data))]


def _rows(where: str, stacked: Mapping[str, arrays.Stack], inputs: Sequence[Input], options: Options) -> list[Unread]:
    """Split arrays along their first axis, if only then they fit, or if a number of samples was asked for."""

    def fits(spec: Input, shape: Sequence[int]) -> bool:
        if spec.given is not None or spec.declared is None:
            return spec.given is None or spec.given.holds(shape)
        return len(shape) == len(spec.declared) and all(a in (-1, b) for a, b in zip(spec.declared, shape, strict=True))

    count, rows = len(stacked[inputs[0].name]), {name: stack.shape[1:] for name, stack in stacked.items()}
    is_one = options.calibration_samples is None and all(fits(spec, stacked[spec.name].shape) for spec in inputs)
    if is_one or count < 2 or any(len(stack) != count for stack in stacked.values()):
        return []
    batch = max([1, *(inputs[0].given.opt if inputs[0].given else inputs[0].declared or ())[:1]])

    def read(start: int) -> Tensors:
        return {n: np.stack([s.row((start + row) % count) for row in range(batch)]) for n, s in stacked.items()}

    def whole(index: int) -> Tensors:
        return {name: stack.row(index) for name, stack in stacked.items()}

    if all(fits(spec, (batch, *rows[spec.name])) for spec in inputs):
        return [(f"{where}[{start}]", partial(read, start)) for start in range(0, count, batch)]
    if all(fits(spec, rows[spec.name]) for spec in inputs):
        return [(f"{where}[{index}]", partial(whole, index)) for index in range(count)]
    return []


def _files(data: Any, log: Log) -> list[Path]:
    if not isinstance(data, str | os.PathLike):
        return []
    if not (path := arrays.split_key(data)[0]).exists():
        raise InputError(f"--data {path} does not exist.", "Check the path.")
    if not path.is_dir():
        return [path]
    present = [path / name for name in files_below(path)]
    files = [p for p in present if p.suffix.lower() in arrays.SUFFIXES + images.SUFFIXES and p.is_file()]
    if not files:
        raise InputError(
            f"the folder {path} holds no .npz, .npy or image files.", "Put sample inputs there, or leave out --data."
        )
    if others := sorted(set(present) - set(files)):
        log.note(f"{len(others)} file(s) of --data are no arrays or images and are not used, such as {others[0]}.")
    return files


def _is_array(path: Path) -> bool:
    return path.suffix.lower() not in images.SUFFIXES


def _named(where: str, item: Any, inputs: Sequence[Input], pinned: Sequence[str]) -> Tensors:
    names = [spec.name for spec in inputs]
    takes = f"The inputs are {', '.join(map(repr, names))}."
    if not isinstance(item, Mapping) or list(item) == [arrays.UNNAMED]:
        if len(inputs) > 1:
            raise InputError(
                f"{where} holds one unnamed array, and the model has {len(inputs)} inputs.",
                takes,
                "Use an .npz with those names.",
            )
        item = {names[0]: item[arrays.UNNAMED] if isinstance(item, Mapping) else item}
    keys = [engine_name(key) for key in item]
    for name in sorted({key for key in keys if keys.count(key) > 1}):
        raise InputError(f"{where} has two arrays for {name!r}.", "Keep one of them.")
    try:
        given = {engine_name(key): np.asarray(value) for key, value in item.items() if engine_name(key) not in pinned}
    except ValueError as error:
        raise InputError(f"{where} is not an array: {first_line(error)}", "Give each input as one array.") from error
    for name in sorted(given.keys() - set(names)):
        raise InputError(f"{where} has an array {name!r}, which is no input.", suggest(name, names), takes)
    for name in sorted(set(names) - given.keys()):
        raise InputError(f"{where} has no array for input {name!r}.", takes)
    return {spec.name: arrays.typed(where, spec.name, spec.dtype, given[spec.name]) for spec in inputs}


def _image_input(inputs: Sequence[Input]) -> tuple[preprocessing.ImageInput, list[int]]:
    shape = list(inputs[0].given.opt if inputs[0].given else inputs[0].declared or ()) if len(inputs) == 1 else []
    shape[:1] = [1] if len(shape) == 4 and shape[0] < 0 else shape[:1]
    if len(inputs) == 1 and (not shape or shape[-3:] == [-1] * 3):
        raise _unsized(inputs[0].name)
    if not shape or (target := preprocessing.ImageInput.of(shape, inputs[0].dtype)) is None:
        raise InputError(
            "images fit only a model with one input of 1, 3 or 4 channels.", "Save the inputs as .npz files instead."
        )
    return replace(target, pixel_range=inputs[0].pixel_range), shape


def _unsized(name: str) -> InputError:
    return InputError(f"input {name!r} needs a size to scale the images to.", f"Give one:  --input {name}=1x300x300x3")


def _image_samples(
    where: str, source: list[Path] | arrays.Stack, inputs: Sequence[Input], options: Options, log: Log
) -> list[Unread]:
    target, shape = _image_input(inputs)
    if -1 in shape:
        raise _unsized(inputs[0].name)
    prepare = preprocessing.preprocessor(options.preprocess, target, options.pixel_range)
    files = source if isinstance(source, list) else []
    for file in files:
        arrays.require_content(file)
    found = images.survey(files, target.channels)
    for note in (f"{prepare} --preprocess and --pixel-range change that.", *found.notes):
        log.note(note)
    batch, count = shape[0] if len(shape) == 4 else 1, len(source)

    def place(index: int) -> str:
        return str(files[index]) if files else f"{where}[{index}]"

    def prepared(index: int) -> np.ndarray:
        image = images.upright(source[index]) if isinstance(source, list) else images.of_pixels(source.row(index))
        return prepare(image, place(index), found)[0]

    def read(start: int) -> np.ndarray:
        return np.stack([prepared((start + row) % count) for row in range(batch)]).reshape(shape)

    return [(place(start), partial(read, start)) for start in range(0, count, batch)]
