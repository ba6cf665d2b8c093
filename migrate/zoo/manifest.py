"""Read a manifest in YAML, TOML or CSV. Each fault is reported with its line."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import tomllib
import yaml

from migrate.errors import InputError, first_line, suggest
from migrate.zoo import settings

FORMAT_VERSION = 1
SUFFIXES = {".yaml": "yaml", ".yml": "yaml", ".toml": "toml", ".csv": "csv", ".tsv": "csv"}
SECTIONS = ("version", "defaults", "models")
MOST_VALUES = 2_000_000
"""YAML's aliases can make a small file mean an endless one."""


class Cell(NamedTuple):
    key: str
    value: Any
    line: int


@dataclass
class Entry:
    line: int
    values: dict[str, Any] = field(default_factory=dict)


@dataclass
class Manifest:
    defaults: dict[str, Any]
    entries: list[Entry]


class _LineError(Exception):
    """The line, then the parts of the message."""


@contextmanager
def _at(line: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise _LineError(line, str(error)) from None


def read(path: Path) -> Manifest:
    try:
        content = _decoded(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from error
    try:
        defaults, rows = {"yaml": _yaml, "toml": _toml, "csv": _csv}[SUFFIXES.get(path.suffix.lower(), "csv")](content)
        manifest = Manifest(_values(defaults, path.parent), [Entry(n, _values(c, path.parent)) for n, c in rows])
        for cell in defaults:
            if settings.plain_key(cell.key) in ("model", "name") and cell.value:
                raise _LineError(cell.line, f"{cell.key!r} belongs to one model, and cannot be a default.")
        for entry in manifest.entries:
            if "model" not in entry.values:
                raise _LineError(entry.line, "this entry names no model.", "Give the path of its file as `model`.")
    except _LineError as error:
        raise InputError(f"{path}, line {error.args[0]}: {error.args[1]}", *error.args[2:]) from None
    if not manifest.entries:
        raise InputError(f"{path} lists no models.", "`trt-migrate batch FOLDER --init` writes a manifest.")
    return manifest


def _decoded(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = raw.decode("utf-16", errors="replace")
    else:
        try:
            content = raw.decode("utf-8-sig")
        except UnicodeDecodeError:  # What Excel writes as plain "CSV" in western Europe and America.
            content = raw.decode("cp1252", errors="replace")
    return re.sub(r"\r+\n|\r", "\n", content).lstrip("\ufeff").rstrip("\x1a")


def _values(cells: list[Cell], base: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for cell in cells:
        with _at(cell.line):
            settings.known_key(cell.key)
            if cell.value is None or (isinstance(cell.value, str) and not cell.value.strip()):
                continue
            key, value = settings.read(cell.key, cell.value)
            if key in values:
                raise InputError(f"{cell.key!r} is given twice.", "Keep one.")
            values[key] = settings.located(value, base)
    values.pop("note", None)
    return values


Rows = tuple[list[Cell], list[tuple[int, list[Cell]]]]
"""The defaults, and each model with its line."""


def _sections(cells: list[Cell]) -> dict[str, Cell]:
    found: dict[str, Cell] = {}
    for cell in cells:
        key = cell.key.strip().lower()
        if key not in SECTIONS:
            hint = suggest(key, SECTIONS) or "Options go under `defaults`, or with a model under `models`."
            raise _LineError(cell.line, f"{cell.key!r} is no section.", hint)
        if found.setdefault(key, cell) is not cell:
            raise _LineError(cell.line, f"{cell.key!r} is given twice.", "Join the two.")
    return found


def _check_version(version: Any, line: int) -> None:
    if str(version) not in (str(FORMAT_VERSION), f"{FORMAT_VERSION}.0"):
        raise _LineError(line, f"this trt-migrate reads manifests of version {FORMAT_VERSION}, not {version}.")


def _yaml(content: str) -> Rows:
    """Scalars are kept as typed: YAML's own reading would turn the tensor `1:0` into 60, and `no` into false."""
    budget = iter(range(MOST_VALUES))

    def cells(node: yaml.Node | None) -> list[Cell]:
        if node is None or node.tag.endswith(":null"):
            return []
        if not isinstance(node, yaml.MappingNode):
            raise _LineError(line(node), "lines of `key: value` belong here.")
        own: list[Cell] = []
        merged = {}
        for key, value in node.value:
            spend(key)
            if key.tag.endswith(":merge"):
                for source in reversed(value.value if isinstance(value, yaml.SequenceNode) else [value]):
                    merged.update({cell.key: cell for cell in cells(source)})
            elif any(cell.key == key.value for cell in own):
                raise _LineError(line(key), f"{key.value!r} is given twice.", "Keep one.")
            else:
                own.append(Cell(str(key.value), value, line(key)))
        return list({**merged, **{cell.key: cell for cell in own}}.values())

    def spend(node: yaml.Node) -> None:
        if next(budget, None) is None:
            raise _LineError(line(node), "its aliases make the manifest too large.")

    def plain(node: yaml.Node) -> Any:
        spend(node)
        if isinstance(node, yaml.SequenceNode):
            return list(map(plain, node.value))
        if isinstance(node, yaml.MappingNode):
            return {cell.key: plain(cell.value) for cell in cells(node)}
        return None if node.tag.endswith(":null") else node.value

    def line(node: yaml.Node) -> int:
        return int(node.start_mark.line) + 1

    def row(node: yaml.Node | None) -> list[Cell]:
        if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
            return [Cell("model", node.value, line(node))]
        return [cell._replace(value=plain(cell.value)) for cell in cells(node)]

    try:
        top = yaml.compose(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        found = {"models": Cell("", top, 1)} if isinstance(top, yaml.SequenceNode) else _sections(cells(top))
        if "version" in found:
            _check_version(plain(found["version"].value), found["version"].line)
        models = found["models"].value if "models" in found else None
        if isinstance(models, yaml.SequenceNode):
            rows = [(line(node), row(node)) for node in models.value]
        else:
            rows = [(cell.line, [Cell("name", cell.key, cell.line), *row(cell.value)]) for cell in cells(models)]
        return row(found["defaults"].value) if "defaults" in found else [], rows
    except yaml.MarkedYAMLError as error:
        where = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _LineError(where, f"it is not valid YAML: {error.problem}.", "Indent with spaces, not tabs.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise _LineError(1, f"it is not valid YAML: {first_line(error)}.") from None


def _toml(content: str) -> Rows:
    try:
        top = tomllib.loads(content)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        at = re.search(r" \(at line (\d+).*", str(error))
        problem = str(error).replace(at[0], "") if at else error
        raise _LineError(at[1] if at else content.count("\n") + 1, f"it is not valid TOML: {problem}.") from None
    lines = content.split("\n")

    def find(key: str, start: int) -> int:
        """tomllib keeps no positions, so this is the first line from `start` on that sets the key."""
        pattern = re.compile(rf"""(^|[\[{{,.])\s*["']?{re.escape(key)}["']?\s*[=\].]""")
        return next((n for n in range(start, len(lines) + 1) if pattern.search(lines[n - 1])), start)

    def cells(table: Any, start: int) -> list[Cell]:
        if isinstance(table, str):
            return [Cell("model", table, start)]
        if not isinstance(table, dict):
            raise _LineError(start, "a table of `key = value` belongs here.")
        return [Cell(key, value, find(key, start)) for key, value in table.items()]

    found = _sections(cells(top, 1))
    if "version" in found:
        _check_version(found["version"].value, found["version"].line)
    _, models, first = found.get("models", Cell("", [], 1))
    if isinstance(models, list):
        starts = [n for n, text in enumerate(lines, 1) if re.match(r"(?i)\s*\[\[\s*models\s*\]\]", text)]
        starts = starts if len(starts) == len(models) else [first] * len(models)
        rows = [(start, cells(table, start)) for start, table in zip(starts, models, strict=True)]
    else:
        rows = [(c.line, [Cell("name", c.key, c.line), *cells(c.value, c.line)]) for c in cells(models, first)]
    return cells(*found["defaults"][1:]) if "defaults" in found else [], rows


def _table(content: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row) and not row[0].startswith("#"):
                # A spreadsheet's mark for text goes: `--init` writes it before what would be read as a formula.
                yield line, [re.sub(r"^'(?=[=+@-])", "", cell.strip()) for cell in row]
            line = reader.line_num + 1
    except csv.Error as error:
        raise _LineError(line, f"it is not valid CSV: {error}.", "Check its quotation marks.") from None


def _header(content: str) -> tuple[str, int, list[str]]:
    """The delimiter, and the row that names the most keys: titles may stand above it."""
    best = (0, 0, ",", [""])
    for delimiter in ",;\t|":
        with suppress(_LineError):
            for (line, row), _ in zip(_table(content, delimiter), range(20), strict=False):
                known = sum(settings.plain_key(cell) in settings.READERS for cell in row)
                best = max(best, (known, -line, delimiter, row), key=lambda found: found[:2])
    if not best[0]:
        raise _LineError(1, "there is no header row.", "Name the columns, as in:  model,inputs,outputs")
    return best[2], -best[1], best[3]


def _csv(content: str) -> Rows:
    delimiter, start, header = _header(content)
    with _at(start):
        keys = [settings.known_key(name) if name else "" for name in header]
        for key in {key for key in keys if key and key != "note" and keys.count(key) > 1}:
            raise InputError(f"two columns give {key!r}.", "Keep one.")
        if "model" not in keys:
            raise InputError("there is no column `model`.", "It holds the path of each model.")
    defaults: list[Cell] = []
    rows = []
    for line, row in _table(content, delimiter):
        if line <= start or row == header:
            continue
        if stray := [value for index, value in enumerate(row) if value and not any(keys[index : index + 1])]:
            advice = f"Put a value that holds {delimiter!r} in double quotes."
            raise _LineError(line, f"{stray[0]!r} is in a column without a name.", advice)
        cells = [
            Cell(name, v, line) for name, key, v in zip(header, keys, row, strict=False) if key not in ("", "note")
        ]
        own = [cell for cell in cells if settings.plain_key(cell.key) != "model" or cell.value.lower() != "defaults"]
        if own != cells:
            defaults += own
        elif any(cell.value for cell in cells):
            rows.append((line, cells))
    return defaults, rows
