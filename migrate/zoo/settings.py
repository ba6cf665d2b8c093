"""Define the keys of a manifest, and read each one's value as people write it."""

from __future__ import annotations

import json
import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, ValidationError

from migrate.errors import InputError, suggest
from migrate.options import Options, ShapeRange, parse_bytes, parse_pins, split_assignments
from migrate.samples.preprocessing import as_words, function_name

ALIASES = {"input": "inputs", "output": "outputs", "pins": "set", "plugin": "plugins", "model_name": "name"}
ALIASES |= dict.fromkeys(("path", "file", "model_path", "model_file"), "model")
ALIASES |= dict.fromkeys(("notes", "comment", "comments"), "note")


def _text(value: Any) -> str:
    if isinstance(value, list | dict) or "\0" in str(value):
        raise InputError(f"it takes one value, not {value!r}.")
    return str(value).strip()


def _number(value: Any) -> float:
    """Read a number that may have a decimal comma."""
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", _text(value)):
        raise InputError(f"{value!r} can be read in two ways.", "Write it without a comma.")
    with suppress(ValueError):
        return float(_text(value).replace(",", "."))
    raise InputError(f"{value!r} is no number.")


def _count(value: Any) -> int:
    if re.fullmatch(r"\d+\.000", _text(value)) or not _number(value).is_integer():
        raise InputError(f"{value!r} is no plain whole number.")
    return int(_number(value))


def _seconds(value: Any) -> float:
    if not (
        found := re.fullmatch(r"([\d.,e+-]+)\s*(|s|secs?|seconds?|m|mins?|minutes?|h|hours?)", _text(value).lower())
    ):
        raise InputError(f"{value!r} is no time limit.", "Write it as in 90, 10m or 2h.")
    return _number(found[1]) * {"m": 60, "h": 3600}.get(found[2][:1], 1)


def size(value: Any, least: int = 1) -> int:
    """Read an amount of memory, in bytes."""
    if (result := parse_bytes(re.sub(r"(?i)(?<=\d),(?=\d{1,2}\b|\d{1,2}[a-z])", ".", _text(value)))) < least:
        raise InputError(f"{value!r} is too little memory.", "Give the unit, as in 512M or 4G.")
    return result


def _words(value: Any) -> list[str]:
    """Split text at spaces, commas or the like, unless it is a list already. `1,3,8` and `[1, 2]` stay whole."""
    if isinstance(value, list):
        return list(map(_text, value))
    joined = re.sub(r"\s*(=|\.\.)\s*", r"\1", _text(value))
    joined = re.sub(r"(?<=\d)\s*([x\u00d7,])\s*(?=\d+(?:[x\u00d7,;|\s]|\.\.|$))", r"\1", joined)
    item = r"""(?:"[^"]*"|\[(?:[^\[\]]|\[(?:[^\[\]]|\[[^\[\]]*\])*\])*\]|\([^()]*\)|[^\s,;|])"""
    pieces: list[str] = []
    for separator, piece in re.findall(rf"([\s,;|]*)({item}+)", joined):
        if pieces and separator == "," and "=" in pieces[-1] and re.fullmatch(r"[\d.x]+", piece):
            pieces[-1] += f",{piece}"
        else:
            pieces.append(piece)
    return pieces


def _names(value: Any) -> list[str]:
    return [re.sub(r'^"([^"\\]+)"$', r"\1", name) for name in _words(value)]


def _inputs(value: Any) -> dict[str, str | None]:
    def numbers(part: Any) -> Any:
        return list(map(numbers, part)) if isinstance(part, list) else _count(part)

    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {name: shape for item in value for name, shape in item.items()}
    given = value if isinstance(value, dict) else split_assignments(_words(value), "input")
    shapes = {name: numbers(shape) if isinstance(shape, list) else _text(shape) for name, shape in given.items()}
    return {name: None if given[name] in (None, "") else str(ShapeRange.parse(name, s)) for name, s in shapes.items()}


def _pins(value: Any) -> dict[str, Any]:
    def pinned(name: str, item: Any) -> Any:
        if isinstance(item, list):
            return [pinned(name, part) for part in item]
        typed = {"yes": "true", "on": "true", "no": "false", "off": "false"}.get(str(item).strip().lower(), item)
        return parse_pins([f"{name}={typed if isinstance(typed, str) else json.dumps(typed, default=str)}"])[name]

    return {k: pinned(k, v) for k, v in value.items()} if isinstance(value, dict) else parse_pins(_words(value))


