#!/usr/bin/env python3
"""Build this bundle's engine with the TensorRT that is installed here, and validate it against the stored outputs.

    python3 check.py                        build, validate, and write target.engine if it matches
    python3 check.py --engine FILE          validate an engine that was built otherwise, such as by trtexec.sh

It needs Python 3.6, NumPy and TensorRT 8.2 or later, and nothing of trt-migrate.
Exit status: 0 the engine matches; 1 its values differ; 2 bad input; 3 cannot build or run.
"""

# Newer spellings do not run on Python 3.6.
# ruff: noqa: UP006, UP035, UP045, B905

import argparse
import ctypes
import importlib
import json
import os
import sys
import zipfile
from typing import Any, Dict, List, Optional, Sequence, Tuple

import numpy as np

Tensors = Dict[str, np.ndarray]
FORMAT_VERSION = 1
NOISE_FACTOR = 4
DIRT = (0xFF, 0x00, 0x7B, 0xC3)
OLD_WORKSPACE = 1 << 28
TYPES = {"FLOAT": "float32", "HALF": "float16"}


class CheckError(Exception):
    def __init__(self, status: int, *lines: str) -> None:
        super().__init__("\n  ".join(filter(None, lines)))
        self.status = status


# The rules of docs/validation.md.


def scale_of(want: np.ndarray) -> float:
    sizes = np.abs(want[np.isfinite(want)].astype(np.float64))
    if sizes.size and sizes.max() >= 1e4:  # A sentinel such as a mask's -1e9 would excuse any error.
        sizes = sizes[sizes <= 1e3 * max(float(np.percentile(sizes[sizes > 0], 10)), 1.0) ** 2]
    return float(sizes.max()) if sizes.size else 0.0


def errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    a, b = got.astype(np.float64), want.astype(np.float64)
    with np.errstate(all="ignore"):
        gap = np.where(np.isnan(a - b), np.inf, np.abs(a - b))
    if want.dtype.kind in "iu" and got.dtype.kind in "iu":
        return np.maximum(gap, got != want)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, gap)


def allowance(want: np.ndarray, tolerance: Dict[str, float]) -> np.ndarray:
    if want.dtype.kind != "f":
        return np.zeros(want.shape)
    sizes = np.where(np.isfinite(want), np.abs(want.astype(np.float64)), 0)
    return tolerance["rtol"] * sizes + max(tolerance["atol"] * scale_of(want), 1e-37)


def array_fault(got: np.ndarray, want: np.ndarray, tolerance: Dict[str, float], noise: Any) -> Optional[str]:
    if got.shape != want.shape or (got.dtype.kind == "f") != (want.dtype.kind == "f"):
        return f"it is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    gap, allowed = errors(got, want), allowance(want, tolerance)
    misses = np.count_nonzero(gap > allowed)
    if misses <= (0 if want.dtype.kind == "f" else int(tolerance["ties"] * want.size)):
        return None
    excess = np.maximum(gap - allowed, 0) / (scale_of(want) or 1.0)
    if noise and (
        misses <= np.ceil(NOISE_FACTOR * noise["share"] * want.size)
        and excess.max() <= NOISE_FACTOR * noise["largest"]
        and np.sqrt(np.mean(excess**2)) <= NOISE_FACTOR * noise["rms"]
    ):
        return None
    return f"{misses} of {want.size} values differ, by up to {gap.max():.3g}"


def row_allowance(want: np.ndarray, depth: int, tolerance: Dict[str, float]) -> np.ndarray:
    if want.ndim == depth + 1 and 4 < want.shape[-1] <= 8:
        return np.stack([row_allowance(column, depth, tolerance) for column in np.moveaxis(want, -1, 0)], -1)
    return np.minimum(allowance(want, tolerance), 0.49 if (want == np.round(want)).all() else np.inf)


