"""Keep Python's garbage collector off the million objects that importing TensorFlow makes, none of which is garbage."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager


def give_back() -> None:
    """Free discarded graphs, and return what the C library has kept of them and of threads that are done."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


@contextmanager
def importing() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_freeze_count():
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """A full collection is then quick. It also comes sooner, and frees the weights of discarded graphs."""
    is_ours = gc.get_freeze_count() == 0
    if is_ours:
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()
