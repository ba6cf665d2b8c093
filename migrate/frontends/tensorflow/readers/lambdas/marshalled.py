"""Parse a function that any Python has marshalled. `marshal` reads only its own version, and may crash on others."""

from __future__ import annotations

import io
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

LAYOUTS = {"2.7": (4, 6, 2, 1), "3.0 to 3.7": (5, 6, 2, 1), "3.8 to 3.10": (6, 6, 2, 1), "3.11 or later": (5, 5, 3, 2)}
"""For these Pythons, how many numbers, tables and names a code object starts with, and its tables of lines."""
THIS_PYTHON = "3.11 or later" if sys.version_info >= (3, 11) else "3.8 to 3.10"
SINGLETONS = {"N": None, "F": False, "T": True, ".": ...}
FORMATS = {"i": "<i", "I": "<q", "g": "<d"}
IS_SHARED, TAKES_STARS, IS_FREE = 0x80, 0x0C, 0x80


class UnreadableError(Exception):
    """The function is more than a formula, or is damaged."""


@dataclass(frozen=True)
class Code:
    python: str
    instructions: bytes
    constants: tuple[Any, ...]
    names: tuple[str, ...]
    variables: tuple[str, ...]
    free: tuple[str, ...]
    """The names of the values in its closure."""
    arguments: int
    takes_stars: bool


def parse(raw: bytes) -> Code:
    """Try each Python's layout. Only the right one ends with the last byte."""
    for python in LAYOUTS:
        with suppress(LookupError, ValueError, TypeError, RecursionError, struct.error):
            reader = _Reader(raw, python)
            if isinstance(code := reader.value(), Code) and not reader.stream.read(1):
                return code
    raise UnreadableError("its bytecode is damaged, or of an unknown Python")


def _texts(values: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(str(value, "utf-8") if isinstance(value, bytes) else str.__str__(value) for value in values)


class _Reader:
    def __init__(self, raw: bytes, python: str) -> None:
        self.stream, self.python = io.BytesIO(raw), python
        self.shared: list[Any] = []

    def number(self, form: str = "<I") -> Any:
        return struct.unpack(form, self.stream.read(struct.calcsize(form)))[0]

    def value(self) -> Any:
        tag, place = self.number("B"), len(self.shared)
        kind = chr(tag & ~IS_SHARED)
        if is_shared := tag & IS_SHARED or (kind == "t" and self.python == "2.7"):
            self.shared.append(None)
        value = self._of_kind(kind)
        if is_shared:
            self.shared[place] = value
        return value

    def _of_kind(self, kind: str) -> Any:
        if kind in "rR":
            return self.shared[self.number()]
        if kind in "stuaAzZ":
            size = self.number("B" if kind in "zZ" else "<I")
            if len(text := self.stream.read(size)) < size:
                raise ValueError("cut short")
            return text if kind == "s" else text.decode(errors="replace")
        if kind in "()":
            return tuple(self.value() for _ in range(self.number("B" if kind == ")" else "<I")))
        if kind == "c":
            return self._code()
        return self.number(FORMATS[kind]) if kind in FORMATS else SINGLETONS[kind]

    def _code(self) -> Code:
        numbers, tables, names, lines = LAYOUTS[self.python]
        arguments, *_, flags = (self.number() for _ in range(numbers))
        instructions, constants, used, variables, free, *_ = [self.value() for _ in range(tables + names)]
        self.number()
        for _ in range(lines):
            self.value()
        if not isinstance(instructions, bytes) or isinstance(free, bytes) != (self.python == "3.11 or later"):
            raise ValueError("another layout")
        if isinstance(free, bytes):
            free = tuple(name for name, kind in zip(variables, free, strict=True) if kind & IS_FREE)
        used, variables, free = map(_texts, (used, variables, free))
        takes_stars = bool(flags & TAKES_STARS)
        return Code(self.python, instructions, tuple(constants), used, variables, free, arguments, takes_stars)
