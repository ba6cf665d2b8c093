"""Find a data set's samples, and pair each with its label. No sample is read yet."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from migrate.errors import InputError
from migrate.evaluation.data import coco, tables
from migrate.evaluation.data.labels import ClassLabels, Labels, MaskLabels, composed, some
from migrate.events import Log
from migrate.samples import arrays, images
from migrate.samples.folders import files_below, visible

SAMPLES = images.SUFFIXES + arrays.SUFFIXES
LISTS = (".csv", ".tsv", ".txt", ".json")
SKIP = "To leave them out, add --skip-unlabelled."


@dataclass(frozen=True)
class Dataset:
    """Files in a folder, or else a stack for each input."""

    where: str
    folder: Path = Path()
    files: Sequence[str] = ()
    stacks: Mapping[str, arrays.Stack] = field(default_factory=dict)
    labels: Labels | None = None

    def __len__(self) -> int:
        return len(self.files or next(iter(self.stacks.values())))

    def name(self, index: int) -> str:
        return os.path.join(self.folder, self.files[index]) if self.files else f"{self.where}[{index}]"

    def is_image(self, index: int) -> bool:
        return bool(self.files) and not self.files[index].lower().endswith(arrays.SUFFIXES)


@dataclass(frozen=True)
class Reader:
    inputs: Sequence[str]
    has_classes: bool
    """Whether subfolders can be the model's classes."""
    column: str | None
    skip_unlabelled: bool
    log: Log

    def open(self, data: Any, labels: Any) -> Dataset:
        """`labels` is a path, an array, None for those that come with the data, or False for none."""
        for given in (given for given in (data, labels) if _is_path(given)):
            if not arrays.split_key(given)[0].exists():
                raise InputError(f"{given} does not exist.", "Check the path.")
        if _is_path(data) and os.path.isdir(data):
            return self._folder(Path(data), labels)
        if not _is_path(data) or arrays.split_key(data)[0].suffix.lower() in arrays.SUFFIXES:
            return self._stacked(data, labels)
        if (path := Path(data)).suffix.lower() not in LISTS or not (labels is None or labels is False):
            raise InputError(
                f"--data {path} is no data set.",
                "Name a folder, an .npy or .npz file, or in place of --labels a .csv, .txt or .json file.",
            )

        def find(name: str) -> str | None:
            return next((file for file in (name, _plain(name)) if os.path.isfile(path.parent / file)), None)

        hint = f"Its paths start from its own folder. For files elsewhere:  --data FOLDER --labels {path}"
        files, found = self._listed(path, find, hint)
        return Dataset(str(path), path.parent, files, labels=found if labels is None else None)

    def _listed(self, path: Path, find: tables.Find, hint: str) -> tuple[list[str], Labels]:
        if path.suffix.lower() == ".json":
            return coco.read(path, find, hint)
        return tables.of_files(path, self.column, find, hint, self.log)

    def _files(self, folder: Path, labels: Any = None) -> list[str]:
        """List the samples, without the labels if those lie among them."""
        inner = os.path.relpath(labels, folder) + "/" if _is_path(labels) else "/"
        present = [name for name in files_below(folder) if not f"{name}/".startswith(inner)]
        if not (files := [name for name in present if name.lower().endswith(SAMPLES)]):
            raise InputError(f"the folder {folder} holds no .npz, .npy or image files.", "Name the one that does.")
        if others := [name for name in present if not name.lower().endswith(SAMPLES)]:
            self.log.warn(
                f"{len(others):,} file(s) in {folder} are no images or arrays, and are left out: {some(others)}."
            )
        return files

    def _folder(self, folder: Path, labels: Any) -> Dataset:
        present = self._files(folder, labels)
        files, found = present, None
        if labels is None and self.has_classes and any("/" in name for name in present):
            files = [name for name in present if "/" in name]
            names = {entry.name: entry.name for entry in visible(folder) if entry.is_dir()}
            typed = [names[name.partition("/")[0]] for name in files]
            found = ClassLabels(typed, lambda index: str(folder / files[index]), list(names))
            return self._whole(Dataset(str(folder), folder, files, labels=found), present)
        if labels is None or labels is False:
            return Dataset(str(folder), folder, files)
        if not _is_path(labels) or arrays.split_key(labels)[0].suffix.lower() in arrays.SUFFIXES:
            problem = "an array of labels does not say which file each is for."
            raise InputError(problem, "Give a CSV file with the columns `file` and `label`.")
        if os.path.isdir(labels):
            return self._whole(self._with_masks(folder, present, Path(labels)), present)
        hint = f"Each name must be that of one file in {folder}. Correct it, or delete it."
        listed, kind = self._listed(Path(labels), _finder(folder, present), hint)
        return self._whole(Dataset(str(folder), folder, listed, labels=kind), present)

    def _with_masks(self, folder: Path, present: list[str], home: Path) -> Dataset:
        masks = self._files(home)
        find = _finder(home, masks)
        pairs = {name: mask for name in present if (mask := find(posixpath.splitext(name)[0])) is not None}
        if not pairs:
            problem = f"no mask in {home} has the name of a sample, such as {present[0]}."
            raise InputError(problem, "Give each mask its sample's name. The extension may differ.")
        if spare := sorted(set(masks) - set(pairs.values())):
            self.log.warn(f"{len(spare):,} mask(s) in {home} belong to no sample: {some(spare)}.")
        used = list(pairs.values())
        found = MaskLabels(len(used), lambda index: _mask(home / used[index]), lambda index: str(home / used[index]))
        return Dataset(str(folder), folder, list(pairs), labels=found)

    def _whole(self, dataset: Dataset, present: Sequence[str]) -> Dataset:
        if lacking := sorted(set(present) - set(dataset.files)):
            problem = f"{len(lacking):,} file(s) in {dataset.folder} have no label: {some(lacking)}."
            if not self.skip_unlabelled:
                raise InputError(problem, SKIP)
            self.log.warn(f"{problem} They are left out.")
        return dataset

    def _stacked(self, data: Any, labels: Any) -> Dataset:
        where, found = str(data) if _is_path(data) else "data", arrays.stacks(data)
        if (stacks := arrays.for_inputs(found, self.inputs)) is None:
            raise InputError(
                f"{where} holds {some(list(found))}, and the model takes {some(self.inputs)}.",
                "Pick the arrays, as in  --data set.npz:x_test --labels set.npz:y_test"
                if len(self.inputs) == 1
                else "Save an .npz file with a stack under the name of each input.",
            )
        if len(counts := {len(stack) for stack in stacks.values()}) > 1 or 0 in counts:
            listed = ", ".join(f"{len(stack)} for {name!r}" for name, stack in stacks.items())
            raise InputError(f"{where} holds these numbers of samples: {listed}.", "Stack them along the first axis.")
        dataset = Dataset(where, stacks=stacks)
        own = [key for key in found if key.lower() in arrays.LABEL_KEYS and found[key] not in stacks.values()]
        if labels is False or (labels is None and not own):
            return dataset
        source = f"{where}:{own[0]}" if labels is None else str(labels) if _is_path(labels) else "labels"
        kind = _from_stack(source, found[own[0]]) if labels is None else self._in_order(source, labels)
        if (count := len(kind.typed) if isinstance(kind, ClassLabels) else kind.count) != len(dataset):
            problem = f"{source} holds {count:,} labels, and {where} {len(dataset):,} samples."
            raise InputError(problem, "Give one for each sample, in their order. A header must say `label`.")
        return replace(dataset, labels=kind)

    def _in_order(self, where: str, labels: Any) -> ClassLabels | MaskLabels:
        if _is_path(labels) and arrays.split_key(labels)[0].suffix.lower() not in arrays.SUFFIXES:
            if os.path.isdir(labels) or where.lower().endswith(".json"):
                raise InputError(f"{where} labels files, and --data is a stack.", "Name the folder of the images.")
            return tables.in_order(Path(labels), self.column, self.log)
        found = arrays.stacks(labels)
        if len(keys := [key for key in found if len(found) == 1 or key.lower() in arrays.LABEL_KEYS]) != 1:
            raise InputError(f"{where} holds {some(list(found))}.", f"Pick one:  --labels {where}:KEY")
        return _from_stack(where, found[keys[0]])


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _plain(name: str) -> str:
    """Return a path as this system writes it. The list may come from Windows or macOS."""
    return posixpath.normpath(composed(name.replace("\\", "/")))


