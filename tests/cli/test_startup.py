"""Commands start without the packages that they do not need. A target machine has neither TensorFlow nor onnx."""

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
TENSORRT = ("tensorrt", "tensorrt_rtx")


def run_without(blocked, code, folder, python=sys.executable):
    program = f"import sys\nsys.modules.update(dict.fromkeys({blocked!r}))\n{code}"
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run([python, "-c", program], capture_output=True, text=True, cwd=folder, env=environment)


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


@pytest.mark.skipif("TRT_MIGRATE_PYTHON310" not in os.environ, reason="TRT_MIGRATE_PYTHON310 names no Python 3.10")
def test_the_targets_commands_run_on_python_3_10(tmp_path):
    shutil.copytree(ROOT / "tests/bundle/bundle_v1", tmp_path / "bundle")
    (tmp_path / "old.py").write_text("import uff\nimport tensorrt as trt\nparser = trt.UffParser()\n")
    (tmp_path / "old.sh").write_text('trtexec --onnx="my model.onnx" --workspace=64\n')
    (tmp_path / "old.cpp").write_text("#include <NvInfer.h>\nauto e = r->deserializeCudaEngine(plan, size, nullptr);\n")
    code = (
        "import contextlib, importlib, pkgutil, migrate\n"
        "for module in pkgutil.walk_packages(migrate.__path__, 'migrate.', lambda _: None):\n"
        "    with contextlib.suppress(ModuleNotFoundError, migrate.ConversionError):\n"
        "        module.name.endswith('__main__') or importlib.import_module(module.name)\n"
        "from migrate.cli import main\n"
        "for line in ('scan . --fix', 'deploy bundle --to triton -o t', 'deploy bundle --to cpp -o c'):\n"
        "    main.main(line.split(), standalone_mode=False)"
    )
    done = run_without((), code, tmp_path, os.environ["TRT_MIGRATE_PYTHON310"])
    assert done.returncode == 0, done.stderr
    assert "legacy.UffParser()" in (tmp_path / "old.py").read_text()
    assert "--memPoolSize=workspace:64M" in (tmp_path / "old.sh").read_text()
    assert "drop the third argument" in done.stdout
    assert (tmp_path / "c/CMakeLists.txt").is_file()


def test_the_tests_for_a_gpu_load_without_tensorflow(tmp_path):
    files = [str(path) for path in ROOT.glob("tests/**/test_on_gpu.py")]
    arguments = ["--collect-only", "-m", "gpu", "-p", "no:cacheprovider", str(ROOT / "tests/runtime"), *files]
    done = run_without(TENSORFLOW, f"import pytest\nsys.exit(pytest.main({arguments!r}))", tmp_path)
    assert done.returncode == 0, done.stdout
