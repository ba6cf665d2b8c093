"""Give each Lambda layer of a Keras configuration a function, in place of its bytecode."""

from __future__ import annotations

import ast
import base64
import binascii
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.tensorflow.readers.lambdas import marshalled
from migrate.frontends.tensorflow.readers.lambdas.evaluation import Formula
from migrate.frontends.tensorflow.readers.lambdas.formulas import formula_of
from migrate.frontends.tensorflow.readers.lambdas.marshalled import UnreadableError
from migrate.options import Options

PREFIX = "trt_migrate_lambda_"


def layers_in(config: Any) -> Iterator[dict[str, Any]]:
    """Yield everything in a configuration that has a class and settings, at any depth."""
    if isinstance(config, dict) and "class_name" in config and isinstance(config.get("config"), dict | list):
        yield config
    for item in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from layers_in(item)


def replace_lambdas(config: Any, keras: tuple[int, ...], options: Options, log: Log) -> dict[str, Callable[..., Any]]:
    """Change the configuration in place. Return the functions, by the names that it now has for them."""
    functions: dict[str, Callable[..., Any]] = {}
    own, problems = options.custom_objects or {}, {}
    for layer in [layer for layer in layers_in(config) if isinstance(layer["config"], dict)]:
        settings, kind = layer["config"], layer["class_name"]
        key, name = "mode" if kind == "Merge" else "function", str(settings.get("name"))
        if kind != "Lambda" and (kind != "Merge" or settings.get("mode_type", "raw") == "raw"):
            continue
        code, text = None, ""
        try:
            if callable(function := own.get(name)):
                log.note(f"Lambda layer {name!r} runs the function that custom_objects gives.")
            else:
                raw, defaults, closure = _stored(settings.get(key))
                body = formula_of(code := marshalled.parse(raw))
                text = f"lambda {', '.join(code.variables[: code.arguments])}: {ast.unparse(body)}"
                function = _function(code, body, defaults, closure, own, keras)
                if settings.get("mask") is not None or settings.get("output_mask") is not None:
                    raise UnreadableError("it also computes a mask")
                log.note(f"Lambda layer {name!r} is read as:  {text}")
        except UnreadableError as error:
            can_run = kind == "Lambda" and (code.python == marshalled.THIS_PYTHON if code else keras >= (2, 4))
            if not (can_run and options.allow_code):
                of = f", from Python {code.python}" if code else ""
                problems[name] = f"Layer {name!r}{of}: {error}.{f' It reads:  {text}' * bool(text)}", can_run
            continue
        settings[key], settings["output_shape"] = f"{PREFIX}{len(functions)}", None
        functions[settings[key]] = functools.partial(function)  # Keras 3 would deserialise a plain function twice.
        if f"{key}_type" in settings:
            settings |= {f"{key}_type": "function", "output_shape_type": "raw"}
        for stale in ("module", "output_shape_module", "mask", "mask_type", "mask_module"):
            settings.pop(stale, None)
    if problems:
        example = ", ".join(f"{name!r}: lambda x: ..." for name in problems)
        raise InputError(
            f"the model holds code: {len(problems)} Lambda layer(s) cannot be read without running them.",
            *(text for text, _ in problems.values()),
            f"Give the functions anew in Python:  migrate.convert(MODEL, custom_objects={{{example}}})",
            *["Or, if you trust its author and have the Python that saved it, pass --allow-code."]
            * all(can_run for _, can_run in problems.values()),
        )
    return functions


def _plain(value: Any) -> Any:
    """Undo the wrapping that Keras gives tuples and arrays in JSON."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if not isinstance(value, dict):
        return value
    if value.get("class_name") == "__tuple__":
        inner = value.get("items", value.get("config"))
        return tuple(map(_plain, (inner["value"] if isinstance(inner, dict) else inner) or ()))
    if value.get("class_name") == "__lambda__":
        return [_plain(value["config"].get(key)) for key in ("code", "defaults", "closure")]
    if value.get("type") == "ndarray":
        return value.get("value")
    raise UnreadableError("it holds an object of the program that saved it")


def _stored(saved: Any) -> tuple[bytes, Any, Any]:
    """Return a function's bytes, defaults and closure. Until Keras 2.1 the bytes were not in base64."""
    try:
        text, defaults, closure = (saved, None, None) if isinstance(saved, str) else _plain(saved)
        if "\0" in text:
            return text.encode("raw_unicode_escape"), defaults or (), closure or ()
        return base64.b64decode(text), defaults or (), closure or ()
    except (TypeError, ValueError, KeyError, AttributeError, binascii.Error):
        raise UnreadableError("its function is not in the file") from None


def _function(
    code: marshalled.Code, body: ast.expr, defaults: Any, closure: Any, own: Mapping[str, Any], keras: tuple[int, ...]
) -> Callable[..., Any]:
    parameters = code.variables[: code.arguments]
    if not parameters or "mask" in parameters[1:]:
        raise UnreadableError("it takes a mask, or no tensor")
    formula = Formula(body, {*parameters, *code.free}, own, keras)
    bound = {**dict(zip(code.free, closure, strict=False)), **dict(zip(parameters[::-1], defaults[::-1], strict=False))}
    bound |= {"training": False} if "training" in parameters else {}
    return lambda inputs, **arguments: formula({**bound, **arguments, parameters[0]: inputs})
