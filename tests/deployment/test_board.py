"""What a bundle carries to a board runs there: on Python 3.6, with NumPy 1.13 and nothing else."""

import ast
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from migrate.deployment.board import PACKAGE, runtime_sources
from tests.runtime.handmade import classifier
from tests.validation import answers

PYTHON_36 = os.environ.get("TRT_MIGRATE_PYTHON36")


def test_the_runtime_is_the_packages_own_source_in_old_syntax(tmp_path):
    with zipfile.ZipFile(classifier(tmp_path / "bundle") / "runtime.zip") as archive:
        for path in runtime_sources():
            assert archive.read(path.relative_to(PACKAGE.parent).as_posix()) == path.read_bytes()
            ast.parse(path.read_text(), str(path), feature_version=(3, 6))


def test_without_its_runtime_the_checker_says_so(tmp_path):
    (classifier(tmp_path / "bundle") / "runtime.zip").unlink()
    done = subprocess.run([sys.executable, tmp_path / "bundle/check.py"], capture_output=True, text=True)
    assert (done.returncode, "Copy the whole bundle" in done.stderr) == (2, True)


@pytest.mark.skipif(PYTHON_36 is None, reason="TRT_MIGRATE_PYTHON36 names no Python 3.6 with NumPy")
def test_python_36_reads_the_bundle_and_judges_alike(tmp_path):
    bundle = classifier(tmp_path / "bundle")
    for index, answer in enumerate([answers.right(), *map(answers.wrong, answers.FAULTS)]):
        np.savez(bundle / f"{index}.npz", **answer)
    program = f"""
import check, numpy as np
from migrate.bundle.folder import Bundle
from migrate.validation.compare import fault
bundle = Bundle.open(".")
a, b, c = bundle.samples()
criteria, right = bundle.report.criteria, dict(np.load("0.npz"))
assert not fault(criteria.compare("", b.outputs, b.outputs)) and fault(criteria.compare("", b.outputs, c.outputs))
criteria = criteria._replace(detections=list(right))
print([bool(fault(criteria.compare("", dict(np.load("%d.npz" % i)), right))) for i in range({index + 1})])
"""
    hidden = {"CUDA_VISIBLE_DEVICES": "", "LC_ALL": "C"}
    done = subprocess.run([PYTHON_36, "-c", program], cwd=bundle, capture_output=True, text=True, env=hidden)
    assert done.stdout.strip() == str([False] + [True] * index), done.stderr
    done = subprocess.run([PYTHON_36, "check.py"], cwd=bundle, capture_output=True, text=True, env=hidden)
    assert (done.returncode, "TensorRT is not installed" in done.stderr) == (3, True), done.stderr