def _ends(value: Any) -> Any:
    ends = value if isinstance(value, list) else re.split(r"\s*(?:\.\.|[,;])\s*|\s+", _text(value).strip("[]()"))
    if len(ends) != 2:
        raise InputError(f"{value!r} is not two numbers.", "Write it as in  -1 1")
    return ends


def _preprocess(value: Any) -> str:
    if function_name(value) or function_name(as_words(value)):
        raise InputError("a batch cannot name a function to run.", "Convert this model with `trt-migrate convert`.")
    return as_words(value)


Text = Annotated[str | None, BeforeValidator(_text)]
Word = Annotated[str | None, BeforeValidator(lambda value: _text(value).lower())]
Truth = Annotated[bool | None, BeforeValidator(_text)]
Number = Annotated[FiniteFloat | None, BeforeValidator(_number)]
File = Annotated[Path | None, BeforeValidator(_text)]


class Settings(BaseModel):
    """A model or the defaults may have these keys. docs/batch.md describes each."""

    model: File = None
    member: Text = None
    name: Text = None
    note: Any = None
    timeout: Annotated[FiniteFloat, Field(gt=0), BeforeValidator(_seconds)] | None = None
    memory: Annotated[int | None, BeforeValidator(lambda value: size(value, 1 << 20))] = None
    inputs: Annotated[dict[str, str | None], BeforeValidator(_inputs)] = {}
    outputs: Annotated[list[str], BeforeValidator(_names)] = []
    set: Annotated[dict[str, Any], BeforeValidator(_pins)] = {}
    data: File = None
    pixel_range: Annotated[tuple[Number, Number] | None, BeforeValidator(_ends)] = None
    preprocess: Annotated[str | None, BeforeValidator(_preprocess)] = None
    calibration_samples: Annotated[int | None, BeforeValidator(_count)] = None
    precision: Word = None
    finite: Truth = None
    io_layout: Word = None
    target: Text = None
    reference: File = None
    plugins: Annotated[list[File], BeforeValidator(lambda value: value if isinstance(value, list) else [value])] = []
    plugin_outputs: Annotated[list[str], BeforeValidator(_names)] = []
    signature: Text = None
    build: Truth = None
    no_build: Truth = None
    require_gpu: Truth = None
    workspace: Annotated[int | None, BeforeValidator(size)] = None
    rtol: Number = None
    atol: Number = None
    runs: Annotated[int | None, BeforeValidator(_count)] = None


KEYS = Settings.model_fields


def plain_key(typed: str) -> str:
    key = re.sub(r"[\s-]+", "_", typed.strip().lstrip("-")).lower()
    return ALIASES.get(key, key)


def known_key(typed: str) -> str:
    key = plain_key(typed)
    if key == "allow_code":
        raise InputError("a manifest cannot allow a model to run code.", "Pass --allow-code on the command line.")
    if key not in KEYS:
        raise InputError(f"{typed!r} is no key.", suggest(key, KEYS), f"The keys are {', '.join(KEYS)}.")
    return key


def read(typed: str, value: Any) -> tuple[str, Any]:
    """Check one setting, and return its key and value as `migrate.convert` and `Job` call them."""
    key = known_key(typed)
    try:
        result: Any = getattr(Settings.model_validate({key: value}), key)
        result = not result if key == "no_build" else result
        key = {"no_build": "build", "set": "pins"}.get(key, key)
        if key in Options.__dataclass_fields__:
            # What depends on other keys is checked once all are merged.
            Options(**{"data": Path(), "precision": "int8", key: result})
    except ValidationError as error:
        raise InputError(f"{typed.strip()}: {value!r} is wrong.", f"{error.errors()[0]['msg']}.") from None
    except InputError as error:
        raise InputError(f"{typed.strip()}: {error}") from None
    return key, result


def located(typed: Any, base: Path) -> Any:
    """Make the paths in a value absolute. They may have been written on Windows or macOS."""
    if not isinstance(typed, Path):
        return [located(item, base) for item in typed] if isinstance(typed, list) else typed
    slashed = str(typed).replace("\\", "/")
    candidates = (str(typed), slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
    paths = [base / (Path(s).expanduser() if s.startswith("~/") else s) for s in candidates]
    with suppress(OSError):
        return next((found for found in paths if found.exists()), paths[0])
    return paths[0]
