"""Tell a file's language, and blank its comments and strings, so that every other character keeps its place."""

from __future__ import annotations

import json
import re
from pathlib import Path

SUFFIXES = {
    "python": ".py .pyw .pyx .ipynb",
    "cpp": ".c .cc .cpp .cxx .c++ .h .hh .hpp .hxx .cu .cuh .inl",
    "shell": ".sh .bash .zsh .bat .cmd .ps1 .mk .cmake .dockerfile",
    "config": ".txt .cfg .conf .config .ini .yml .yaml",
}
BUILD_FILES = ("makefile", "dockerfile", "cmakelists.txt")
_QUOTED = r"""(?:"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
_PIECES = {
    "python": rf'''(?P<comment>#[^\n]*|""".*?(?:"""|\Z)|\'\'\'.*?(?:\'\'\'|\Z))|{_QUOTED}''',
    "cpp": rf"(?P<comment>//[^\n]*|/\*.*?(?:\*/|\Z))|{_QUOTED}",
    "shell": rf"(?P<comment>(?<!\S)#[^\n]*|^[ \t]*(?i:rem\b|::)[^\n]*)|{_QUOTED}",
    "config": r"(?P<comment>(?<!\S)#[^\n]*|^[ \t]*;[^\n]*)",
}


def language(path: Path, head: str) -> str | None:
    if path.name.lower().startswith(BUILD_FILES):
        return "shell"
    found = next((kind for kind, suffixes in SUFFIXES.items() if path.suffix.lower() in suffixes.split()), None)
    if found is None and head.startswith("#!"):
        return "python" if "python" in head.partition("\n")[0] else "shell"
    return found


def views(text: str, kind: str) -> tuple[str, str]:
    """Return the text without comments and docstrings, and the text without strings as well."""

    def blank(match: re.Match[str]) -> str:
        return re.sub(r"[^\n]", " ", match[0])

    def keep_strings(match: re.Match[str]) -> str:
        is_docstring = match[0][0] in "\"'" and not text[text.rfind("\n", 0, match.start()) + 1 : match.start()].strip()
        is_comment = match["comment"] and (match[0][0] not in "\"'" or is_docstring)
        return blank(match) if is_comment else match[0]

    pieces = re.compile(_PIECES[kind], re.DOTALL | re.MULTILINE)
    return pieces.sub(keep_strings, text), pieces.sub(blank, text)


def notebook_code(text: str) -> str:
    """Return the code cells, with each line on the line that it has in the file."""
    lines, cursor, number = [""] * (text.count("\n") + 1), 0, 0
    for cell in json.loads(text)["cells"]:
        for line in [cell["source"]] if isinstance(cell["source"], str) else cell["source"]:
            spellings = (json.dumps(line, ensure_ascii=escaped) for escaped in (False, True))
            place = next((at for spelling in spellings if (at := text.find(spelling, cursor)) >= 0), cursor)
            number, cursor = number + text.count("\n", cursor, place), place
            if cell["cell_type"] == "code":
                lines[number] += re.sub(r"(?m)^\s*#.*", "", line).replace("\n", " ")
    return "\n".join(lines)
