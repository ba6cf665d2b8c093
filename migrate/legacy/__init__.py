"""Stand-ins for the packages of the UFF flow, so that an old script needs new imports and little else.

    from migrate.legacy import UffInputOrder, UffParser, uff
    from migrate.legacy import graphsurgeon as gs

docs/migrating-from-uff.md says what differs.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from migrate.legacy.command import convert_to_uff
from migrate.legacy.parser import UffInputOrder, UffParser

if TYPE_CHECKING:
    from migrate.legacy import graphsurgeon, uff

__all__ = ["UffInputOrder", "UffParser", "convert_to_uff", "graphsurgeon", "uff"]


def __getattr__(name: str) -> Any:
    """These two import TensorFlow, which a script with only a parser does without."""
    if name not in ("graphsurgeon", "uff"):
        raise AttributeError(f"module 'migrate.legacy' has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
