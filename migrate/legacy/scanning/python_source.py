"""Rewrite one Python file, keeping its layout, encoding and line ends."""

from __future__ import annotations

import re

import libcst as cst

from migrate.legacy.scanning.python_calls import Calls
from migrate.legacy.scanning.python_imports import Imports, with_legacy
from migrate.legacy.scanning.text import views


def rewritten(raw: bytes, *, only_imports: bool = False) -> bytes:
    """Raises ValueError for a file that cannot be edited safely."""
    try:
        module = cst.parse_module(raw)
        if module.bytes != raw:
            raise ValueError("its layout would not be kept")
        code = views(re.sub(r"\r\n?", "\n", module.code), "python")[1]
        is_taken = re.search(r"(?<![\w.])legacy\b", code) and not re.search(r"(?m)^from migrate import legacy *$", code)
        calls = Calls(module, code, "trt_legacy" if is_taken else "legacy")
        new = (module if only_imports else module.visit(calls)).visit(Imports(code))
        result = (with_legacy(new, calls.legacy) if calls.uses_legacy else new).bytes
        cst.parse_module(result)
    except cst.ParserSyntaxError as error:
        raise ValueError(f"it is not Python 3, near line {error.raw_line}") from None
    except (SyntaxError, UnicodeError):
        raise ValueError("it is not in the encoding that Python expects of it") from None
    except (RecursionError, cst.CSTValidationError):
        raise ValueError("its code is too deeply nested or too unusual") from None
    return result
