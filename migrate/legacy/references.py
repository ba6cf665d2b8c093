"""The TensorFlow graphs behind the UFF bytes that this process has written, for `UffParser` to prove against."""

from __future__ import annotations

import hashlib
from collections import deque
from typing import Any

_latest: deque[tuple[bytes, Any]] = deque(maxlen=4)


def remember(content: bytes, graph: Any) -> None:
    _latest.appendleft((hashlib.sha256(content).digest(), graph))


def recall(content: bytes) -> Any:
    wanted = hashlib.sha256(content).digest()
    return next((graph for digest, graph in _latest if digest == wanted), None)