def _finder(folder: Path, files: Sequence[str]) -> tables.Find:
    """Find a file by its path in the folder or through it, or else by its name alone. The extension may be left out."""
    forms: list[Callable[[str], str]] = [
        lambda name: name,
        lambda name: posixpath.splitext(name)[0],
        posixpath.basename,
        lambda name: posixpath.splitext(posixpath.basename(name))[0],
    ]
    indices: dict[int, dict[str, str | None]] = {}
    homes = {f"/{_plain(path.name)}/" for path in (Path(os.path.abspath(folder)), folder.resolve())}

    def find(typed: str) -> str | None:
        name = _plain(typed)
        for wanted in (name, *(f"/{name}".rpartition(home)[2] for home in homes)):
            for number, form in enumerate(forms):
                if number not in indices:
                    index = indices[number] = {}
                    for file in files:
                        key = form(_plain(file))
                        index[key] = None if key in index else file
                if wanted in indices[number]:
                    return indices[number][wanted]
        return None

    return find


def _from_stack(where: str, stack: arrays.Stack) -> ClassLabels | MaskLabels:
    def place(index: int) -> str:
        return f"{where}[{index}]"

    def label(index: int) -> str:
        row = np.ravel(stack.row(index))
        if row.size == 1 and (row.dtype.kind != "f" or row[0] % 1 == 0):
            return str(row.astype(int if row.dtype.kind == "b" else str if row.dtype.kind == "S" else row.dtype)[0])
        if np.count_nonzero(row) != 1 or np.count_nonzero(row == 1) != 1:
            problem = f"{place(index)} is neither one class nor a one-hot row."
            raise InputError(problem, "Give one class for each sample, or add --no-labels.")
        return str(row.argmax())

    if sum(size > 1 for size in stack.shape[1:]) > 1:
        return MaskLabels(len(stack), lambda index: _whole_numbers(stack.row(index), place(index)), place)
    return ClassLabels([label(index) for index in range(len(stack))], place)


def _mask(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return _whole_numbers(arrays.load(path), str(path))
    values = np.asarray(images.upright(path))
    is_grey = values.ndim == 3 and values.shape[2] > 2 and (values[..., :3] == values[..., :1]).all()
    return _whole_numbers(values[..., 0] if is_grey else values, str(path))


def _whole_numbers(mask: np.ndarray, where: str) -> np.ndarray:
    if (mask := mask.squeeze()).ndim != 2 or mask.dtype.kind not in "fiub" or (mask.astype(np.int64) != mask).any():
        raise InputError(f"{where} is no map of class numbers.", "Save masks as grey or palette PNG, not in colours.")
    return mask.astype(np.int64)
