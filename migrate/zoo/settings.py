"""The keys of a manifest, and how each one's value may be written."""

from __future__ import annotations

import json
import math
import re
import shlex
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from migrate.errors import InputError, suggest
from migrate.options import Options, ShapeRange, parse_bytes, parse_pins, split_assignments

ALIASES = {
    "path": "model",
    "file": "model",
    "model_path": "model",
    "model_file": "model",
    "model_name": "name",
    "input": "inputs",
    "output": "outputs",
    "pins": "set",
    "plugin": "plugins",
    "notes": "note",
    "comment": "note",
    "comments": "note",
}
TRUTHS = {"true": True, "yes": True, "y": True, "on": True, "1": True}
TRUTHS |= {"false": False, "no": False, "n": False, "off": False, "0": False}


def plain_key(typed: str) -> str:
    key = re.sub(r"[\s-]+", "_", typed.strip().lstrip("-")).lower()
    return ALIASES.get(key, key)


def text(value: Any) -> str:
    if isinstance(value, list | dict) or "\0" in str(value):
        raise InputError(f"it takes one value, not {value!r}.")
    return str(value).strip()


def word(value: Any) -> str:
    return text(value).lower()


def truth(value: Any) -> bool:
    if word(value) not in TRUTHS:
        raise InputError(f"{value!r} is neither true nor false.")
    return TRUTHS[word(value)]


def number(value: Any) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text(value)):
        raise InputError(f"{value!r} can be read in two ways.", "Write it without a comma.")
    with suppress(ValueError):
        if math.isfinite(result := float(text(value).replace(",", "."))):
            return result
    raise InputError(f"{value!r} is no number.")


def count(value: Any) -> int:
    if re.fullmatch(r"\d+\.000", text(value)) or not number(value).is_integer():
        raise InputError(f"{value!r} is no plain whole number.")
    return int(number(value))


def seconds(value: Any) -> float:
    found = re.fullmatch(r"([\d.,e+-]+)\s*(|s|secs?|seconds?|m|mins?|minutes?|h|hours?)", word(value))
    if found is None or number(found[1]) <= 0:
        raise InputError(f"{value!r} is no time limit.", "Write it as in 90, 10m or 2h.")
    return number(found[1]) * {"m": 60, "h": 3600}.get(found[2][:1], 1)


def size(value: Any) -> int:
    if (result := parse_bytes(re.sub(r"(?<=\d),(?=\d{1,2}\b|\d{1,2}[a-z])", ".", word(value)))) < 1:
        raise InputError(f"{value!r} is no amount of memory.", "Write it as in 512M or 2G.")
    return result


def memory(value: Any) -> int:
    if size(value) < 1 << 20:
        raise InputError(f"{value!r} is too little memory for any model.", "Give the unit, as in 4G.")
    return size(value)


def words(value: Any) -> list[str]:
    """A list, or one text whose items are parted by spaces, commas or the like. `1,3,8` and `[1, 2]` stay whole."""
    if isinstance(value, list):
        return list(map(text, value))
    joined = re.sub(r"\s*(=|\.\.)\s*", r"\1", text(value))
    joined = re.sub(r"(?<=\d)\s*([x\u00d7,])\s*(?=\d+(?:[x\u00d7,;|\s]|\.\.|$))", r"\1", joined)
    item = r"""(?:"[^"]*"|\[(?:[^\[\]]|\[(?:[^\[\]]|\[[^\[\]]*\])*\])*\]|\([^()]*\)|[^\s,;|])"""
    pieces: list[str] = []
    for separator, piece in re.findall(rf"([\s,;|]*)({item}+)", joined):
        if pieces and separator == "," and "=" in pieces[-1] and re.fullmatch(r"[\d.x]+", piece):
            pieces[-1] += f",{piece}"
        else:
            pieces.append(piece)
    return pieces


def names(value: Any) -> list[str]:
    return [shlex.split(name)[0] if re.fullmatch(r'"[^"\\]+"', name) else name for name in words(value)]


def inputs(value: Any) -> dict[str, str | None]:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {name: shape for item in value for name, shape in item.items()}
    shapes = value if isinstance(value, dict) else split_assignments(words(value), "input")
    return {
        name: None if shape in (None, "") else str(ShapeRange.parse(name, _numbers(shape)))
        for name, shape in shapes.items()
    }


def _numbers(shape: Any) -> Any:
    if not isinstance(shape, list):
        return text(shape)
    return [_numbers(part) if isinstance(part, list) else count(part) for part in shape]


def pins(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return parse_pins(words(value))
    return {name: _pinned(name, item) for name, item in value.items()}


def _pinned(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_pinned(name, item) for item in value]
    if isinstance(value, str) and word(value) in ("yes", "no", "on", "off"):
        return truth(value)
    return parse_pins([f"{name}={value if isinstance(value, str) else json.dumps(value, default=str)}"])[name]


def pixel_range(value: Any) -> tuple[float, float]:
    ends = value if isinstance(value, list) else re.split(r"\s*(?:\.\.|[,;])\s*|\s+", text(value).strip("[]()"))
    if len(ends) != 2:
        raise InputError(f"{value!r} is not two numbers.", "Write it as in  -1 1")
    return number(ends[0]), number(ends[1])


def path(value: Any) -> Path:
    return Path(text(value))


def located(typed: Any, base: Path) -> Any:
    """A value with its paths made absolute. They may have been written on Windows or macOS."""
    if not isinstance(typed, Path):
        return [located(item, base) for item in typed] if isinstance(typed, list) else typed
    slashed = str(typed).replace("\\", "/")
    spellings = (str(typed), slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
    paths = [base / (Path(s).expanduser() if s.startswith("~/") else s) for s in spellings]
    with suppress(OSError):
        return next((found for found in paths if found.exists()), paths[0])
    return paths[0]


READERS: dict[str, Callable[[Any], Any]] = {
    "model": path,
    "member": text,
    "name": text,
    "note": str,
    "timeout": seconds,
    "memory": memory,
    "inputs": inputs,
    "outputs": names,
    "set": pins,
    "data": path,
    "pixel_range": pixel_range,
    "precision": word,
    "io_layout": word,
    "target": text,
    "reference": path,
    "plugins": lambda value: list(map(path, value if isinstance(value, list) else [value])),
    "signature": text,
    "build": truth,
    "no_build": truth,
    "require_gpu": truth,
    "workspace": size,
    "rtol": number,
    "atol": number,
    "runs": count,
}


def known_key(typed: str) -> str:
    key = plain_key(typed)
    if key == "allow_code":
        raise InputError("a manifest cannot allow a model to run code.", "Pass --allow-code on the command line.")
    if key not in READERS:
        raise InputError(f"{typed!r} is no key.", suggest(key, READERS), f"The keys are {', '.join(READERS)}.")
    return key


def read(typed: str, value: Any) -> tuple[str, Any]:
    """A key and its value as `migrate.convert` and `Job` call them."""
    key = known_key(typed)
    try:
        result: Any = not truth(value) if key == "no_build" else READERS[key](value)
        key = {"no_build": "build", "set": "pins"}.get(key, key)
        if key in Options.__dataclass_fields__:
            Options(**{"data": Path(), key: result})  # What depends on other keys is checked once all are merged.
    except InputError as error:
        raise InputError(f"{typed.strip()}: {error}") from None
    return key, result
