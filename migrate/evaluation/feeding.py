"""Turn a data set's samples into the engine's inputs, and run them in its batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from migrate.bundle.folder import Bundle
from migrate.bundle.report import TensorSpec, profile_numbers
from migrate.errors import InputError
from migrate.evaluation.data.dataset import Dataset
from migrate.evaluation.data.labels import some
from migrate.events import Log
from migrate.report.html import shape_text
from migrate.samples import arrays, images, preprocessing
from migrate.validation.arrays import Tensors


@dataclass(frozen=True)
class Fed:
    """One sample. Where the engine takes a batch, its arrays are a batch of one."""

    index: int
    name: str
    inputs: Tensors
    placement: images.Placement
    size: tuple[int, int]
    """The width and height of an input that is an image."""


def fed_inputs(bundle: Bundle) -> list[TensorSpec]:
    return [spec for spec in bundle.report.inputs if spec.name not in bundle.report.state]


class Feeder:
    def __init__(self, bundle: Bundle, dataset: Dataset, preprocess: Any, allow_code: bool, log: Log) -> None:
        self._dataset, self._specs = dataset, fed_inputs(bundle)
        self._batch = min((spec.profile(n)[0] or [1])[0] for spec in self._specs for n in profile_numbers([spec]))
        self.prepare: preprocessing.Preprocessor | None = None
        first, is_prepared = self._specs[0], preprocess is not None or bundle.report.preprocessing is not None
        self._is_pixels = (
            is_prepared
            and len(dataset.stacks) == 1
            and preprocessing.holds_images(dataset.stacks[first.name], np.dtype(first.dtype))
        )
        if self._is_pixels or any(map(dataset.is_image, range(len(dataset.files)))):
            self.prepare = _preprocessor(bundle, self._specs, preprocess, allow_code, log)
            files = (Path(dataset.name(index)) for index in range(len(dataset.files)) if dataset.is_image(index))
            self._survey = images.survey(files, self.prepare.target.channels)
            for note in (str(self.prepare), *self._survey.notes):
                log.note(note)
        elif preprocess is not None:
            problem = "--preprocess applies to images, and --data holds arrays that are the model's inputs already."
            raise InputError(problem, "Leave it out.")

    def image(self, index: int) -> Image.Image | None:
        if self._dataset.is_image(index):
            return images.upright(Path(self._dataset.name(index)))
        return images.of_pixels(self._dataset.stacks[self._specs[0].name].row(index)) if self._is_pixels else None

    def picture(self, index: int) -> np.ndarray | None:
        """Return a small copy of a sample that is an image, in RGB."""
        image = self.image(index)
        return None if image is None else images.thumbnail(image, self._survey)

    def read(self, index: int) -> Fed:
        where, first = self._dataset.name(index), self._specs[0]
        if self.prepare is not None and (image := self.image(index)) is not None:
            values, placement = self.prepare(image, where, self._survey)
            inputs = {first.name: values[None] if len(first.shape) == 4 else values}
            return Fed(index, where, inputs, placement, (self.prepare.target.width, self.prepare.target.height))
        given = self._arrays(index)
        inputs = {spec.name: self._fitted(where, spec, given[spec.name]) for spec in self._specs}
        target = _image_input(first, inputs[first.name].shape)
        size = (target.width, target.height) if target else (1, 1)
        return Fed(index, where, inputs, images.Placement(*size), size)

    def _arrays(self, index: int) -> Mapping[str, np.ndarray]:
        if self._dataset.stacks:
            return {name: stack.row(index) for name, stack in self._dataset.stacks.items()}
        loaded, names = arrays.load(Path(where := self._dataset.name(index))), [spec.name for spec in self._specs]
        found = loaded if isinstance(loaded, dict) else {arrays.UNNAMED: loaded}
        if (picked := arrays.for_inputs(found, names)) is None:
            problem = f"{where} holds {some(list(found))}, and the model takes {some(names)}."
            raise InputError(problem, "Save an .npz file with an array under the name of each input.")
        return picked

    def _fitted(self, where: str, spec: TensorSpec, array: np.ndarray) -> np.ndarray:
        """Bring an array into the engine's layout. It may lack the batch axis or a single channel, or not be flat."""
        array, rank = arrays.typed(where, spec.name, np.dtype(spec.dtype), array), len(spec.shape)
        forms = [array, array[None], array[None, ..., None], array[None, None], array[..., None]]
        forms = [form for form in (*forms, array.reshape(1, -1)) if form.ndim == rank]
        moved = [np.moveaxis(form, -1, 0 if rank == 3 else 1) for form in forms] if spec.channels_first else []
        for form in (*moved, *forms):
            if _takes(spec, form.shape) or (form.shape[:1] == (1,) and _takes(spec, (self._batch, *form.shape[1:]))):
                return form
        raise InputError(
            f"{where} gives {spec.name!r} the shape {list(array.shape)}, and the engine takes {shape_text(spec)}.",
            "A file holds one sample, and a stack has one in each row. Reshape the data.",
        )

    def batches(self) -> Iterator[list[Fed]]:
        """Yield the samples one by one, or as many of one shape as the engine's smallest batch holds."""
        batch: list[Fed] = []
        for fed in map(self.read, range(len(self._dataset))):
            if batch and (len(batch) == self._copies(batch[0]) or _shapes(fed) != _shapes(batch[0])):
                yield batch
                batch = []
            batch.append(fed)
        yield batch

    def _copies(self, fed: Fed) -> int:
        return 1 if all(_takes(spec, fed.inputs[spec.name].shape) for spec in self._specs) else self._batch

    def answers(self, model: Callable[[Tensors], Tensors], batch: Sequence[Fed]) -> list[Tensors]:
        """Return each sample's outputs. A batch that is not full is filled with copies."""
        if (size := self._copies(batch[0])) == 1:
            return [model(batch[0].inputs)]
        filled = (list(batch) * math.ceil(size / len(batch)))[:size]
        outputs = model({name: np.concatenate([fed.inputs[name] for fed in filled]) for name in batch[0].inputs})
        for name in (name for name, value in outputs.items() if value.shape[:1] != (size,)):
            raise InputError(
                f"the engine takes batches of {size}, and its output {name!r} has no row for each sample.",
                "Convert the model with a batch of 1, or a range from 1.",
            )
        return [{name: value[row : row + 1] for name, value in outputs.items()} for row in range(len(batch))]


