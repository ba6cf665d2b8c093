"""Walk a folder and look in each file for the entries of the table."""

from __future__ import annotations

import bisect
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from migrate.errors import InputError
from migrate.events import Progress
from migrate.frontends.detect import decode
from migrate.legacy.scanning import table
from migrate.legacy.scanning.text import language, notebook_code, views

LARGEST_FILE = 32 << 20
SKIPPED_FOLDERS = ("__pycache__", "dist-packages", "node_modules", "site-packages", ".git", ".ipynb_checkpoints")
USES_TENSORRT = re.compile(
    r"(?i)tensorrt|\btrt\b|nvinfer|uff(?:parser|\.from_)|import uff|graphsurgeon|pycuda|bindings?"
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


def scan(path: str | os.PathLike[str], *, progress: Progress | None = None) -> list[Finding]:
    """Find the removed calls, flags and keys in a file or a folder tree. Nothing in it is run or changed.

    `progress` is called with ("warning", text) for each file that cannot be read.
    """
    root, findings = Path(path), set[Finding]()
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

    files = [] if root.is_dir() else [root]
    for folder, folders, names in os.walk(root, onerror=skip) if root.is_dir() else ():
        folders[:] = [name for name in folders if name not in SKIPPED_FOLDERS]
        files += [file for name in names if (file := Path(folder, name)).is_file()]
    for file in files:
        try:
            findings.update(_in_file(file, is_named=file == root))
        except (OSError, ValueError) as error:
            skip(error, file)
    return sorted(findings)


def _in_file(path: Path, is_named: bool) -> Iterator[Finding]:
    if path.suffix.lower() == ".uff":
        yield Finding(str(path), 0, "a UFF model", "9", "trt-migrate convert FILE --io-layout uff")
        return
    with path.open("rb") as file:
        head = file.read(256)
        if (kind := language(path, decode(head))) is None or "\0" in decode(head):
            if is_named:
                raise ValueError("it is not Python, C++, a shell script or a config")
            return
        if len(raw := head + file.read(LARGEST_FILE)) > LARGEST_FILE:
            raise ValueError(f"it is larger than {LARGEST_FILE >> 20} MB")
    text = re.sub(r"\r\n?", "\n", decode(raw))
    if path.suffix.lower() == ".ipynb":
        try:
            text = notebook_code(text)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ValueError("it is not a whole notebook") from None
    starts = [0, *(match.end() for match in re.finditer("\n", text))]
    for rules, view in _searches(text, kind):
        for rule in rules:
            for match in re.finditer(rule.pattern, view):
                line, found = bisect.bisect(starts, match.start()), " ".join(match[0].lstrip(".").split())
                yield Finding(str(path), line, found, rule.gone_in, rule.replacement)


def _searches(text: str, kind: str) -> Iterator[tuple[list[table.Rule], str]]:
    """Return the rules, each with the view of the text to which they apply."""
    with_strings, code = views(text, kind)
    yield table.ANYWHERE, with_strings
    if "trtexec" in with_strings.lower():
        yield table.TRTEXEC, _trtexec_commands(with_strings, kind)
    if kind == "config":
        yield table.DEEPSTREAM, code
        if re.search(r"\b(uff-[\w-]+|tlt-encoded-model)[ \t]*[=:]", code):
            yield table.DEEPSTREAM_WITH_UFF, code
    elif kind == "python" and USES_TENSORRT.search(code):
        yield table.PYTHON, code
        yield table.PYTHON_STAND_INS if "migrate.legacy" not in code else [], code
        yield table.PYTHON_IMPORTS, re.sub(r"from migrate\.legacy.*", lambda match: " " * len(match[0]), code)
    elif kind == "cpp" and re.search(
        r"(?i)nvinfer|uffparser|tensorrt|ICudaEngine|IExecutionContext|binding", with_strings
    ):
        yield table.CPP, code


def _trtexec_commands(text: str, kind: str) -> str:
    """Return the text, with everything blanked that is not part of a command with trtexec."""
    command = r"(?i)trtexec(?:[\\^`]\n|[^\n|;&])*" if kind in ("shell", "config") else r"(?i)trtexec[^\])]{0,2000}"
    kept, end = [], 0
    for match in re.finditer(command, text):
        kept += [" " * (match.start() - end), match[0]]
        end = match.end()
    return "".join(kept)
