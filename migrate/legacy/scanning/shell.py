"""Rewrite `convert-to-uff` and `trtexec` in shell scripts, Makefiles and Dockerfiles. Words stay as they are quoted."""

from __future__ import annotations

import re
from collections.abc import Iterator

from migrate.legacy.scanning.text import views

GAP = r"(?:[ \t]|[\\^`]\r?\n)+"
WORD = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\$\([^()]*\)|\\[^\r\n]|\^(?![\r\n])|[^\s"'\\^`|;&<>()])+"""
START = r"(?:^[ \t]*[@-]?|\bRUN[ \t]+|[;&|(][ \t]*|\b(?:then|do|else|if|sudo|time|exec)[ \t]+)"
CONVERTER = re.compile(
    rf"(?m)({START})(?:(?:[^\s;&|]*/)?python[\d.]*{GAP})?(\"?)[^\s;&|\"'=]*?\bconvert(?:-to-uff|_to_uff\.py)\2(?=\s|$)"
)
TRTEXEC = re.compile(rf"(?m)(?<![^\s;&|(])[^\s;&|(=]*\btrtexec(?:\.exe)?\"?((?:{GAP}(?!#){WORD})*)")
DROPPED = ("--explicitBatch", "--minTiming")
IN_THE_MODEL = ("--uff", "--uffInput", "--uffNHWC", "--output", "--maxBatch", "--batch", "--fp16")
NEED_A_DECISION = ("--int8", "--best", "--calib", "--plugins", "--useDLACore", "--inputIOFormats", "--outputIOFormats")


def bundle_word(model: str) -> str:
    """Return the bundle for a model's path, which may be quoted or hold variables."""
    return re.sub(r"""(?i)(?:\.uff)?(["']?)$""", r"-trt\1", model, count=1)


def rewritten(text: str) -> str:
    with_strings, code = views(text, "shell")
    edits = list(_trtexecs(text, code))
    for match in CONVERTER.finditer(with_strings):
        if match[2] or code[match.end() - 1] == text[match.end() - 1]:  # Else it is a part of a longer string.
            edits.append((match.end(1), match.end(), "trt-migrate convert-to-uff"))
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    return text


def _trtexecs(text: str, code: str) -> Iterator[tuple[int, int, str]]:
    for match in TRTEXEC.finditer(text):
        words = list(re.finditer(rf"({GAP})({WORD})", match[1]))
        if not words or not code[match.start(1) : match.end(1)].strip():
            continue  # In a comment or a string.
        flags = [(word[2].partition("=")[0], word[2].partition("=")[2]) for word in words]
        line = text.rfind("\n", 0, match.start()) + 1
        before, first, new_flags, names = text[line : match.start()], "", "", {name for name, _ in flags}
        if "--uff" in names:
            is_alone = re.fullmatch(r"[ \t]*(RUN[ \t]+)?", before) and not re.search(
                r"[\\|&^]\s*\n\Z", text[:line][-9:]
            )
            plan = _conversion(flags, is_converted="convert-to-uff" in code or "convert_to_uff" in code)
            if not is_alone or plan is None:
                continue
            newline = "\r\n" if "\r\n" in text else "\n"
            first, new_flags = plan[0] and plan[0] + (" && " if before.strip() else newline + before), plan[1]
        kept = []
        for word, (name, value) in zip(words, flags, strict=True):
            if name == "--uff":
                kept.append(word[1] + new_flags)
            elif name == "--workspace" and value:
                kept.append(f"{word[1]}--memPoolSize=workspace:{value}M")  # Without the unit, 10.0 reads bytes.
            elif name == "--buildOnly":
                kept.append(f"{word[1]}--skipInference")
            elif name not in DROPPED and not (new_flags and name in (*IN_THE_MODEL, "--noTF32")):
                kept.append(word[0])
        yield match.start(), match.end(), first + text[match.start() : match.start(1)] + "".join(kept)


def _conversion(flags: list[tuple[str, str]], is_converted: bool) -> tuple[str, str] | None:
    """Return the command that makes the bundle, and trtexec's flags for it.

    If the script converts a frozen graph itself, that leaves the bundle, and no .uff file.
    """
    given = dict(flags)
    if any(name in NEED_A_DECISION or not name.startswith("-") for name in given) or not given["--uff"]:
        return None
    inputs = [_unquoted(value).split(",") for name, value in flags if name == "--uffInput"]
    outputs = [part for name, value in flags if name == "--output" for part in _unquoted(value).split(",")]
    batch = _unquoted(given.get("--maxBatch") or given.get("--batch") or "1")
    words = batch, _unquoted(given.get("--batch", "1")), *outputs, *(part for parts in inputs for part in parts)
    if any(len(parts) != 4 for parts in inputs) or not all(re.fullmatch(r"[\w/.${}-]+", word) for word in words):
        return None
    bundle, typed = bundle_word(given["--uff"]), ["--stronglyTyped", "--noTF32"]
    if is_converted:
        is_plain = batch == "1" and not given.keys() & {"--fp16", "--uffNHWC"} and ".uff" in given["--uff"]
        return ("", " ".join([f"--onnx={bundle}/model.onnx", *typed])) if is_plain else None

    def shape(size: str, parts: list[str]) -> str:
        return "x".join(re.sub(r"\$(\w+)$", r"${\1}", word) for word in (size, *parts[1:]))

    command = ["trt-migrate convert", given["--uff"], "-o", bundle, "--no-build"]
    command += [f"--input {p[0]}={shape('1', p)}" + f"..{shape(batch, p)}" * (batch != "1") for p in inputs]
    command += [f"--output {name}" for name in outputs] + ["--precision fp16"] * ("--fp16" in given)
    usual = _unquoted(given.get("--batch") or batch)
    for end, size in (("min", "1"), ("opt", usual), ("max", batch)) if batch != "1" else ():
        typed.append(f"--{end}Shapes=" + ",".join(f"{parts[0]}:{shape(size, parts)}" for parts in inputs))
    return " ".join(command), " ".join([f"--onnx={bundle}/model.onnx", *typed])


def _unquoted(word: str) -> str:
    return word if "'" in word and "$" in word else re.sub(r"[\"']", "", word)
