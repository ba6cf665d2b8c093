"""Store a variant's ONNX file without the weights that another variant's file holds.

A delta is a zip file. Its index lists the pieces of the ONNX file in order, each as [offset, length] in the file of the
variant `base`, or as [null, length] for the next bytes of the member "own".
"""

import json
import zipfile
from pathlib import Path
from typing import Any, Dict, Iterable, List, Optional, Tuple

SUFFIX, INDEX, OWN = ".delta", "index.json", "own"
FORMAT_VERSION = 1
SMALLEST, HEAD, BLOCK = 256, 256, 1 << 24
Places = Dict[Tuple[int, bytes], List[int]]
"""The offsets of a file's pieces, by their length and their first bytes."""


def write_whole(path: Path, pieces: Iterable[Any]) -> Places:
    places: Places = {}
    with path.open("wb") as file:
        for piece in pieces:
            if len(piece) >= SMALLEST:
                places.setdefault((len(piece), bytes(piece[:HEAD])), []).append(file.tell())
            file.write(piece)
    return places


def write(path: Path, pieces: Iterable[Any], base: str, base_file: Path, places: Places) -> None:
    listed: List[Tuple[Optional[int], int]] = []
    with zipfile.ZipFile(str(path), "w") as archive, base_file.open("rb") as stored:

        def holds(offset: int, piece: Any) -> bool:
            stored.seek(offset)
            blocks = (bytes(piece[start : start + BLOCK]) for start in range(0, len(piece), BLOCK))
            return all(stored.read(len(block)) == block for block in blocks)

        with archive.open(zipfile.ZipInfo(OWN), "w", force_zip64=True) as own:
            for piece in pieces:
                offset = next(
                    (at for at in places.get((len(piece), bytes(piece[:HEAD])), ()) if holds(at, piece)), None
                )
                if offset is None:
                    own.write(piece)
                is_continued = offset is None and listed and listed[-1][0] is None
                listed.append((offset, len(piece) + (listed.pop()[1] if is_continued else 0)))
        index = {"format_version": FORMAT_VERSION, "base": base, "pieces": listed}
        archive.writestr(zipfile.ZipInfo(INDEX), json.dumps(index))


def expand(path: Path, files: Dict[str, Path], target: Path) -> None:
    """Write the whole ONNX file. `files` holds each variant's, by name."""
    with zipfile.ZipFile(str(path)) as archive:
        index = json.loads(archive.read(INDEX).decode())
        if index["format_version"] > FORMAT_VERSION:
            raise ValueError("a newer trt-migrate wrote it")
        with archive.open(OWN) as own, files[index["base"]].open("rb") as base, target.open("wb") as whole:
            for offset, length in index["pieces"]:
                if offset is not None:
                    base.seek(offset)
                if whole.write((own if offset is None else base).read(length)) != length:
                    raise ValueError("it, or the model that it rests on, is cut short")
