"""Read a variant's ONNX file that is stored as its difference from the file of another variant, the `base`.

A delta is a zip file. Its index lists the pieces of the ONNX file in order:

    [offset, length]    Bytes of the base.
    [null, length]      The next bytes of the member "own".
    {"stored": length}  The next bytes of the member "stored", which is not compressed.
    {"transposed": [offset, length], "dtype": ..., "shape": ..., "axes": ...}
                        An array of the base, with its axes in another order.
    {"gathered": [[offset, length], ...], "count": ...}
                        `count` words of four bytes, most of which stand in those parts of the base. "own" has a bit for
                        each that says if it does; for those that do, the step from the place of the one before, as
                        a little-endian int32; and then the other words.

Version 1 has only the first two kinds.
"""

import json
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, Dict, Optional

import numpy as np

SUFFIX, INDEX, OWN, STORED = ".delta", "index.json", "own", "stored"
FORMAT_VERSION = 2


def expand(path: Path, files: Dict[str, Path], target: Path) -> None:
    """Write the whole ONNX file. `files` holds each variant's, by name."""
    try:
        with zipfile.ZipFile(str(path)) as archive:
            index = json.loads(archive.read(INDEX).decode())
            if index["format_version"] > FORMAT_VERSION:
                raise ValueError("a newer trt-migrate wrote it")
            own, stored = archive.open(OWN), archive.open(STORED if index["format_version"] > 1 else OWN)
            with own, stored, files[index["base"]].open("rb") as base, target.open("wb") as whole:
                whole.writelines(_piece(entry, base, own, stored) for entry in index["pieces"])
                own.read()  # Its checksum is compared at its end.
    except (zlib.error, IndexError) as error:
        raise ValueError(str(error)) from error


def _piece(entry: Any, base: IO[bytes], own: IO[bytes], stored: IO[bytes]) -> bytes:
    if isinstance(entry, list):
        return _read(own if entry[0] is None else base, *entry)
    if "stored" in entry:
        return _read(stored, None, entry["stored"])
    if "transposed" in entry:
        array = np.frombuffer(_read(base, *entry["transposed"]), entry["dtype"])
        return array.reshape(entry["shape"]).transpose(entry["axes"]).tobytes()
    pool, count = np.frombuffer(b"".join(_read(base, *part) for part in entry["gathered"]), "<u4"), entry["count"]
    is_found = np.unpackbits(np.frombuffer(_read(own, None, (count + 7) // 8), np.uint8))[:count].astype(bool)
    words, found = np.empty(count, "<u4"), int(np.count_nonzero(is_found))
    words[is_found] = pool[np.frombuffer(_read(own, None, 4 * found), "<i4").cumsum()]
    words[~is_found] = np.frombuffer(_read(own, None, 4 * (count - found)), "<u4")
    return words.tobytes()


def _read(file: IO[bytes], offset: Optional[int], length: int) -> bytes:
    if offset is not None:
        file.seek(offset)
    found = file.read(length)
    if len(found) != length:
        raise ValueError("it, or the model that it rests on, is cut short")
    return found
