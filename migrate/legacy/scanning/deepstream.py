"""Point a config of DeepStream's nvinfer at the bundle that takes the place of its UFF file."""

from __future__ import annotations

import re
import shlex

from migrate.legacy.scanning.shell import bundle_word

KEY = re.compile(r"(?m)^([ \t]*)([\w-]+)([ \t]*[=:][ \t]*)([^\r\n]*)(\r?\n|\Z)")
MAKE = "Make it in this folder: "
SETTLED = ("uff-input-blob-name", "uff-input-order", "uff-input-dims", "input-dims", "infer-dims")


def rewritten(text: str) -> str:
    lines = list(KEY.finditer(text))
    values = {line[2]: re.sub(r"\s+#.*", "", line[4]).strip().strip("\"'") for line in lines}
    is_one_model = [line[2] for line in lines].count("uff-file") == 1 and "onnx-file" not in values
    is_int8 = values.get("network-mode") == "1"  # Its calibration names the old tensors, and a new one needs data.
    if not is_one_model or not values["uff-file"] or is_int8 or "tlt-encoded-model" in values:
        return text
    dims_key = next((key for key in ("infer-dims", "uff-input-dims", "input-dims") if key in values), "")
    sizes = [size.strip() for size in values.get(dims_key, "").split(";") if size.strip()]
    order = values.get("uff-input-order", sizes[3] if len(sizes) == 4 else "0")
    batch, name = values.get("batch-size", "1"), values.get("uff-input-blob-name")
    if order not in ("0", "1") or len(sizes) < 3 or not name or not all(map(str.isdecimal, (*sizes, batch))):
        return text

    bundle, shape = bundle_word(values["uff-file"]), "x".join(sizes[:3])
    outputs = [output.strip() for output in values.get("output-blob-names", "").split(";") if output.strip()]
    command = ["trt-migrate", "convert", values["uff-file"], "-o", bundle, "--no-build"]
    command += ["--input", f"{name}=1x{shape}" + f"..{batch}x{shape}" * (batch != "1")]
    command += [word for output in outputs for word in ("--output", output)]
    command += ["--precision", "fp16"] * (values.get("network-mode") == "2")

    def edited(line: re.Match[str]) -> str:
        indent, key, equals, value, end = line.groups()
        newline = end or ("\r\n" if "\r\n" in text else "\n")
        if key == "uff-file":
            model = value.replace(values[key], f"{bundle}/model.onnx", 1)
            layout = f"{newline}{indent}network-input-order{equals}1" * (
                order == "1" and "network-input-order" not in values
            )
            return f"{indent}# {MAKE}{shlex.join(command)}{newline}{indent}onnx-file{equals}{model}{layout}{end}"
        if key == dims_key and order == "0":
            return line[0] if key == "infer-dims" else f"{indent}infer-dims{equals}{';'.join(sizes[:3])}{end}"
        is_marker = key == "output-blob-names" and "MarkOutput_" in value  # An ONNX model names its own outputs.
        return "" if key in SETTLED or is_marker else line[0]

    return KEY.sub(edited, text)
