"""Decide whether a server may join its clients' requests into one batch."""

from __future__ import annotations

import importlib.util
from collections import defaultdict

import numpy as np

from migrate.bundle.folder import Bundle
from migrate.bundle.report import Report, profile_numbers
from migrate.errors import ConversionError
from migrate.system.processes import isolated
from migrate.validation.arrays import TOLERANCES, Tensors
from migrate.validation.compare import Criteria, fault
from migrate.validation.cpu import CpuSession


def largest_batch(report: Report) -> int:
    return max(spec.profile(index)[2][0] for spec in report.inputs for index in profile_numbers(report.inputs))


def obstacle(bundle: Bundle) -> str | None:
    """Say why requests must not be joined. An open first axis is not enough: it may be time, or be averaged over."""
    report = bundle.report
    if report.state:
        return "each sequence has its own state"
    for spec in report.inputs:
        if spec.shape[:1] != [-1]:
            return f"the first size of {spec.name!r} is fixed. To batch, convert with a range from 1 in --input"
    for spec in report.outputs:
        if spec.shape[:1] != [-1] or not spec.source:
            return f"{spec.name!r} has no row for each sample"
    if not _takes_every_batch(report):
        return f"the ranges do not take every batch from 1 to {largest_batch(report)}"
    if importlib.util.find_spec("onnxruntime") is None:
        return "it takes ONNX Runtime to show that samples do not affect each other:  pip install onnxruntime"
    try:
        return isolated("trying the model on batches", _dependence, bundle)
    except ConversionError as error:
        return f"nothing shows that samples do not affect each other. {error}"


def _takes_every_batch(report: Report) -> bool:
    taken = defaultdict(list)
    for index in profile_numbers(report.inputs):
        ends = [spec.profile(index)[::2] for spec in report.inputs]
        sizes = repr([(low[1:], high[1:]) for low, high in ends])
        taken[sizes].append((max(low[0] for low, _ in ends), min(high[0] for _, high in ends)))
    return all(
        any(low <= batch <= high for low, high in spans)
        for spans in taken.values()
        for batch in (1, *(high + 1 for _, high in spans))
        if batch <= largest_batch(report)
    )


def _dependence(bundle: Bundle) -> str | None:
    """Require that a row's result is the same among other rows, in another place, and alone."""
    session, criteria, is_shown = CpuSession(bundle.onnx_path), bundle.report.criteria, False
    strict = Criteria(TOLERANCES["fp32"], criteria.noise)
    for sample in bundle.samples():
        count, *others = {len(array) for array in sample.inputs.values()}
        if count < 2 or others:
            continue
        whole = session.run(sample.inputs)
        for name in (name for name, array in whole.items() if len(array) != count):
            return f"{name!r} has no row for each sample"
        for index in (0, count - 1):
            want = _rows(whole, [index])
            moved = _rows(session.run(_rows(sample.inputs, [index] * count)), [count - 1 - index])
            alone = session.run(_rows(sample.inputs, [index]))
            for found in (*strict.compare("onnx", moved, want), *criteria.compare("onnx", alone, want)):
                if not found.passed:
                    return f"a sample's {found.output!r} depends on the rest of its batch, or on its place there"
        is_shown = is_shown or bool(fault(strict.compare("onnx", _rows(whole, [0]), _rows(whole, [count - 1]))))
    return None if is_shown else "no stored batch has two different results. Convert with --data that has"


def _rows(arrays: Tensors, rows: list[int]) -> Tensors:
    return {name: np.take(array, rows, axis=0) for name, array in arrays.items()}
