"""Tell which of the model's classes a label means."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from migrate.errors import InputError, suggest
from migrate.evaluation.data.coco import read_json
from migrate.evaluation.data.labels import ClassLabels, composed, read_text, some
from migrate.evaluation.data.tables import whole_number
from migrate.events import Log

NAME_THEM = "--classes FILE gives the model's classes, one on each line."
SHIFT_THEM = "--label-offset N is added to each label: 1 if class 0 is a background, -1 if the labels start at 1."


@dataclass(frozen=True)
class Classes:
    names: Mapping[int, Sequence[str]]
    """By the label's number, with every name that it goes by. The last is shown. It is empty without --classes."""
    offset: int = 0
    """What is added to a label's number to give the model's."""

    @staticmethod
    def read(source: Path | Sequence[str] | None, offset: int) -> Classes:
        if not isinstance(source, Path):
            return Classes({index: [str(name)] for index, name in enumerate(() if source is None else source)}, offset)
        text = read_text(source)
        is_label_map = re.search(r"(?m)^\s*item\s*:?\s*\{", text)
        names = _from_json(source) if source.suffix.lower() == ".json" else None
        if not (names := names or (_from_label_map(text) if is_label_map else _from_lines(source, text))):
            raise InputError(f"{source} names no classes.", NAME_THEM)
        return Classes(names, offset)

    @cached_property
    def _numbers(self) -> dict[str, set[int]]:
        found = defaultdict(set)
        for number, names in self.names.items():
            for spelling in (spelling for name in names for spelling in _spellings(name)):
                found[spelling].add(number + self.offset)
        return dict(found)

    def knows(self, name: str) -> bool:
        return any(spelling in self._numbers for spelling in _spellings(name))

    def number(self, name: str, where: str) -> int:
        found = next((self._numbers[spelling] for spelling in _spellings(name) if spelling in self._numbers), set())
        if not found:
            near = suggest(name, [name for names in self.names.values() for name in names])
            raise InputError(f"{where}: the model has no class {name!r}.", near, "Correct the label, or --classes.")
        if len(found) > 1:
            raise InputError(f"{where}: {name!r} is the name of the classes {some(sorted(found))}.", "Rename them.")
        return min(found)

    def shown(self, number: int) -> str:
        return self.names.get(number - self.offset, [f"class {number}"])[-1]


def _spellings(name: str) -> tuple[str, str]:
    """Return the name as it is, and a looser form that equals no name."""
    exact = composed(name)
    return exact, "\0" + " ".join(exact.casefold().replace("_", " ").split())


def _from_lines(path: Path, text: str) -> dict[int, list[str]]:
    lines = [line.strip() for line in text.rstrip().split("\n")]
    numbered = [re.fullmatch(r"(\d+)[\s:,;]+(\S.*)", line) for line in lines if line]
    if all(numbered):
        return {int(found[1]): _aliases(found[2]) for found in numbered if found}
    if "" in lines:
        problem = f"{path}, line {lines.index('') + 1}: it is empty, and may or may not stand for a class."
        raise InputError(problem, "Delete it, or write a name there.")
    return dict(enumerate(map(_aliases, lines)))


def _aliases(line: str) -> list[str]:
    """ImageNet's lines read `n01440764 tench, Tinca tinca`."""
    synset = re.fullmatch(r"(n\d{8})\s+(.*)", line := line.strip("\"'"))
    return [line, synset[1], synset[2], synset[2].partition(",")[0]] if synset else [line]


def _from_label_map(text: str) -> dict[int, list[str]]:
    """Read the Object Detection API's form."""
    items = (item for item in re.split(r"\bitem\s*:?\s*\{", re.sub(r"(?m)^\s*#.*", "", text)))
    numbered = (
        (re.search(r"\bid\s*:\s*(\d+)", item), re.findall(r"name\s*:\s*([\"'])(.*?)\1", item)) for item in items
    )
    return {int(number[1]): [name for _, name in names] for number, names in numbered if number and names}


def _from_json(path: Path) -> dict[int, list[str]]:
    """Read a list, names by number as in imagenet_class_index.json, or numbers by name as in Keras's class_indices."""
    content = read_json(path)
    pairs = list(content.items() if isinstance(content, dict) else enumerate(content if type(content) is list else ()))
    if isinstance(content, dict) and all(type(value) is int for _, value in pairs):
        pairs = [(number, name) for name, number in pairs]
    names = {whole_number(str(key)): value if isinstance(value, list) else [value] for key, value in pairs}
    if not names or None in names or not all(value and not isinstance(value[0], dict) for value in names.values()):
        raise InputError(f"{path} is no list of names, and maps no numbers to names.", NAME_THEM)
    return {key or 0: list(map(str, value)) for key, value in names.items()}


def numbered(labels: ClassLabels, classes: Classes, count: int | None, log: Log) -> tuple[np.ndarray, Classes]:
    """Return the model's class for each label, and the names of the classes. `count` is their number, if known."""
    places = {name: labels.place(labels.typed.index(name)) for name in dict.fromkeys(labels.typed)}
    numbers = {name: number for name in places if (number := whole_number(name)) is not None}
    are_numbers = 2 * sum(name in numbers for name in labels.typed) > len(labels.typed)
    if are_numbers and not all(map(classes.knows, places)):
        for name in (name for name in places if name not in numbers):
            raise InputError(f"{places[name]}: {name!r} is no class number, as the others are.", "Correct the label.")
        numbers = {name: number + classes.offset for name, number in numbers.items()}
        if labels.folders and sorted(numbers) != sorted(numbers, key=numbers.__getitem__):
            log.note(f"Each folder's name is its class number, and not its place in the alphabet. {NAME_THEM}")
    else:
        classes = classes if classes.names else _alphabetical(labels, classes.offset, count, log)
        if count is not None and (last := max(classes.names) + classes.offset) != count - 1:
            problem = f"--classes ends at class {last}, and the model's classes are 0 to {count - 1}."
            raise InputError(problem, "List them all, without a title.", SHIFT_THEM)
        numbers = {name: classes.number(name, where) for name, where in places.items()}
    for name, number in numbers.items():
        require_class(number, count, places[name])
    return np.array([numbers[name] for name in labels.typed]), classes


def _alphabetical(labels: ClassLabels, offset: int, count: int | None, log: Log) -> Classes:
    """Number the names as Keras and torchvision do. That is right only if none is missing."""
    names = sorted({composed(name) for name in labels.folders or labels.typed})
    if count is None or len(names) + offset != count:
        rarest = Counter(labels.typed).most_common()[-1][0]
        raise InputError(
            f"the labels name {len(names)} classes ({some(names)}), and the model has {count or 'no known number'}.",
            f"The rarest is {rarest!r}: {labels.place(labels.typed.index(rarest))}.",
            NAME_THEM,
            SHIFT_THEM * (count == len(names) + 1),
            "If the folders are no classes, add --no-labels." * bool(labels.folders),
        )
    log.note(f"The classes are numbered in alphabetical order: {some(names)}. {NAME_THEM}")
    return Classes.read(names, offset)


def require_class(number: int, count: int | None, where: str, *advice: str) -> None:
    if number < 0 or (count is not None and number >= count):
        known = "" if count is None else f": its classes are 0 to {count - 1}"
        raise InputError(f"{where}: the model has no class {number}{known}.", *advice, SHIFT_THEM)
