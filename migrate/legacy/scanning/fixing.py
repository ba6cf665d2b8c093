"""`scan --fix`: work out each file's new content, show it as a diff, and write it whole or not at all."""

from __future__ import annotations

import codecs
import difflib
import os
import re
import tempfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from migrate.bundle.replacing import copy_permissions
from migrate.errors import InputError
from migrate.events import Progress
from migrate.legacy.scanning import deepstream, python_source, shell
from migrate.legacy.scanning.search import Source, findings_in

WIDE = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
SHELL_LIKE = re.compile(r"(?i)(?!cmakelists\.txt|.*\.cmake$)")


@dataclass(frozen=True)
class Change:
    old: Source
    new: Source

    def diff(self) -> bytes:
        """Return a patch in the file's own encoding, or in UTF-8 for UTF-16."""
        name, sides = self.old.path.as_posix(), (self.old, self.new)
        old, new = (re.findall(r"[^\n]*\n|[^\n]+", _decoded(side.raw)) for side in sides)
        lines = difflib.unified_diff(old, new, name, name)
        text = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
        return text.encode(errors="surrogateescape")

    def commands(self) -> list[str]:
        """Return what must be run in the file's folder before it works."""
        return re.findall(f"# {deepstream.MAKE}(.*)", self.new.text) if self.new.kind == "config" else []

    def write(self) -> None:
        path = self.old.path.resolve()
        try:
            with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
                with (new := Path(folder, "new")).open("wb") as file:
                    file.write(self.new.raw)
                    file.flush()
                    os.fsync(file.fileno())
                copy_permissions(path, new)
                if path.read_bytes() != self.old.raw:
                    raise InputError(f"{self.old.path} was edited during the scan, and stays.", "Run it again.")
                new.replace(path)
        except OSError as error:
            raise InputError(
                f"cannot write {self.old.path}: {error.strerror}.",
                "It is as it was. Check the permissions and the free space, and run --fix again.",
            ) from error


def _decoded(raw: bytes) -> str:
    """Only ASCII is ever matched or written, so other bytes pass through, whatever they mean."""
    return raw.decode(WIDE.get(raw[:2], "utf-8"), "surrogateescape")


def changes(root: Path, sources: Collection[Source], progress: Progress) -> list[Change]:
    """Return the changes to the files with findings, and to the imports of the Python files that work with those."""

    def changed(source: Source, only_imports: bool = False) -> list[Change]:
        try:
            if (raw := _rewritten(source, only_imports)) == source.raw:
                return []
            if root.is_dir() and source.path.is_symlink():
                raise ValueError("it is a link")
            if not source.path.stat().st_mode & 0o222 or not os.access(source.path, os.W_OK):
                raise ValueError("it is read-only")
        except ValueError as error:
            progress("warning", f"{source.path} is not rewritten: {error}.")
            return []
        return [Change(source, Source(source.path, source.kind, raw))]

    flagged = [source for source in sources if findings_in(source)]
    found = [change for source in flagged for change in changed(source)]
    others = [source for source in sources if source.kind == "python" and source not in flagged]
    for source in _connected([change.old for change in found if change.old.kind == "python"], others):
        found += changed(source, only_imports=True) if re.search(r"\b(pycuda|tensorrt)\b", source.text) else []
    return sorted(found, key=lambda change: change.old.path)


def _rewritten(source: Source, only_imports: bool) -> bytes:
    if source.path.suffix.lower() in (".ipynb", ".pyx"):
        raise ValueError("--fix edits no notebooks and no Cython")
    if source.kind == "python":
        return python_source.rewritten(source.raw, only_imports=only_imports)
    if source.kind == "config" or (source.kind == "shell" and SHELL_LIKE.match(source.path.name)):
        body = (text := _decoded(source.raw)).removeprefix("\ufeff")
        text = text.removesuffix(body) + (deepstream if source.kind == "config" else shell).rewritten(body)
        return text.encode(WIDE.get(source.raw[:2], "utf-8"), "surrogateescape")
    return source.raw


def _connected(rewritten: Iterable[Source], others: Iterable[Source]) -> list[Source]:
    """Return the files that a rewritten one imports, and those that import one, directly or through others."""

    def imported(source: Source) -> set[str]:
        return set(re.findall(r"\w+", " ".join(re.findall(r"(?m)^[ \t]*(?:from|import)[ \t].*", source.text))))

    def name(source: Source) -> str:
        return source.path.parent.name if source.path.stem == "__init__" else source.path.stem

    reached, left = list(rewritten), {source: imported(source) for source in others}
    needed, found = {word for source in reached for word in imported(source)}, []
    while reached:
        names = set(map(name, reached))
        reached = [source for source, words in left.items() if words & names]
        found += reached
        left = {source: words for source, words in left.items() if not words & names}
    return found + [source for source in left if name(source) in needed]
