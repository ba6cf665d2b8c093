"""Read a manifest in YAML, TOML or CSV. Each fault is reported with its line."""

from __future__ import annotations

import csv
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import yaml

from migrate.errors import InputError, first_line, suggest
from migrate.frontends.detect import decode
from migrate.zoo import settings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
SUFFIXES = {".yaml": "yaml", ".yml": "yaml", ".toml": "toml", ".csv": "csv", ".tsv": "csv"}
SECTIONS = ("version", "defaults", "models")
MOST_VALUES = 2_000_000
"""YAML's aliases can make a small file mean an endless one."""
NO_MODEL = re.compile(r"(?i)```.*|(grand |sub-?)?(totals?|totale|sum|summe|gesamt|итого|合計|合计|总计)\b[\s\d:()]*")

Document = tuple[Any, Callable[..., int]]
"""A loader returns the content, and a function that finds the line for a path of keys and indices."""
Entry = tuple[dict[str, Any], Callable[[], int]]
"""A model has its settings, and a function that finds its line."""


class _LineError(InputError):
    def __init__(self, line: int, problem: str, *details: str) -> None:
        super().__init__(f"line {line}: {problem}", *details)


def read(path: Path, given: dict[str, Any]) -> list[Entry]:
    """List the models. A model's own settings override those `given`, which override the defaults."""
    load = {"yaml": _yaml, "toml": _toml, "csv": _csv}[SUFFIXES.get(path.suffix.lower(), "csv")]
    try:
        content = re.sub(r"\r+\n|\r", "\n", decode(path.read_bytes())).lstrip("\ufeff").rstrip("\x1a")
        if fence := re.match(r"\s*(```|~~~)", content):
            raise _LineError(fence[0].count("\n") + 1, "this is a Markdown fence.", "Delete it, and the closing one.")
        entries = list(_entries(*load(content), path.parent, given))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a manifest.") from None
    except _LineError as error:
        raise InputError(f"{path}, {error}") from None
    if not entries:
        raise InputError(f"{path} lists no models.", "`trt-migrate batch FOLDER --init` writes a manifest.")
    return entries