def filled(rows: np.ndarray) -> int:
    """How many rows come before the padding."""
    if not len(rows):
        return 0
    differing = np.flatnonzero((rows != rows[-1]).any(axis=1))
    start = int(differing[-1]) + 1 if len(differing) else 0
    return start if len(rows) - start > 1 or np.mean(rows[-1] == 0) > 0.6 else len(rows)


def detection_faults(got: Tensors, want: Tensors, tolerance: Dict[str, float]) -> Dict[str, Optional[str]]:
    """Verdicts on the outputs that hold rows or their count. Neighbouring rows may change places."""
    boxes = [value for value in want.values() if value.ndim > 1 and value.shape[-1] == 4]
    lead = min(boxes, key=np.ndim) if boxes else max(want.values(), key=np.ndim)
    depth = max(lead.ndim - 1, 1)
    names = [name for name, value in want.items() if value.ndim and value.shape[:depth] == lead.shape[:depth]]

    def frame(array: np.ndarray) -> Tuple[Any, ...]:
        return array.ndim, array.shape[: depth - 1], array.shape[depth:]

    def table(arrays: List[np.ndarray]) -> np.ndarray:
        start = (int(np.prod(arrays[0].shape[: depth - 1])), arrays[0].shape[depth - 1])
        return np.concatenate([a.reshape((*start, int(np.prod(a.shape[depth:])))).astype(float) for a in arrays], 2)

    if len({got[name].shape[:depth] for name in names}) != 1 or any(frame(got[n]) != frame(want[n]) for n in names):
        return {}
    ours, theirs = table([got[name] for name in names]), table([want[name] for name in names])
    matched, total, drift, same_padding = 0, 0, 0, True
    for a, b, allowed in zip(ours, theirs, table([row_allowance(want[name], depth, tolerance) for name in names])):
        m, n = filled(a), filled(b)
        free = np.arange(len(a)) < m
        for row in range(n):
            gap = errors(a, np.broadcast_to(b[row], a.shape))
            fits = np.flatnonzero(free & (gap <= allowed[row]).all(axis=1))
            if len(fits):
                best = fits[np.argmin(gap[fits].sum(axis=1))]
                free[best] = False
                matched += int(tolerance["detections"] >= 0.05 or abs(best - row) <= max(3, n // 4))
        total, drift = total + max(m, n), max(drift, abs(m - n))
        if m < len(a) and n < len(b):
            same_padding &= bool((errors(a[-1], b[-1]) <= allowed[-1]).all())
        else:
            same_padding &= abs(len(a) - len(b)) <= min(tolerance["detections"] * len(b), drift)
    passed = same_padding and total - matched <= int(tolerance["detections"] * total)
    fault = None if passed else f"{matched} of {total} detections match"
    faults: Dict[str, Optional[str]] = dict.fromkeys(names, fault)
    for name, value in want.items():
        is_count = name not in names and value.shape == got[name].shape and value.size == len(theirs)
        if is_count and passed and (errors(got[name], value) <= drift).all():
            faults[name] = None
    return faults


def compare(got: Tensors, want: Tensors, criteria: Dict[str, Any]) -> List[str]:
    """One line for each output that fails."""
    if not set(want) <= set(got):
        return [f"{name}: the output is missing" for name in want if name not in got]
    got = dict(got)
    for name in want:
        if f"{name}_shape" in got and f"{name}_shape" not in want:
            got[name] = got[name][tuple(slice(max(int(size), 0)) for size in got[f"{name}_shape"])]
    tolerance, rows = criteria["tolerance"], {name: want[name] for name in criteria["detections"] if name in want}
    faults = detection_faults(got, rows, tolerance) if rows else {}
    for name in (name for name in want if name not in faults):
        faults[name] = array_fault(got[name], want[name], tolerance, criteria["noise"].get(name))
    return [f"{name}: {fault}" for name, fault in faults.items() if fault]


# CUDA and TensorRT.


class Cuda:
    """The driver's own library, which every machine with TensorRT has."""

    def __init__(self) -> None:
        try:
            self.library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise CheckError(3, "there is no NVIDIA driver here.", "Run this on the machine with the GPU.") from None
        device, context, name = ctypes.c_int(), ctypes.c_void_p(), ctypes.create_string_buffer(128)
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(device), 0)
        self.call("cuDeviceGetName", name, 128, device)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("cuCtxSetCurrent", context)
        self.name = name.value.decode()

    def call(self, function: str, *arguments: Any) -> None:
        status = getattr(self.library, function)(*arguments)
        if status:
            raise CheckError(3, f"CUDA failed in {function} with error {status}.", "Memory is full." * (status == 2))

    def upload(self, array: np.ndarray, address: int = 0) -> int:
        pointer, size = ctypes.c_uint64(address), ctypes.c_size_t(array.nbytes)
        if not address:
            self.call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(max(array.nbytes, 1)))
        self.call("cuMemcpyHtoD_v2", pointer, ctypes.c_void_p(array.ctypes.data), size)
        self.call("cuCtxSynchronize")
        return pointer.value

    def download(self, array: np.ndarray, address: int) -> None:
        size = ctypes.c_size_t(array.nbytes)
        self.call("cuMemcpyDtoH_v2", ctypes.c_void_p(array.ctypes.data), ctypes.c_uint64(address), size)

    def free(self, address: int) -> None:
        self.call("cuMemFree_v2", ctypes.c_uint64(address))


