"""Read and edit an nvinfer config as GLib reads it. configparser would drop the comments, and has other rules."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

import yaml

from migrate.errors import InputError, first_line
from migrate.frontends.detect import decode

LARGEST = 1 << 20
ESCAPES = {"\\": r"\\", " ": r"\s", "\n": r"\n", "\t": r"\t", "\r": r"\r", ";": r"\;"}
ADVICE = "Name the config of nvinfer, which has a group [property], as `config-file` does in deepstream-app's."


def joined(items: Iterable[object]) -> str:
    """Return a list as a value. Text is escaped, so that it can start no other item, key or group."""
    texts = (f"{item:.9g}" if isinstance(item, float) else str(item) for item in items)
    return ";".join(text.translate(str.maketrans(ESCAPES)) for text in texts)


def unescaped(value: str) -> str:
    plain = {escape: character for character, escape in ESCAPES.items()}
    return re.sub(r"\\.", lambda found: plain.get(found[0], found[0]), value)


class KeyFile:
    """The lines of a config. Only keys of the group [property] are read or changed."""

    def __init__(self, text: str = "[property]\n", path: Path | None = None) -> None:
        self.path, self.changes = path, list[str]()
        self._lines = re.split(r"\r\n?|\n", text.rstrip())

    @staticmethod
    def read(path: Path) -> KeyFile:
        if not path.is_file() or path.stat().st_size > LARGEST:
            cause = "is larger than 1 MiB" if path.is_file() else "is no file" if path.exists() else "does not exist"
            raise InputError(f"the config {path} {cause}.", ADVICE)
        try:
            text = decode(path.read_bytes())
            config = KeyFile(_from_yaml(text) if re.search(r"(?m)^property:", text) else text, path)
        except (OSError, yaml.YAMLError, TypeError) as error:
            raise InputError(f"cannot read {path}: {first_line(error)}.", ADVICE) from error
        if not config._keys():
            raise InputError(f"{path} has no keys in a group [property].", ADVICE)
        return config

    def _keys(self) -> list[tuple[int, str, str]]:
        """List each key's line, name and value."""
        found, group = [], None
        for number, line in enumerate(line.strip(" \t") for line in self._lines):
            if heading := re.fullmatch(r"\[([^][]+)\]", line):
                group = heading[1]
            elif line and not line.startswith("#"):
                if group is None or not (pair := re.fullmatch(r"([!-Z^-~]+?)[ \t]*=[ \t]*(.*)", line)):
                    raise InputError(
                        f"{self.path}, line {number + 1}: {line[:60]!r} is no key=value in a group.", ADVICE
                    )
                found += [(number, pair[1], pair[2])] * (group == "property")
        return found

    def get(self, key: str) -> str | None:
        return next((value for _, name, value in reversed(self._keys()) if name == key), None)

    def numbers(self, key: str, *usual: float) -> list[float]:
        if (value := self.get(key)) is None:
            return list(usual)
        items = [item.strip() for item in re.sub(r"\s#.*", "", value).rstrip("; ").split(";")]
        if not all(re.fullmatch(r"[-+]?([0-9]{1,30}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", item) for item in items):
            raise InputError(f"{self.path} has {key}={value}, where numbers belong.", "Write them as in 1.5;2;3")
        return list(map(float, items))

    def integer(self, key: str, usual: int) -> int:
        number, *others = self.numbers(key, usual)
        if others or number < 0 or number != int(number):
            raise InputError(f"{self.path} has {key}={self.get(key)}.", "Give one whole number of 0 or more.")
        return int(number)

    def set(self, key: str, *items: object) -> None:
        value = joined(items)
        if self.get(key) != value:
            places = [number for number, name, _ in self._keys() if name == key]
            start = next(number for number, line in enumerate(self._lines) if line.strip(" \t") == "[property]")
            place = max(places or [start, *(number for number, *_ in self._keys())])
            self._lines.insert(place + 1, f"{key}={value}")
            self._retire(places)
            self.changes.append(f"{key}={value}")

    def drop(self, *keys: str) -> None:
        self.changes += [f"no {key}" for key in keys if self.get(key) is not None]
        self._retire([number for number, name, _ in self._keys() if name in keys])

    def _retire(self, places: list[int]) -> None:
        for number in places:
            self._lines[number] = f"# was: {self._lines[number].strip()}"

    def add_group(self, name: str, *lines: str) -> None:
        self._lines += ["", f"[{name}]", *lines]

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"


def _from_yaml(text: str) -> str:
    """DeepStream 6.1 and later also read the same groups and keys from YAML."""
    lines = []
    for group, keys in yaml.load(text, yaml.BaseLoader).items():
        if not isinstance(keys, dict) or not all(isinstance(value, str) for value in keys.values()):
            raise TypeError(f"{group} must hold keys with plain values")
        lines += ["", f"[{group}]", *(f"{key}={joined(value.split(';'))}" for key, value in keys.items())]
    return "\n".join(lines[1:])
