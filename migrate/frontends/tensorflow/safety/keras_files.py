"""Check a Keras file before Keras loads it: its configuration may name layers and arithmetic, and nothing else."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from migrate.frontends.tensorflow.library import get_symbol_from_name, v1
from migrate.frontends.tensorflow.safety import allowed

OWN_MODULES = ("keras", "tf_keras", "builtins")
WRAPPERS = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "KerasLayer")
KERAS_FUNCTIONS = re.compile(
    r"builtins|(tf_)?keras(\.src)?\.(activations|constraints|initializers|losses|metrics|ops|regularizers)(\.\w+)*"
)
TENSOR_FUNCTIONS = re.compile(
    r"tensorflow\.python\.(framework\.(ops|tensor_conversion|constant_op)|ops\.(gen_)?"
    r"(array|bitwise|check|clip|ctc|embedding|image|linalg|manip|math|nn|numerics|ragged|random|signal|sort|sparse|"
    r"special_math|spectral|stateless_random|string|tensor_getitem|bincount|histogram|\w*operator)[\w.]*)"
)
"""The modules of TensorFlow whose functions only compute on tensors."""


def check_keras(path: Path, config: Any, formulas: Collection[str] = ()) -> None:
    """Refuse a file that holds code. `formulas` names the functions that have replaced the bytecode of Lambdas."""
    for what in _code_in(config, formulas):
        raise allowed.unsafe(what)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if "model.weights.npz" in archive.namelist():
                raise allowed.unsafe("its weights are in NumPy's format, which Keras reads as a pickle")


def _only_computes(symbol: str) -> bool:
    if "raw_ops." in symbol:
        return not allowed.has_side_effect(v1.NodeDef(op=symbol.rpartition(".")[2])) and "Print" not in symbol
    function = get_symbol_from_name(symbol)
    return function is None or bool(TENSOR_FUNCTIONS.fullmatch(getattr(function, "__module__", "")))


def _code_in(config: Any, formulas: Collection[str] = ()) -> Iterator[str]:
    """Describe each part of a saved configuration that would make Keras run, import or read something."""
    if isinstance(config, list):
        for item in config:
            yield from _code_in(item, formulas)
    elif isinstance(config, dict):
        kind, inner, module = config.get("class_name"), config.get("config"), config.get("module")
        settings = inner if isinstance(inner, dict) else {}
        layer, kinds = f"layer {settings.get('name')!r}", (kind, config.get("registered_name"))
        is_formula = kind == "Lambda" and str(settings.get("function")) in formulas
        for wrapper in (name for name in kinds if str(name).rpartition(">")[2] in WRAPPERS):
            if not (is_formula and wrapper == "Lambda"):
                yield f"{layer} is a {wrapper}"
        if isinstance(module, str) and module.partition(".")[0] not in OWN_MODULES:
            yield f"it would import the module {module!r} for {kind!r}, which custom_objects can give instead"
        if kind == "function" and module and not (KERAS_FUNCTIONS.fullmatch(str(module)) and "." not in str(inner)):
            yield f"it would call {module}.{inner}"
        if module and "." in str(kind).rpartition(">")[2]:
            yield f"it would call {module}.{kind}"
        if isinstance(symbol := settings.get("function"), str) and not _only_computes(symbol):
            yield f"{layer} calls tf.{symbol}"
        if settings.get("cls_symbol") not in (None, "RaggedTensor", "sparse.SparseTensor", "SparseTensor"):
            yield f"{layer} calls a method of tf.{settings['cls_symbol']}"
        for member in (str(settings.get(key, "")) for key in ("attr_name", "method_name")):
            if member.startswith("_"):
                yield f"{layer} uses the private attribute {member!r}"
        if isinstance(node := settings.get("node_def"), dict) and not _only_computes(f"raw_ops.{node.get('op')}"):
            yield f"{layer} runs the op {node.get('op')}"
        if isinstance(settings.get("vocabulary"), str):
            yield f"{layer} reads the file {settings['vocabulary']!r}"
        for item in config.values():
            yield from _code_in(item, formulas)
