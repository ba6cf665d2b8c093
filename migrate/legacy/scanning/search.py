"""Walk a folder and look in each file for the entries of the table."""

from __future__ import annotations

import bisect
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from migrate.bundle.ownership import record
from migrate.errors import InputError
from migrate.events import Progress
from migrate.frontends.detect import decode
from migrate.legacy.scanning import cpp, table
from migrate.legacy.scanning.receivers import receivers
from migrate.legacy.scanning.text import language, notebook_code, views

LARGEST_FILE = 32 << 20
SKIPPED_FOLDERS = ("__pycache__", "dist-packages", "node_modules", "site-packages", ".git", ".ipynb_checkpoints")
USES_TENSORRT = re.compile(r"(?i)tensorrt|\btrt\b|nvinfer|uffparser|\buff\b|graphsurgeon|pycuda|bindings?")
MAY_MATTER = re.compile(
    r"(?i)t(?:ensor)?rt|nv(?:infer|parsers|caffe|utils)|(?<!b)uff|surgeon|cuda|binding|IExecution|tlt-|flattenc"
)


@dataclass(frozen=True, order=True)
class Finding:
    """One use of something that TensorRT has removed."""

    file: str
    line: int
    """From 1. It is 0 for a .uff file itself."""
    found: str
    gone_in: str
    """The first major version of TensorRT that is known to lack it."""
    replacement: str
    lines: Sequence[str] | None = field(default=None, compare=False)
    """For C++, what to write in place of the statement. It is empty if the statement is to be deleted."""


@dataclass(frozen=True)
class Source:
    path: Path
    kind: str
    raw: bytes = field(default=b"", repr=False)

    @cached_property
    def text(self) -> str:
        text = re.sub(r"\r\n?", "\n", decode(self.raw))
        try:
            return notebook_code(text) if self.path.suffix.lower() == ".ipynb" else text
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ValueError("it is not a whole notebook") from None


def scan(path: str | os.PathLike[str], *, progress: Progress | None = None) -> list[Finding]:
    """Find the removed calls, flags and keys in a file or a folder tree. Nothing in it is run or changed.

    `progress` is called with ("warning", text) for each file that cannot be read.
    """
    return sorted(finding for source in sources(Path(path), progress) for finding in findings_in(source))


def sources(root: Path, progress: Progress | None = None) -> list[Source]:
    """Read the files that may use TensorRT. Bundles and installed packages are left out."""
    if not root.exists():
        raise InputError(f"{root} does not exist.", "Check the path.")

    def skip(error: OSError | ValueError, file: object = None) -> None:
        cause = getattr(error, "strerror", None) or error
        if not root.is_dir() or getattr(error, "filename", None) == str(root):
            raise InputError(
                f"cannot scan {root}: {cause}.", "Name a source file, script, config or folder."
            ) from error
        if progress is not None:
            progress("warning", f"{file or getattr(error, 'filename', '')} was not scanned: {cause}.")

    files, found = [] if root.is_dir() else [root], []
    for folder, folders, names in os.walk(root, onerror=skip) if root.is_dir() else ():
        folders[:] = [name for name in folders if name not in SKIPPED_FOLDERS and not _is_generated(Path(folder, name))]
        files += [file for name in names if (file := Path(folder, name)).is_file()]
    for file in sorted(files):
        try:
            source = _read(file, is_named=file == root)
            if source is not None and (source.kind in ("uff", "python") or MAY_MATTER.search(source.text)):
                found.append(source)
        except (OSError, ValueError) as error:
            skip(error, file)
    return found


def _is_generated(folder: Path) -> bool:
    return bool(record(folder)) or os.path.isfile(folder / "pyvenv.cfg")


def _read(path: Path, is_named: bool) -> Source | None:
    if path.suffix.lower() == ".uff":
        return Source(path, "uff")
    with path.open("rb") as file:
        head = file.read(256)
        if (kind := language(path, decode(head))) is None or "\0" in decode(head):
            if is_named:
                raise ValueError("it is not Python, C++, a shell script or a config")
            return None
        if len(raw := head + file.read(LARGEST_FILE)) > LARGEST_FILE:
            raise ValueError(f"it is larger than {LARGEST_FILE >> 20} MB")
    return source if (source := Source(path, kind, raw)).text else None


def findings_in(source: Source) -> list[Finding]:
    if source.kind == "uff":
        return [Finding(str(source.path), 0, "a UFF model", "9", "trt-migrate convert FILE --io-layout uff")]
    text, findings = source.text, set()
    if not MAY_MATTER.search(text):
        return []
    starts = [0, *(match.end() for match in re.finditer("\n", text))]
    with_strings, code = views(text, source.kind)
    file = cpp.File(text, code)
    for rules, view in _searches(with_strings, code, source.kind):
        for rule in rules:
            for match in re.finditer(rule.pattern, view):
                part = "found" if "found" in match.re.groupindex else 0
                line, found = bisect.bisect(starts, match.start(part)), " ".join(match[part].lstrip(".").split())
                lines = cpp.replacement(file, match.start()) if source.kind == "cpp" else None
                findings.add(Finding(str(source.path), line, found, rule.gone_in, rule.replacement, lines))
    return sorted(findings)


def _searches(with_strings: str, code: str, kind: str) -> Iterator[tuple[list[table.Rule], str]]:
    """Return the rules, each with the view of the text to which they apply."""
    yield table.ANYWHERE, with_strings
    if kind == "python" and "libflattenconcat" in with_strings:
        yield table.PYTHON_OLD_PLUGIN, with_strings
    if kind in ("python", "cpp") and not re.search(r"graphsurgeon|\bgs\.", code):
        yield table.PLUGINS, with_strings
    if "trtexec" in with_strings.lower():
        yield table.TRTEXEC, _trtexec_commands(with_strings, kind)
    if kind == "config":
        yield table.DEEPSTREAM, code
        if re.search(r"\b(uff-[\w-]+|tlt-encoded-model)[ \t]*[=:]", code):
            yield table.DEEPSTREAM_WITH_UFF, code
    elif kind == "python" and USES_TENSORRT.search(code):
        kinds = receivers(code)
        for rule in table.PYTHON:
            yield [rule._replace(pattern=re.sub(r"<(\w+)>(?=\\\.|\\s)", lambda m: kinds[m[1]], rule.pattern))], code
        yield table.PYTHON_STAND_INS if not re.search(r"migrate(\.| import )legacy", code) else [], code
        yield table.PYTHON_WITH_UFF if "UffParser" in code else [], code
        yield table.PYTHON_IMPORTS, re.sub(r"from migrate\.legacy.*", lambda match: " " * len(match[0]), code)
    elif kind == "cpp" and re.search(
        r"(?i)nvinfer|uffparser|tensorrt|ICudaEngine|IExecutionContext|binding", with_strings
    ):
        yield table.CPP, code
        yield table.CPP_WITH_UFF if "UffParser" in code else [], code
        yield table.CPP_WITH_TENSORRT if re.search(r"(?i)nvinfer|uffparser", with_strings) else [], code


def _trtexec_commands(text: str, kind: str) -> str:
    """Return the text, with everything blanked that is not part of a command with trtexec."""
    command = r"(?i)trtexec(?:[\\^`]\n|[^\n|;&])*" if kind in ("shell", "config") else r"(?i)trtexec[^\])]{0,2000}"
    kept, end = [], 0
    for match in re.finditer(command, text):
        kept += [" " * (match.start() - end), match[0]]
        end = match.end()
    return "".join(kept)