def import_tensorrt(report: Dict[str, Any]) -> Any:
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            module = importlib.import_module(name)
        except ImportError:
            continue
        if name == "tensorrt_rtx" and report["precision"] != "tf32":
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # It ignores its own TF32 flag.
        if hasattr(module, "Builder"):
            return module
    raise CheckError(3, "this Python has no TensorRT.", "On a Jetson:  sudo apt install python3-libnvinfer")


def build(trt: Any, logger: Any, path: str, report: Dict[str, Any], marked: Sequence[str] = ()) -> bytes:
    """`marked` names inner tensors that become outputs too."""
    builder, kinds = trt.Builder(logger), trt.NetworkDefinitionCreationFlag
    is_typed = hasattr(kinds, "STRONGLY_TYPED")
    network = builder.create_network(1 << int(kinds.STRONGLY_TYPED if is_typed else kinds.EXPLICIT_BATCH))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(path):
        complaints = [str(parser.get_error(index)) for index in range(parser.num_errors)]
        advice = f"The model was made for TensorRT {report['target']}. Convert it again with this one as --target."
        raise CheckError(3, f"TensorRT {trt.__version__} does not accept the model.", *complaints[:5], advice)
    for layer in map(network.get_layer, range(network.num_layers if marked else 0)):
        for tensor in map(layer.get_output, range(layer.num_outputs)):
            if tensor is not None and tensor.name in marked and not tensor.is_network_output:
                network.mark_output(tensor)
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for spec in (spec for spec in report["inputs"] if -1 in spec["shape"]):
        profile.set_shape(spec["name"], spec["min_shape"], spec["opt_shape"], spec["max_shape"])
    config.add_optimization_profile(profile)
    if not hasattr(config, "set_memory_pool_limit"):
        config.max_workspace_size = report["workspace"] or OLD_WORKSPACE
    elif report["workspace"]:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, report["workspace"])
    if report["precision"] != "tf32":
        config.clear_flag(trt.BuilderFlag.TF32)
    for flag in () if is_typed else {"fp16": ["FP16"], "int8": ["INT8", "FP16"]}.get(report["precision"], ()):
        config.set_flag(getattr(trt.BuilderFlag, flag))
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise CheckError(
            3, f"TensorRT {trt.__version__} cannot build the engine: see above.", "Try a larger --workspace."
        )
    return bytes(plan)


