"""What the recipes share: seeded weights, writing a frozen graph, and the command line."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import migrate


def weights(*shape: int, seed: int) -> np.ndarray:
    """Random weights, scaled so that a layer keeps the size of its input's values."""
    spread = np.sqrt(2 / np.prod(shape[:-1]))
    return np.random.default_rng(seed).normal(0, spread, shape).astype(np.float32)


def write_graph(build: Callable[[Any], object], path: Path) -> Path:
    """Freeze what `build(tf)` makes with TensorFlow 1's API."""
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default() as graph:
        build(tf)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def main(run: Callable[[Path], migrate.Result], name: str) -> None:
    """`python -m legacy_uff_samples.NAME.recipe [FOLDER]`"""
    import argparse

    parser = argparse.ArgumentParser(f"python -m legacy_uff_samples.{name}.recipe", description=run.__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("out", name), help="default: %(default)s")
    folder = parser.parse_args().folder
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        result = run(folder)
    except migrate.MigrateError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(f"Error: cannot write to {folder}: {error.strerror}.\n  Name another folder.", file=sys.stderr)
        sys.exit(2)
    for side, specs in (("input", result.inputs), ("output", result.outputs)):
        for spec in specs:
            print(side, spec.name, spec.shape)
    print(f"{result.verdict}.\nBundle: {result.path}")
