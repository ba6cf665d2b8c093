"""Name the files of a zoo that may be models, but are of a format that is not read."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

ORIGINAL, EXPORT = "Use the model that it was made from.", "Export it to ONNX first."
FORMATS = {
    r"\.(tflite|lite)": ("TensorFlow Lite", ORIGINAL),
    r"\.(engine|plan|trt)": ("a TensorRT engine", ORIGINAL),
    r"\.e?tlt": ("an encrypted TAO model", "Export it as ONNX with TAO 5 or later."),
    r"\.(pt|pth|ptl|pt2|t7|torchscript)": ("PyTorch or Torch", EXPORT),
    r"\.(caffemodel|prototxt)": ("Caffe", EXPORT),
    r"\.mlmodel": ("Core ML", ORIGINAL),
    r"\.(pdmodel|pdiparams|pdparams)": ("PaddlePaddle", EXPORT),
    r"\.(ort|rknn|dlc|hef|mnn|gguf)": ("compiled for another runtime", ORIGINAL),
    r"\.(pkl|pickle|joblib)": ("a pickle", EXPORT),
    r"\.(weights(\.h5)?|safetensors|params|ckpt|index)": ("weights without a graph", "Export the model from its code."),
    r"\.(7z|rar|gz|bz2|xz|zst|zip|tar|tgz)": ("an archive that is not opened", "Unpack it."),
}
CONTENTS = {
    rb"(?s)....TFL3": ("TensorFlow Lite", ORIGINAL),
    rb"[fp]trt": ("a TensorRT engine", ORIGINAL),
    rb'(?s)\s*\{.*"(modelTopology|weightsManifest|(graph|layers)-model)"': ("TensorFlow.js", ORIGINAL),
    rb"(?s)\s*(<\?xml[^>]*>\s*)?<net\s": ("OpenVINO", ORIGINAL),
}
UNKNOWN = ("no known format", "If it is a model that `convert` reads, list it in a manifest.")
NO_MODEL = re.compile(
    r"\.(jpe?g|png|bmp|gif|tiff?|webp|p[gpn]m|wav|mp[34]|avi|np[yz]|pdf|pyc|so|xlsx?|docx?|txt|csv|tfrecords?"
    r"|data-\d+-of-\d+)$|tfevents"
)
MOST_UNKNOWN = 20


def notes(files: Mapping[PurePosixPath, bytes], unused: list[PurePosixPath]) -> Iterator[str]:
    """Yield a note for each format among the `unused` files. `files` has the first bytes of each."""
    groups = defaultdict(list)
    graphs = {path.with_suffix("") for path in files if path.suffix == ".meta"}
    onnx_files = {path.with_name(path.name.partition(".")[0]) for path in files if path.suffix == ".onnx"}
    for path in unused:
        name, head = path.name.lower(), files[path]
        is_weights = re.search(r"[._](data|weights)$", name) and path.with_name(path.name.split(".")[0]) in onnx_files
        if is_weights or path in graphs or (path.suffix == ".index" and path.with_suffix("") in graphs):
            continue
        kinds = [kind for pattern, kind in CONTENTS.items() if re.match(pattern, head)]
        kinds += [kind for pattern, kind in FORMATS.items() if re.search(f"{pattern}$", name)]
        if kinds or (re.search(rb"[\0-\x08]", head) and not NO_MODEL.search(name)):
            groups[kinds[0] if kinds else UNKNOWN].append(str(path))
    for kind, names in groups.items():
        if kind == UNKNOWN and len(names) > MOST_UNKNOWN:
            names[MOST_UNKNOWN:] = [f"and {len(names) - MOST_UNKNOWN} more"]
        yield f"Not converted ({kind[0]}): {', '.join(names)}. {kind[1]}"
