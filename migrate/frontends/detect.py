"""Tell a model's format from its content. Nothing heavy is imported, so bad files are refused at once."""

from __future__ import annotations

import re
import zipfile
from codecs import BOM_UTF8
from pathlib import Path

from charset_normalizer import from_bytes

from migrate.errors import InputError
from migrate.frontends.keras_parts import is_architecture, keras_parts
from migrate.frontends.packed import check_packed

SUPPORTED = "trt-migrate reads frozen graphs, SavedModels, checkpoints, Keras, UFF and ONNX files."
MODEL_SUFFIXES = (".pb", ".onnx", ".uff", ".h5", ".hdf5", ".keras")
FOREIGN = {
    rb"\x1f\x8b": "a gzip archive; unpack it and name the model inside",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"%PDF": "a PDF document",
    rb"\x93NUMPY": "a NumPy array; pass it with --data",
    rb"[fp]trt": "a TensorRT engine, which cannot be converted; use the model that it was built from",
    rb"\x80\x02": "a pickle, probably from PyTorch; export it to ONNX first",
    rb"(?s)....TFL3": "a TensorFlow Lite model; use the graph that it was made from",
}


def detect(path: Path) -> tuple[str, Path]:
    """Return the format, and the file or folder that its reader takes."""
    try:
        return _folder(path) if path.is_dir() else _file(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from error


def _folder(path: Path) -> tuple[str, Path]:
    for folder in (path, path / "saved_model"):
        for name in ("saved_model.pb", "saved_model.pbtxt"):
            if (folder / name).is_file():
                _head(folder / name)
                return "saved_model", folder
    metas = sorted(path.glob("*.meta"))
    if len(metas) > 1 and (path / "checkpoint").is_file():
        latest = latest_checkpoint((path / "checkpoint").read_bytes())
        metas = [meta for meta in metas if meta.stem == latest] or metas
    if len(metas) == 1:
        _head(metas[0])
        return "checkpoint", metas[0]
    inside = [p.name for p in sorted(path.iterdir()) if p.suffix in (*MODEL_SUFFIXES, ".pbtxt", ".meta")]
    advice = f"Name one of its files: {', '.join(inside[:5])}" if inside else SUPPORTED
    if not inside and any(path.glob("*.index")):
        advice = (
            "A checkpoint without a .meta file holds weights but no graph. Export a SavedModel from the model's code."
        )
    raise InputError(f"the folder {path} is neither a SavedModel nor one checkpoint.", advice)


def latest_checkpoint(state: bytes) -> str | None:
    """Return the name of the newest checkpoint, given the content of the file `checkpoint`."""
    found = re.search(r'model_checkpoint_path: "(?:.*[/\\])?(.*)"', decode(state))
    return found[1] if found else None


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        head = file.read(4096)
    if not head.strip():
        raise InputError(f"{path} is empty.", "Copy or download the model again.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model.", "Fetch the real file:  git lfs pull")
    return head


def decode(raw: bytes) -> str:
    """Decode text, or its start. No sample is judged, as that misreads short texts: the first encoding to fit wins."""
    encodings = ["utf_8", "utf_16", "cp1252", "latin_1"]
    return str(
        from_bytes(raw.removeprefix(BOM_UTF8), steps=1, chunk_size=1, threshold=9, cp_isolation=encodings).best()
    )


def _file(path: Path) -> tuple[str, Path]:
    prefix = re.sub(r"\.(index|data-\d+-of-\d+)$", "", str(path))
    if (meta := Path(f"{prefix}.meta")).is_file() and (not path.exists() or prefix != str(path)):
        return "checkpoint", meta
    if not path.exists():
        raise InputError(f"{path} does not exist.", "Check the path.")
    head = _head(path)
    text = re.sub(r"(?m)^\s*#.*", "", decode(head)).strip()
    if kind := _uff(path, head, text):
        return kind, path
    is_zip = head.startswith(b"PK")
    if is_zip and not (zipfile.is_zipfile(path) and "config.json" in zipfile.ZipFile(path).namelist()):
        advice = "Unpack it and name the model inside."
        raise InputError(f"{path} is a zip archive that is not a Keras model, or is cut short.", advice)
    if is_zip or head.startswith(b"\x89HDF"):
        check_packed(path)
        return "keras", path
    if text.startswith(("{", '"{')) and is_architecture(path):
        check_packed(path)
        keras_parts(path)
        return "keras", path
    if what := next((what for magic, what in FOREIGN.items() if re.match(magic, head)), None):
        raise InputError(f"{path} is {what}.", SUPPORTED)
    if re.match(r"(node|versions|library)\s*:?\s*[{<]", text):
        return "graphdef_text", path
    if path.name in ("saved_model.pb", "saved_model.pbtxt") and (
        head[0] == 0x08 or text.startswith("saved_model_schema")
    ):
        return "saved_model", path.parent
    if re.match(r"(?i)<(!doctype|html)", text):
        raise InputError(
            f"{path} is a web page, not a model.", "Download the raw file instead of the page that shows it."
        )
    if re.match(rb"\x08\x01\x12[\x80-\xff]+[\x01-\x7f]\x0a", head):
        raise InputError(
            f"{path} is the graph of a SavedModel, under another name.",
            "Call it saved_model.pb, put the model's variables/ beside it, and name their folder.",
        )
    if head[0] == 0x08:  # Field 1 is a number in ONNX, and a message in TensorFlow's graphs.
        return "onnx", path
    if head[0] in (0x0A, 0x12, 0x22):
        return "graphdef", path
    raise InputError(f"{path} is not a model in a known format.", SUPPORTED)


def _uff(path: Path, head: bytes, text: str) -> str | None:
    """Tell binary UFF from text, and refuse the other things that people have in its place."""
    suffix = path.suffix.lower()
    if re.match(rb"(?s)\x08.\x10", head):  # ONNX and SavedModels have no number in field 2.
        return "uff"
    if re.match(r"version\s*:\s*\d+\s*descriptor_core_version", text):
        return "uff_text"
    # An .etlt file starts with the length of its input's name, and that name.
    has_tao_header = (
        0 < head[0] < 128 and re.match(rb"(?s).\0\0\0[\w/:.-]{%d}" % head[0], head) and b"TFL3" not in head[:8]
    )
    if suffix in (".etlt", ".tlt") or has_tao_header:
        raise InputError(
            f"{path} is an encrypted TAO model, which only NVIDIA's tools can open.",
            "Export it again as ONNX with TAO 5 or later, and convert that file.",
        )
    if suffix == ".uff" and (head.startswith(b"\x89HDF") or re.match(r"-1\s+\d+", text)):
        other = "Ultrasound File Format" if head.startswith(b"\x89HDF") else "Universal File Format for vibration data"
        raise InputError(f"{path} is in the {other}, which shares only its extension with NVIDIA's UFF.", SUPPORTED)
    return None