class Engine:
    """Through named tensors where TensorRT has them, and before 8.5 through numbered bindings."""

    def __init__(self, trt: Any, logger: Any, cuda: Cuda, plan: bytes) -> None:
        self.cuda, self.runtime = cuda, trt.Runtime(logger)
        self.engine = engine = self.runtime.deserialize_cuda_engine(plan)
        self.context: Any = engine.create_execution_context() if engine else None
        if self.context is None:
            raise CheckError(3, "the engine does not load here.", "It loads only in the TensorRT that built it.")
        self.named = hasattr(engine, "num_io_tensors")
        if self.named:
            self.names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
            self.inputs = [name for name in self.names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
            self.on_host = [name for name in self.names if engine.get_tensor_location(name) == trt.TensorLocation.HOST]
            kinds = [engine.get_tensor_dtype(name) for name in self.names]
        else:
            self.names = [engine.get_binding_name(index) for index in range(engine.num_bindings)]
            self.inputs = [name for index, name in enumerate(self.names) if engine.binding_is_input(index)]
            self.on_host = []
            kinds = [engine.get_binding_dtype(index) for index in range(engine.num_bindings)]
        self.types = {name: TYPES.get(kind.name, kind.name.lower()) for name, kind in zip(self.names, kinds)}

    def shapes(self, feed: Tensors) -> List[Tuple[int, ...]]:
        context = self.context
        keys: Dict[str, Any] = {name: name if self.named else index for index, name in enumerate(self.names)}
        get_shape = context.get_tensor_shape if self.named else context.get_binding_shape
        set_shape = context.set_input_shape if self.named else context.set_binding_shape
        for name in self.inputs:
            if name not in feed:
                raise CheckError(2, f"the engine takes {name!r}, which the bundle lacks.", "Build it from model.onnx.")
            if tuple(get_shape(keys[name])) != feed[name].shape and not set_shape(keys[name], feed[name].shape):
                raise CheckError(2, f"the engine does not take {name!r} as {list(feed[name].shape)}.")
        return [tuple(get_shape(keys[name])) for name in self.names]

    def run(self, feed: Tensors, runs: int) -> List[Tensors]:
        """The distinct results of several runs on dirty buffers."""
        arrays = {name: np.zeros(shape, self.types[name]) for name, shape in zip(self.names, self.shapes(feed))}
        for name in self.inputs:
            arrays[name][...] = feed[name]
        places = {n: a.ctypes.data if n in self.on_host else self.cuda.upload(a) for n, a in arrays.items()}
        outputs = [name for name in self.names if name not in self.inputs]
        results: Dict[bytes, Tensors] = {}
        for run in range(runs):
            for name in outputs:
                arrays[name].reshape(-1).view(np.uint8)[...] = DIRT[run % len(DIRT)]
                if name not in self.on_host:
                    self.cuda.upload(arrays[name], places[name])
            if not self.context.execute_v2([places[name] for name in self.names]):
                raise CheckError(3, "the engine failed to run: see above.")
            for name in (name for name in outputs if name not in self.on_host):
                self.cuda.download(arrays[name], places[name])
            key = b"".join(arrays[name].tobytes() for name in outputs)
            results.setdefault(key, {name: arrays[name].copy() for name in outputs})
        for name in (name for name in self.names if name not in self.on_host):
            self.cuda.free(places[name])
        return list(results.values())


# The bundle.


def read_bundle(folder: str) -> Tuple[Dict[str, Any], List[Dict[str, Tensors]]]:
    try:
        with open(os.path.join(folder, "report.json"), encoding="utf-8-sig") as file:
            report = json.load(file)
        if report["format_version"] > FORMAT_VERSION:
            raise CheckError(2, f"{folder} is newer than this checker.", "Use the check.py that came with it.")
        if report["status"] in ("failed", "mismatch") or not report["samples"]:
            raise CheckError(2, f"{folder} holds nothing to validate against.", report["verdict"])
        samples = []
        for name in report["samples"]:
            with np.load(os.path.join(folder, name), allow_pickle=False) as stored:
                sample: Dict[str, Tensors] = {"in": {}, "out": {}, "probe": {}}
                for key in stored.files:
                    sample[key.partition(":")[0]][key.partition(":")[2]] = stored[key]
            if not sample["out"]:
                raise ValueError(f"{name} holds no outputs")
            samples.append(sample)
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise CheckError(2, f"{folder} is not a whole bundle: {error}.", "Copy the whole folder again.") from None
    return report, samples


def check(options: argparse.Namespace) -> str:
    report, samples = read_bundle(options.bundle)
    report["workspace"] = options.workspace << 20 if options.workspace else report["workspace"]
    trt, model = import_tensorrt(report), os.path.join(options.bundle, "model.onnx")
    for path in (options.engine or model, *options.plugin):
        if not os.path.isfile(path):
            raise CheckError(2, f"{path} does not exist.", "Check the path.")
    outputs = [sample["out"] for sample in samples]
    if (
        options.engine
        and report["probes"]
        and not any(compare(other, outputs[0], report["criteria"]) for other in outputs)
    ):
        raise CheckError(2, "the outputs are the same for every sample, so they prove nothing.", "Leave out --engine.")
    cuda, logger = Cuda(), trt.Logger(trt.Logger.ERROR)
    for path in options.plugin:
        ctypes.CDLL(os.path.abspath(path), ctypes.RTLD_GLOBAL)
    if trt.__name__ == "tensorrt":
        trt.init_libnvinfer_plugins(logger, "")  # Before 8.6, instance norm is a plugin.

    def faults(plan: bytes, side: str, runs: int) -> List[str]:
        engine = Engine(trt, logger, cuda, plan)
        results = ((got, sample[side]) for sample in samples for got in engine.run(sample["in"], runs))
        return [line for got, want in results for line in compare(got, want, report["criteria"])]

    if options.engine:
        with open(options.engine, "rb") as file:
            plan = file.read()
    else:
        print(f"Building with TensorRT {trt.__version__}. On a small board this takes minutes.", file=sys.stderr)
        plan = build(trt, logger, model, report)
    found = faults(plan, "out", options.runs)
    if report["probes"] and options.engine:
        print(
            "Warning: the outputs alone say little, and this engine does not show the tensors before them.",
            file=sys.stderr,
        )
    elif report["probes"]:
        found += faults(build(trt, logger, model, report, report["probes"]), "probe", 1)
    if found:
        advice = "Do not use this engine." if report["precision"] == "fp32" else "Convert again with --precision fp32."
        raise CheckError(1, f"the engine's values differ from those of {report['reference']}.", *found[:10], advice)
    verdict = f"Engine matches {report['reference']} on the {cuda.name} with TensorRT {trt.__version__}"
    verdict += f" ({len(samples)} samples, {options.runs} runs each)."
    if options.engine:
        return verdict
    path = os.path.join(options.bundle, "target.engine")
    with open(path + ".partial", "wb") as partial:
        partial.write(plan)
    os.replace(path + ".partial", path)
    return f"{verdict}\nEngine: {path}"


def main(arguments: Optional[Sequence[str]] = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", nargs="?", default=os.path.dirname(os.path.abspath(__file__)), help="default: here")
    parser.add_argument("--engine", metavar="FILE", help="validate this engine instead of building one")
    parser.add_argument("--runs", type=int, default=20, help="runs on each sample (default: 20)")
    parser.add_argument("--workspace", type=int, metavar="MIB", help="the most scratch memory that the engine may use")
    parser.add_argument("--plugin", action="append", default=[], metavar="LIBRARY", help="a plugin library to load")
    options = parser.parse_args(arguments)
    if options.runs < 1 or (options.workspace or 0) < 0:
        parser.error("--runs and --workspace must be at least 1")
    try:
        print(check(options))
    except (CheckError, OSError) as error:
        print(f"Error: {error}".encode("ascii", "backslashreplace").decode(), file=sys.stderr)
        return error.status if isinstance(error, CheckError) else 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
