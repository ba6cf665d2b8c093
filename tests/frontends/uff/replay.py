"""Run the graphs that `drawn.py` recorded in NVIDIA's UFF parser. It needs only NumPy and TensorRT 8.

    python -m tests.frontends.uff.replay FOLDER RESULTS [--seconds S] [--jobs N]

A graph that is one plugin is built from its fields, without the parser.
RESULTS gets NAME.json with the verdict and the bindings, and NAME.npz with the old engine's outputs, as they come.
A graph that has its NAME.json is not run again, so several processes share the work, and a run can be resumed.
"""

import argparse
import json
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from migrate.errors import ConversionError, MigrateError
from migrate.runtime import witness
from migrate.runtime.backends.installed import backend
from migrate.runtime.backends.uff import with_plugin_defaults
from migrate.runtime.runner import loaded
from migrate.validation.arrays import TOLERANCES
from migrate.validation.compare import Criteria

LONGEST_SECONDS = 120


def plugin_alone(plugin, feed, outputs):
    """Build one plugin without the parser, which cannot feed it every rank, nor make an explicit batch."""
    trt, logger = backend().trt, backend().logger
    trt.init_libnvinfer_plugins(logger, "")
    is_explicit, builder = plugin["op"] == "InstanceNormalization_TRT", trt.Builder(logger)
    network = builder.create_network(is_explicit << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    if not is_explicit:
        builder.max_batch_size = len(next(iter(feed.values())))
    arrays = {key: np.atleast_1d(value) for key, value in plugin["fields"].items()}
    arrays = {key: x.astype(np.float32 if x.dtype.kind == "f" else np.int32) for key, x in arrays.items()}
    kinds = {"f": trt.PluginFieldType.FLOAT32, "i": trt.PluginFieldType.INT32}
    fields = trt.PluginFieldCollection([trt.PluginField(key, x, kinds[x.dtype.kind]) for key, x in arrays.items()])
    creator = trt.get_plugin_registry().get_plugin_creator(plugin["op"], "1")
    if creator is None or (made := creator.create_plugin("plugin", fields)) is None:
        raise ConversionError(f"TensorRT cannot make {plugin['op']} with these fields.")
    inputs = [network.add_input(name, trt.float32, feed[name].shape[not is_explicit :]) for name in plugin["inputs"]]
    layer = network.add_plugin_v2(inputs, made)
    for port, name in enumerate(outputs):
        layer.get_output(port).name = name
        network.mark_output(layer.get_output(port))
    if (plan := builder.build_serialized_network(network, builder.create_builder_config())) is None:
        raise ConversionError(f"TensorRT cannot build {plugin['op']}.")
    return bytes(plan)


def replay(path, results):
    with np.load(path.with_suffix(".npz")) as stored:
        names = json.loads(str(stored["names"]))
        arrays = (stored[f"arr_{index}"] for index in range(len(stored) - 1))
        feed, want = ({name: next(arrays) for name in names[side]} for side in ("inputs", "outputs"))
    content = with_plugin_defaults(path.read_bytes())
    if names.get("plugin"):
        plan = plugin_alone(names["plugin"], feed, list(want))
    else:
        _, plan = witness.build(backend(), content, [feed], list(want), [names["order"]])
    with loaded(backend(), plan) as runner:
        old = witness.run(runner, feed)
        bindings = [spec[:3] for spec in witness.bindings(runner, list(runner.dtypes))]
    np.savez_compressed(results / f"{path.stem}.npz", *old.values())
    criteria = Criteria(TOLERANCES["fp32"], detections=list(want) if b"NMS_TRT" in content else ())
    failed = [c for c in witness.compare(criteria, old, want) if not c.passed]
    verdict = "agrees" if not failed else "reordered" if failed[0].note == witness.REORDERED else "differs"
    return {"verdict": verdict, "detail": "; ".join(c.describe() for c in failed), "bindings": bindings}


def work(folder, results):
    """Replay the graphs that no process has claimed. A claim says "unfinished" until its graph is done."""
    _builder = backend().trt.Builder(backend().logger)  # While one lives, the others need not load the kernels.
    for path in sorted(folder.glob("*.uff")):
        claim, start = results / f"{path.stem}.json", time.monotonic()
        try:
            with claim.open("x") as file:
                json.dump({"verdict": "unfinished"}, file)
        except FileExistsError:
            continue
        signal.alarm(LONGEST_SECONDS)
        try:
            found = replay(path, results)
        except MigrateError as error:
            found = {"verdict": "refused", "detail": " ".join(str(error).split())}
        claim.write_text(json.dumps({**found, "seconds": round(time.monotonic() - start, 1)}))
        print(path.stem, found["verdict"], found["detail"][:200], flush=True)
        if "cuda" in found["detail"].lower():  # After a fault in a kernel, nothing more runs in this process.
            sys.exit(1)


def supervise(folder, results, end):
    """Start a worker again after each crash, as long as that gets further."""
    command = [sys.executable, "-m", __spec__.name, folder, results, "--worker"]
    claimed = -1
    with suppress(subprocess.TimeoutExpired):
        while claimed < (claimed := len(list(results.glob("*.json")))):
            if not (status := subprocess.run(command, timeout=end - time.monotonic()).returncode):
                break
            print(f"A worker ended with the status {status}.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    if options.worker:
        return work(options.folder, options.results)
    end = time.monotonic() + options.seconds
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda _: supervise(options.folder, options.results, end), range(options.jobs)))
    print(dict(Counter(json.loads(path.read_text())["verdict"] for path in options.results.glob("*.json"))))


if __name__ == "__main__":
    main()
