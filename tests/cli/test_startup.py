"""Commands start without the packages that they do not need. A target machine has neither TensorFlow nor onnx."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import migrate

ROOT = Path(migrate.__file__).parents[1]
TENSORFLOW = ("tensorflow", "tf2onnx", "keras", "tf_keras")
ONNX = ("onnx", "onnx_graphsurgeon", "rewrites")
TENSORRT = ("tensorrt", "tensorrt_rtx")


def run_without(blocked, code, folder):
    program = f"import sys\nsys.modules.update(dict.fromkeys({blocked!r}))\n{code}"
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=folder, env=environment)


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
    shutil.copytree(ROOT / "tests/bundle/bundle_v1", tmp_path / "bundle")
    (tmp_path / "model.pb").write_bytes(b"\n\x06\n\x01x\x12\x01y")
    code = (
        "from migrate.cli import main\n"
        "main.main(['build', 'bundle', '--runs', '2'], standalone_mode=False)\n"
        "main.main(['doctor'], standalone_mode=False)\n"
        "main.main(['convert', 'model.pb'])"
    )
    done = run_without((*TENSORFLOW, *ONNX, "onnxruntime", "scipy"), code, tmp_path)
    assert (tmp_path / "bundle" / "model.engine").is_file(), done.stderr
    assert "convert: no" in done.stdout
    assert "build: yes" in done.stdout
    assert done.returncode == 3
    assert "converting needs tensorflow" in done.stderr


def test_the_tests_for_a_gpu_load_without_tensorflow(tmp_path):
    files = [str(path) for path in ROOT.glob("tests/**/test_on_gpu.py")]
    arguments = ["--collect-only", "-m", "gpu", "-p", "no:cacheprovider", str(ROOT / "tests/runtime"), *files]
    done = run_without(TENSORFLOW, f"import pytest\nsys.exit(pytest.main({arguments!r}))", tmp_path)
    assert done.returncode == 0, done.stdout
