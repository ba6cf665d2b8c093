"""What each part may import. A target machine has neither TensorFlow nor onnx."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import migrate

ROOT = Path(migrate.__file__).parents[1]
TENSORFLOW = ("tensorflow", "tf2onnx", "keras", "tf_keras")
ONNX = ("onnx", "onnx_graphsurgeon", "rewrites")
TENSORRT = ("tensorrt", "tensorrt_rtx", "cuda")


def imported(path):
    """Every package that a file imports, inside its functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from (module.partition(".")[0] for module in modules)


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        ("rewrites/**/*.py", ("migrate", *TENSORFLOW, *TENSORRT)),
        ("migrate/target/**/*.py", (*TENSORFLOW, *ONNX)),
        ("migrate/bundle.py", (*TENSORFLOW, *ONNX)),
        ("migrate/compare.py", (*TENSORFLOW, *ONNX)),
    ],
)
def test_no_file_imports_across_a_boundary(files, forbidden):
    paths = list(ROOT.glob(files))
    assert paths
    assert not [(path.name, name) for path in paths for name in imported(path) if name in forbidden]


def run_without(blocked, code, folder):
    """Indirect imports show only in a process where those packages cannot be imported."""
    program = f"import sys\nsys.modules.update(dict.fromkeys({blocked!r}))\n{code}"
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=folder, env=environment)


def every_module(package):
    return (
        f"import importlib, pkgutil, {package}\n"
        f"for found in pkgutil.walk_packages({package}.__path__, '{package}.', onerror=sys.exit):\n"
        "    importlib.import_module(found.name)\n"
    )


def test_rewrites_stands_alone(tmp_path):
    done = run_without(("migrate", *TENSORFLOW, *TENSORRT), every_module("rewrites"), tmp_path)
    assert done.returncode == 0, done.stderr


def test_help_imports_nothing_heavy(tmp_path):
    code = (
        "from migrate.cli import main\n"
        "for name in ['', *main.commands]:\n"
        "    main.main([*name.split(), '--help'], standalone_mode=False)"
    )
    done = run_without((*TENSORFLOW, *ONNX, *TENSORRT, "onnxruntime", "numpy"), code, tmp_path)
    assert done.returncode == 0, done.stderr
    assert "--io-layout" in done.stdout


def test_a_target_builds_without_the_converter(tmp_path):
    shutil.copytree(Path(__file__).parent / "bundle_v1", tmp_path / "bundle")
    (tmp_path / "model.pb").write_bytes(b"\n\x06\n\x01x\x12\x01y")
    code = every_module("migrate.target") + (
        "from migrate.cli import main\n"
        "main.main(['build', 'bundle', '--runs', '2'], standalone_mode=False)\n"
        "main.main(['doctor'], standalone_mode=False)\n"
        "main.main(['convert', 'model.pb'])"
    )
    done = run_without((*TENSORFLOW, *ONNX, "onnxruntime", "scipy", "PIL"), code, tmp_path)
    assert (tmp_path / "bundle" / "model.engine").is_file(), done.stderr
    assert "convert: no" in done.stdout
    assert "build: yes" in done.stdout
    assert done.returncode == 3
    assert "converting needs tensorflow" in done.stderr