def _entries(top: Any, line: Callable[..., int], base: Path, given: dict[str, Any]) -> Iterator[Entry]:
    def table(content: Any, *where: Any) -> dict[Any, Any]:
        if not isinstance(content, dict | None):
            raise _LineError(line(*where), "keys and their values belong here.")
        return content or {}

    def values(content: Any, *where: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for typed, value in table({"model": content} if isinstance(content, str) else content, *where).items():
            try:
                if settings.known_key(typed := str(typed)) == "note" or value is None or not str(value).strip():
                    continue
                key, value = settings.read(typed, value)
            except InputError as error:
                raise _LineError(line(*where, typed), str(error)) from None
            if key in found:
                raise _LineError(line(*where, typed), f"{typed!r} is given twice.", "Keep one.")
            if key in ("model", "name") and where == ("defaults",):
                raise _LineError(line(*where, typed), f"{typed!r} belongs to one model, and cannot be a default.")
            found[key] = settings.located(value, base)
        return found

    sections: dict[str, Any] = {}
    for key, content in table({"models": top} if isinstance(top, list) else top).items():
        if (name := str(key).strip().lower()) not in SECTIONS or name in sections:
            hint = suggest(name, SECTIONS) or "Options go under `defaults`, or with a model under `models`."
            raise _LineError(line(key), f"{key!r} is no section, or is given twice.", hint)
        sections[name] = content
    if (version := str(sections.get("version", FORMAT_VERSION)).removesuffix(".0")) != str(FORMAT_VERSION):
        raise _LineError(line("version"), f"this release reads manifests of version {FORMAT_VERSION}, not {version}.")
    defaults, models = values(sections.get("defaults"), "defaults"), sections.get("models")
    for key, content in enumerate(models) if isinstance(models, list) else table(models, "models").items():
        own, here = values(content, "models", key), partial(line, "models", key)
        if isinstance(key, str):
            own.setdefault("name", key.strip())
        if (model := own.get("model")) is None:
            raise _LineError(here(), "this entry names no model.", "Give the path of its file as `model`.")
        label = NO_MODEL.fullmatch(model.name) or NO_MODEL.fullmatch(own.get("name", ""))
        if label and not model.suffix and not os.path.exists(model):
            raise _LineError(here(), f"{label[0]!r} is no model.", "Delete the line, or correct the path.")
        yield defaults | given | own, here


class _AsTyped(yaml.SafeLoader):
    """This loader keeps scalars as text. YAML's own reading turns the tensor `1:0` into 60, and `no` into false."""


for _kind in ("bool", "int", "float", "timestamp", "value"):
    _AsTyped.add_constructor(f"tag:yaml.org,2002:{_kind}", _AsTyped.yaml_constructors["tag:yaml.org,2002:str"])


def _yaml(content: str) -> Document:
    def line(*where: Any) -> int:
        start = node = root
        for part in where:
            if isinstance(node, yaml.MappingNode):
                pairs = {str(key.value).strip().lower(): (key, value) for key, value in node.value}
                start, node = pairs.get(str(part).strip().lower(), (start, node))
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                start = node = node.value[part]
        return int(start.start_mark.line) + 1

    try:
        root: Any = yaml.compose(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        for node in (nodes := [root]):
            if len(nodes) > MOST_VALUES:
                raise _LineError(node.start_mark.line + 1, "its aliases make the manifest too large.")
            if isinstance(node, yaml.SequenceNode):
                nodes += node.value
            elif isinstance(node, yaml.MappingNode):
                seen: dict[str, yaml.Node] = {}
                for key, value in node.value:
                    if key.value != "<<" and isinstance(key.value, str) and seen.setdefault(key.value, key) is not key:
                        raise _LineError(key.start_mark.line + 1, f"{key.value!r} is given twice.", "Keep one.")
                    nodes += key, value
        return root and _AsTyped("").construct_document(root), line
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", first_line(error))
        advice = "Indent with spaces, not tabs." if "\t" in content else "Check its indentation and quotes."
        raise _LineError(mark.line + 1 if mark else 1, f"it is not valid YAML: {problem}.", advice) from None


def _toml(content: str) -> Document:
    def line(*where: Any) -> int:
        """Search the text for each key in turn, since tomllib keeps no positions."""
        at = 0
        for part in where:
            pattern = re.compile(rf"""(?im)(^|[\[{{,.])[ \t]*["']?{re.escape(str(part))}["']?\s*[=\].]""")
            if isinstance(part, int):
                at = tables[part] if part < len(tables) else at
            elif found := pattern.search(content, at):
                at = found.start()
        return content.count("\n", 0, at) + 1

    tables = [found.start() for found in re.finditer(r"(?im)^[ \t]*\[\[\s*models\s*\]\]", content)]
    try:
        return tomllib.loads(content), line
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).partition(" (at line ")
        number = int(place.partition(",")[0] or content.count("\n") + 1)
        raise _LineError(number, f"it is not valid TOML: {problem}.") from None


def _csv(content: str) -> Document:
    def count_keys(text: str) -> int:
        return sum(settings.plain_key(cell) in settings.KEYS for cell in re.split(r'[,;\t|"]', text) if text[0] != "#")

    lines = io.StringIO(content).readlines()
    if not count_keys(header := max(lines[:100], key=count_keys, default="#")):  # Titles may stand above it.
        raise _LineError(1, "there is no header row.", "Name the columns, as in:  model,inputs,outputs")
    number = start = lines.index(header) + 1
    top: dict[str, Any] = {"defaults": {}, "models": []}
    places: dict[tuple[Any, ...], int] = {}
    try:
        delimiter = csv.Sniffer().sniff(header, ",;\t|").delimiter if re.search("[,;\t|]", header) else ","
        reader = csv.reader(lines[start - 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
        keys = _columns(names := next(reader))
        number = start + reader.line_num
        for row in reader:
            cells = {} if row == names or "".join(row[:1]).startswith("#") else _cells(keys, row, delimiter)
            if cells.get("model", "").lower() == "defaults":
                del cells["model"]
                if twice := cells.keys() & top["defaults"].keys():
                    raise InputError(f"{min(twice)!r} is given twice.", "Keep one.")
                top["defaults"] |= cells
                places |= {("defaults", key): number for key in cells}
            elif cells:
                places["models", len(top["models"])] = number
                top["models"].append(cells)
            number = start + reader.line_num
    except csv.Error as error:
        raise _LineError(number, f"it is not valid CSV: {error}.", "Check its quotation marks.") from None
    except InputError as error:
        raise _LineError(number, str(error)) from None
    return top, lambda *where: places[where[:2]]


def _columns(names: list[str]) -> list[str]:
    keys = [name.strip() and settings.known_key(name) for name in names]
    if twice := [key for key in keys if key not in ("", "note") and keys.count(key) > 1]:
        raise InputError(f"two columns give {twice[0]!r}.", "Keep one.")
    if "model" not in keys:
        raise InputError("there is no column `model`.", "It holds the path of each model.")
    return keys


def _cells(keys: list[str], row: list[str], delimiter: str) -> dict[str, str]:
    """Return a row's values by key, without the mark that `--init` writes before what would be read as a formula."""
    cells = [(key, cell.strip()) for key, cell in zip_longest(keys, row, fillvalue="") if cell.strip()]
    if stray := [cell for key, cell in cells if not key]:
        advice = f"Put a value that holds {delimiter!r} in double quotes."
        raise InputError(f"{stray[0]!r} is in a column without a name.", advice)
    return {key: re.sub(r"^'(?=[=+@-])", "", cell) for key, cell in cells if key != "note"}
