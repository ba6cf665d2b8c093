#!/usr/bin/env python3
"""Build this folder's engines with the TensorRT that is installed here. Each is kept only if it matches its samples.

Run it where the engines will run: on that kind of GPU, and in that container. It needs Python 3.6 and NumPy.
Where TensorRT 10 or later has no Python bindings, as in Triton's image, pip fetches them into a temporary folder.
Exit status: 0 every engine matches; 1 the values of one differ; 2 bad input; 3 cannot build or run.
"""

import argparse
import ctypes
import ctypes.util
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Dict, List

HERE = Path(__file__).resolve().parent
CHOICE = "TRT_MIGRATE_LIBRARY"
PASSED_ON = {"--plugin": "LIBRARY", "--workspace": "MIB", "--runs": "N", "--rtol": "SHARE", "--atol": "SHARE"}


def bindings_package() -> str:
    """Name the wheel with the bindings for the system's libnvinfer. It holds no TensorRT of its own."""
    nvinfer, cudart = (ctypes.CDLL(ctypes.util.find_library(name) or f"lib{name}.so") for name in ("nvinfer", "cudart"))
    number, cuda = nvinfer.getInferLibVersion(), ctypes.c_int()
    cudart.cudaRuntimeGetVersion(ctypes.byref(cuda))
    if number < 100000:
        raise OSError("this TensorRT is older than 10")
    return f"tensorrt-cu{cuda.value // 1000}-bindings=={number // 10000}.{number // 100 % 100}.{number % 100}.*"


def environment(scratch: str) -> Dict[str, str]:
    """Choose classic TensorRT: no program here loads an engine of TensorRT-RTX."""
    found = importlib.util.find_spec("tensorrt")
    if CHOICE in os.environ or (found is not None and found.origin not in (None, "namespace")):
        return {CHOICE: "tensorrt", **os.environ}
    package = bindings_package()
    print(f"Fetching {package}", flush=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", scratch, package], check=True
    )
    paths = os.pathsep.join(filter(None, [scratch, os.environ.get("PYTHONPATH")]))
    return {**os.environ, CHOICE: "tensorrt_bindings", "PYTHONPATH": paths}


def build(name: str, engine: Dict[str, str], flags: List[str], variables: Dict[str, str]) -> int:
    print(f"Model {name}", flush=True)
    bundle = HERE / engine["bundle"]
    status = subprocess.run([sys.executable, str(bundle / "check.py"), *flags], env=variables).returncode
    if status == 0:
        (bundle / "target.engine").replace(HERE / engine["file"])
        print(f"Moved to {engine['file']}", flush=True)
    return status if status in (0, 1, 2) else 3


def main() -> int:
    engines = json.loads((HERE / "deployment.json").read_text(encoding="utf-8"))["engines"]
    present = [name for name in sorted(engines) if (HERE / engines[name]["bundle"]).is_dir()]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", choices=present, metavar="MODEL", help="build just this model")
    for flag, value in PASSED_ON.items():
        parser.add_argument(flag, action="append", default=[], metavar=value, help="as for a bundle's check.py")
    options = vars(parser.parse_args())
    if not present:
        parser.error("no model's bundle is here. Copy the whole folder")
    flags = [f"{flag}={value}" for flag in PASSED_ON for value in options[flag[2:]]]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            variables = environment(scratch)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"Error: Python has no `tensorrt` here, and none can be fetched: {error}", file=sys.stderr)
            print(
                "  Install the bindings of this TensorRT. On a Jetson:  sudo apt install python3-libnvinfer",
                file=sys.stderr,
            )
            return 3
        statuses = {name: build(name, engines[name], flags, variables) for name in options["only"] or present}
    if any(statuses.values()):
        print("Error: no new engine for " + ", ".join(name for name in statuses if statuses[name]), file=sys.stderr)
    return min(filter(None, statuses.values()), default=0)


if __name__ == "__main__":
    sys.exit(main())
