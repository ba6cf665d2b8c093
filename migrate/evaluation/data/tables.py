"""Read a table of labels: a CSV file, or lines such as `val/0001.jpg 65`."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from migrate.errors import InputError, suggest
from migrate.evaluation.data.labels import ClassLabels, read_text
from migrate.events import Log
from migrate.samples import arrays, images

FILE_COLUMNS = "file filename path filepath image imagename imagepath imageid img name id".split()
LABEL_COLUMNS = "label labels labelid class classid classname category categoryid target groundtruth truth y".split()
MOST_TITLES = 30
EXAMPLE = "A row reads like  cats/0001.jpg,cat"

Find = Callable[[str], str | None]
"""Gives the file that a name in a list of labels stands for."""


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def __call__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def keys(self) -> list[str]:
        return list(map(_key, self.cells))


def of_files(path: Path, column: str | None, find: Find, hint: str, log: Log) -> tuple[list[str], ClassLabels]:
    """Return the files that the table lists, and their labels. `hint` is the advice for a file that is not found."""

    def file_column(row: _Row) -> int | None:
        named = [i for i, cell in enumerate(row.cells) if cell.lower().endswith(images.SUFFIXES + arrays.SUFFIXES)]
        return next(iter(named or [i for i, cell in enumerate(row.cells) if cell and find(cell)]), None)

    rows = _rows(path, at_spaces=True)
    tops = (index for index, row in enumerate(rows[:MOST_TITLES]) if row(1) + row(2) and file_column(row) is not None)
    if (first := next(tops, None)) is None:
        raise InputError(f"{path} has no row with a file of the data set and its label.", EXAMPLE, hint)
    above = [row for row in rows[:first] if sum(map(bool, row.cells)) > 1]
    header = _header(above, column) or next(iter(above), None)
    start, files = first if header is None else rows.index(header) + 1, file_column(rows[first]) or 0
    if header is not None and "." not in rows[first](files):  # A number in any column may be a file's stem.
        files = next((header.keys.index(key) for key in FILE_COLUMNS if key in header.keys), files)
    labels, found = _label_column(path, header, rows[first], {files}, column, log), dict[str, tuple[str, int]]()
    for row in _checked(path, header, rows[start:], labels, lambda row: row(0)[:1] == "#" and not find(row(files))):
        if (file := find(row(files))) is None:
            raise InputError(f"{path}, line {row.line}: there is no single file for {row(files)!r}.", hint)
        if (earlier := found.setdefault(file, (row(labels), row.line)))[0] != row(labels):
            problem = f"{path}, line {row.line}: {row(files)} has another label in line {earlier[1]}."
            raise InputError(problem, "Keep one.")
    typed, lines = zip(*found.values(), strict=True)
    return list(found), ClassLabels(typed, lambda index: f"{path}, line {lines[index]}")


def in_order(path: Path, column: str | None, log: Log) -> ClassLabels:
    """Return a label from each row, for stacked samples. A column that numbers the rows gives their order."""
    rows = [row for row in _rows(path, at_spaces=False) if row(0)[:1] != "#"]
    start = 0 if (header := _header(rows[:MOST_TITLES], column)) is None else rows.index(header) + 1
    if not (rows := rows[start:]):
        raise InputError(f"{path} holds no labels.", "Write one on each line.")
    labels = _label_column(path, header, rows[0], set(), column, log)
    rows = _checked(path, header, rows, labels, lambda _: False)
    for other in (other for other in range(len(rows[0].cells)) if other != labels):
        numbers = [whole_number(row(other)) for row in rows]
        if set(numbers) in (set(range(len(rows))), set(range(1, len(rows) + 1))):
            rows = [row for _, row in sorted(zip(numbers, rows, strict=True))]
            break
    lines = [row.line for row in rows]
    return ClassLabels([row(labels) for row in rows], lambda index: f"{path}, line {lines[index]}")


def whole_number(text: str) -> int | None:
    """Read 7, 07 or 7.0. 7.000 may be 7000."""
    found = re.fullmatch(r"([+-]?\d{1,15})([.,]0{1,2})?", text)
    return int(found[1]) if found else None


def _rows(path: Path, at_spaces: bool) -> list[_Row]:
    text = read_text(path)
    lines = [line for line in text.split("\n", 1000)[:1000] if line.strip()]
    count, delimiter = max(((sum(mark in line for line in lines), mark) for mark in "\t;|,"), key=lambda pair: pair[0])
    if at_spaces and count < sum(len(line.split()) > 1 and delimiter not in line for line in lines) and count < 2:
        return [_Row(n, line.strip().rsplit(None, 1)) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    reader, rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), []
    try:
        rows += [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        problem = f"{path}, line {reader.line_num}: it is not valid CSV: {error}."
        raise InputError(problem, "Check its quotation marks.") from None
    return rows


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _header(rows: Sequence[_Row], column: str | None) -> _Row | None:
    """Find the row that names the labels' column. Titles may stand above it. A class may well be called "y"."""
    known = {_key(column)} if column else set(LABEL_COLUMNS)
    headers = (row for row in rows if known.intersection(row.keys) and (row is rows[0] or row.keys != ["y"]))
    return next(headers, None)


def _label_column(path: Path, header: _Row | None, first: _Row, taken: set[int], column: str | None, log: Log) -> int:
    names, keys = (header.cells, header.keys) if header else ([], [])
    if column is not None:
        if _key(column) not in keys:
            raise InputError(f"{path} has no column {column!r}.", suggest(column, names))
        return keys.index(_key(column))
    known = [index for key in LABEL_COLUMNS for index in range(len(keys)) if keys[index] == key and index not in taken]
    choices = known or [index for index, cell in enumerate((header or first).cells) if cell and index not in taken]
    if len(choices) != 1:
        listed = f"It may be {' or '.join(repr(names[index]) for index in choices)}." if header and choices else ""
        advice = "Name it with --label-column." if header else "Put a header above it, with `label` for that column."
        raise InputError(f"{path}, line {(header or first).line}: which column holds the labels?", listed, advice)
    if header and not known:
        log.note(f"Line {header.line} of {path} is taken as the header, and the labels from {names[choices[0]]!r}.")
    return choices[0]


def _checked(
    path: Path, header: _Row | None, rows: Sequence[_Row], labels: int, is_comment: Callable[[_Row], bool]
) -> list[_Row]:
    """Leave out comments and repeated headers. Every other row must have a label, and no stray cell."""
    kept = [row for row in rows if not is_comment(row) and not (header and labels and row.cells == header.cells)]
    for row in kept:
        if not row(labels):
            raise InputError(f"{path}, line {row.line}: {row(0)!r} has no label.", "Add it, or delete the line.")
        if stray := "".join(row.cells[len((header or kept[0]).cells) :]):
            problem = f"{path}, line {row.line}: {stray!r} stands after the last column."
            raise InputError(problem, "Put a value that holds the separator in double quotes.")
    return kept
