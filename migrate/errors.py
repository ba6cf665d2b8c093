"""Failures that are not bugs. Each says what failed, why, and what to do next."""

import difflib
import re
from pathlib import Path
from typing import Iterable, Optional, Union


class MigrateError(Exception):
    """The base of every expected failure. `exit_status` is what the command exits with."""

    exit_status = 3
    failed_dir: Optional[Path] = None
    """Where the report of the failed run was put, if it got far enough to have one."""

    def __init__(self, problem: str, *details: str) -> None:
        super().__init__("\n  ".join([problem, *filter(None, details)]))


class MismatchError(MigrateError):
    """The converted model or the engine gives other values than the reference."""

    exit_status = 1


class InputError(MigrateError):
    """A file, name, shape or option is wrong."""

    exit_status = 2


class ConversionError(MigrateError):
    """The model cannot be converted, or the engine cannot be built or run."""

    exit_status = 3


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a line that offers the names nearest to a misspelt one, or nothing."""
    names = list(known)
    lowered = name.lower()
    near = [other for other in names if lowered in (other.lower(), other.lower().rpartition("/")[2])]
    near += difflib.get_close_matches(name, names, n=3)
    return f"Did you mean {' or '.join(map(repr, sorted(set(near), key=near.index)[:3]))}?" if near else ""


def first_line(error: Union[BaseException, str], limit: int = 300) -> str:
    lines = [line.strip() for line in str(getattr(error, "message", error)).splitlines() if line.strip()]
    return lines[0][:limit] if lines else type(error).__name__


def printable(text: str) -> str:
    """Escape a terminal's control characters, which the names in a model may hold."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)