def _shapes(fed: Fed) -> list[tuple[int, ...]]:
    return [array.shape for array in fed.inputs.values()]


def _takes(spec: TensorSpec, shape: Sequence[int]) -> bool:
    ends = (spec.profile(number) for number in profile_numbers([spec]))
    return len(shape) == len(spec.shape) and any(
        all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True)) for low, _, high in ends
    )


def _image_input(spec: TensorSpec, shape: Sequence[int]) -> preprocessing.ImageInput | None:
    if spec.channels_first and len(shape) in (3, 4) and shape[-3] in (1, 3, 4):
        return preprocessing.ImageInput(shape[-2], shape[-1], shape[-3], True, np.dtype(spec.dtype))
    return preprocessing.ImageInput.of(shape, spec.dtype)


def _preprocessor(
    bundle: Bundle, specs: Sequence[TensorSpec], given: Any, allow_code: bool, log: Log
) -> preprocessing.Preprocessor:
    usual = min((specs[0].profile(number) for number in profile_numbers(specs)), key=lambda ends: ends[0][:1])[1]
    if len(specs) > 1 or (target := _image_input(specs[0], usual)) is None:
        advice = "Save the inputs as a stack in an .npy or .npz file instead."
        raise InputError("images fit only a model with one input of 1, 3 or 4 channels.", advice)
    if given is not None or (stored := bundle.report.preprocessing) is None:
        if given is None and target.dtype.kind == "f":
            log.warn("The bundle stores no preprocessing, so the default applies. --preprocess gives the model's own.")
        return preprocessing.preprocessor(given, target)
    if stored.function is None:
        return preprocessing.restored(stored, target)
    if not allow_code:
        raise InputError(
            f"the bundle's preprocessing is the function {stored.function}, which is code.",
            "If you trust the bundle, add --allow-code. Or give another with --preprocess.",
        )
    home, _, name = stored.function.rpartition(":")
    if home == "__main__" or not name.isidentifier():
        raise InputError(f"the function {stored.function} cannot be imported.", "Give it again with --preprocess.")
    return preprocessing.preprocessor(f"{bundle.file(home) if home.endswith('.py') else home}:{name}", target)
