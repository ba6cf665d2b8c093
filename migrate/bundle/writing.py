"""Write a bundle's arrays and its report."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from migrate.bundle.folder import PAGE, PREFIXES, REPORT, Bundle
from migrate.validation.arrays import Tensors
from migrate.validation.compare import Sample


def write_arrays(path: Path, arrays: Tensors) -> None:
    """Write an .npz file. `np.savez` takes no array that is called "file"."""
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value, allow_pickle=False)


def write_samples(folder: Path, samples: Sequence[Sample], subfolder: str = "samples") -> list[str]:
    """Write one file for each sample, and return their names."""
    names = [f"{subfolder}/{index:03}.npz" for index in range(len(samples))]
    for name, sample in zip(names, samples, strict=True):
        sides = zip(PREFIXES, sample, strict=True)
        write_arrays(folder / name, {prefix + key: value for prefix, side in sides for key, value in side.items()})
    return names


def write_report(bundle: Bundle, page: str) -> None:
    for name, text in ((REPORT, bundle.report.to_json()), (PAGE, page)):
        (bundle.path / name).unlink(missing_ok=True)  # It may be a link to the file of the bundle being replaced.
        (bundle.path / name).write_text(text, encoding="utf-8", errors="backslashreplace")
