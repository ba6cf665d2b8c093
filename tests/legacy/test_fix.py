"""`scan --fix`, `--diff` and `--check`: what is written, and what must stay."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers import cli

HEAD = "import tensorrt as trt\n"
FIXED_HEAD = "from migrate.legacy import tensorrt as trt\nfrom migrate import legacy\n"
OLD = HEAD + "# caf\xe9\nbuilder.max_batch_size = 8  # at most\nx = builder.build_cuda_engine(\n\tnet)"
NEW = FIXED_HEAD + "# caf\xe9\nlegacy.configure(builder, batch=8)  # at most\nx = legacy.build_engine(builder,\n\tnet)"


def fixed(folder, name, text):
    (path := folder / name).write_text(text)
    assert cli("scan", path, "--fix").exit_code == 0
    assert cli("scan", path, "--diff").stdout == ""
    return path.read_text()


def found(folder, name, text, *flags):
    (path := folder / name).write_text(text)
    return json.loads(cli("scan", path, "--json", *flags).stdout)["findings"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "p = trt.UffParser(); n = builder.create_network()",
            "p = legacy.UffParser(); n = legacy.create_network(builder)",
        ),
        ("b = trt.Builder(log)\nb.fp16_mode = half", "b = trt.Builder(log)\nlegacy.configure(b, fp16=half)"),
        (
            "with b.create_builder_config() as c: c.max_workspace_size = 1 << 30",
            "with b.create_builder_config() as c: legacy.configure(c, workspace=1 << 30)",
        ),
        ("c.set_flag(trt.BuilderFlag.FP16)", "legacy.configure(c, fp16=True)"),
        ("e = builder.build_engine(n, config=c)", "e = legacy.build_engine(builder, n, config=c)"),
        ("f = 1 << (int)(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)", "f = legacy.explicit_batch()"),
        (
            "n = trt.volume(self.engine.get_binding_shape(i)) * self.engine.max_batch_size",
            "n = trt.volume(legacy.sample_shape(self.engine, i)) * legacy.largest_batch(self.engine)",
        ),
        (
            "c.set_binding_shape(0, s); c.get_binding_shape(1)",
            "legacy.set_input_shape(c, 0, s); legacy.tensor_shape(c, 1)",
        ),
        ("e.binding_is_input(index=e.num_bindings - 1)", "legacy.is_input(e, e.num_io_tensors - 1)"),
        ("a = engine.has_implicit_batch_dimension", "a = legacy.hides_batch(engine)"),
        ("context.execute(2, buffers)", "legacy.run(context, 2, buffers)"),
        ("c.execute_async(bindings=b, stream_handle=s)", "legacy.enqueue(c, bindings=b, stream_handle=s)"),
        ("old = trt.__version__[0] < '7'", "old = legacy.version()[0] < 7"),
        (
            "old = '7.1' > trt.__version__ or trt.__version__ < '8'",
            "old = (7, 1) > legacy.version() or legacy.version() < (8,)",
        ),
        ("old = trt.__version__[0] in ('5', '6')", "old = legacy.version()[0] in (5, 6)"),
        ("major = int(trt.__version__[0])", "major = legacy.version()[0]"),
    ],
)
def test_python_calls(tmp_path, old, new):
    assert fixed(tmp_path, "a.py", f"{HEAD}{old}\n") == f"{FIXED_HEAD}{new}\n"
    assert cli("scan", tmp_path, "--check").exit_code == 0


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import os, uff  # both\n", "import os  # both\nfrom migrate.legacy import uff\n"),
        (
            "try: import graphsurgeon as gs\nfinally: pass\n",
            "try: from migrate.legacy import graphsurgeon as gs\nfinally: pass\n",
        ),
        ("from uff import from_tensorflow\n", "from migrate.legacy.uff import from_tensorflow\n"),
        (
            "import uff\nimport pycuda.autoinit\nimport pycuda.driver as cuda\n",
            "from migrate.legacy import uff\nfrom migrate.legacy.pycuda import autoinit\n"
            "from migrate.legacy.pycuda import driver as cuda\n",
        ),
        (
            "import uff\nimport pycuda.autoinit\npycuda.autoinit.context\n",
            "from migrate.legacy import uff\nimport pycuda.autoinit\npycuda.autoinit.context\n",
        ),
        (
            '"""Doc."""\nlegacy = 1\nengine.binding_is_input(0)\n',
            '"""Doc."""\nfrom migrate import legacy as trt_legacy\nlegacy = 1\ntrt_legacy.is_input(engine, 0)\n',
        ),
        (
            "LIB = 'libflattenconcat.so'\nif old:\n  ctypes.CDLL(LIB)\nctypes.CDLL('mine.so')\n",
            "LIB = 'libflattenconcat.so'\nif old:\n"
            "  pass  # FlattenConcat needs no library now.\nctypes.CDLL('mine.so')\n",
        ),
    ],
)
def test_python_imports(tmp_path, old, new):
    assert fixed(tmp_path, "a.py", old) == new
    assert cli("scan", tmp_path, "--check").exit_code == 0


def test_what_only_looks_old_stays(tmp_path):
    own = (
        "self.max_batch_size = args.max_batch_size\nconfig.max_workspace_size = opts.fp16_mode\ncursor.execute(query)\n"
        "my_builder = Own()\nmy_builder.build_engine(a, b)\nmy_builder.fp16_mode = common.EXPLICIT_BATCH\n"
        "model.build_engine(a)\nprint('builder.fp16_mode = True', trt.__version__)\nn = builder.create_network(flags)\n"
    )
    assert found(tmp_path, "a.py", HEAD + own) == []
    assert fixed(tmp_path, "a.py", f"{HEAD}builder.fp16_mode = True\n{own}").endswith(own)


def test_bindings_of_several_profiles_are_left_to_the_user(tmp_path):
    text = HEAD + "each = engine.num_bindings // engine.num_optimization_profiles\n"
    assert "engine.num_bindings //" in fixed(tmp_path, "a.py", text)
    assert cli("scan", tmp_path, "--fix", "--check").exit_code == 1


def test_only_the_files_that_work_with_a_rewritten_one_get_its_imports(tmp_path):
    files = {"net.py": OLD, "mid.py": "import net\n", "app.py": "import pycuda.autoinit\nfrom mid import run\n"}
    for name, text in {**files, "apart.py": "import pycuda.autoinit\n" + HEAD}.items():
        (tmp_path / name).write_text(text)
    changed = json.loads(cli("scan", tmp_path, "--fix", "--json").stdout)["changed"]
    assert [Path(name).name for name in changed] == ["app.py", "net.py"]


CONVERT = "trt-migrate convert"
TYPED = "--stronglyTyped --noTF32"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("convert-to-uff a.pb -O y", "trt-migrate convert-to-uff a.pb -O y"),
        ("cd m && python3 $UFF/bin/convert_to_uff.py \\\n a.pb", "cd m && trt-migrate convert-to-uff \\\n a.pb"),
        ('python "$D/convert_to_uff.py" a.pb', "trt-migrate convert-to-uff a.pb"),
        (
            "trtexec --onnx=m.onnx --explicitBatch --workspace=64 --buildOnly --fp16 | tee --output=log",
            "trtexec --onnx=m.onnx --memPoolSize=workspace:64M --skipInference --fp16 | tee --output=log",
        ),
        (
            '  /opt/trtexec --uff="my m.uff" --uffInput=in,3,$H,8 \\\n'
            "    --output=a,b --maxBatch=4 --fp16 --saveEngine=e # x",
            f'  {CONVERT} "my m.uff" -o "my m-trt" --no-build --input in=1x3x${{H}}x8..4x3x${{H}}x8'
            f' --output a --output b --precision fp16\n  /opt/trtexec --onnx="my m-trt"/model.onnx {TYPED}'
            f" --minShapes=in:1x3x${{H}}x8"
            " --optShapes=in:4x3x${H}x8 --maxShapes=in:4x3x${H}x8 --saveEngine=e # x",
        ),
        (
            "RUN trtexec --uff=m.uff --uffInput=in,1,2,3 --output=y",
            f"RUN {CONVERT} m.uff -o m-trt --no-build --input in=1x1x2x3 --output y"
            f" && trtexec --onnx=m-trt/model.onnx {TYPED}",
        ),
        (
            "convert-to-uff m.pb\ntrtexec --uff=m.uff --uffInput=in,1,2,3 --output=y",
            f"trt-migrate convert-to-uff m.pb\ntrtexec --onnx=m-trt/model.onnx {TYPED}",
        ),
    ],
)
def test_shell_lines(tmp_path, old, new):
    assert fixed(tmp_path, "a.sh", f"{old}\n") == f"{new}\n"
    assert cli("scan", tmp_path, "--check", "--target", "10").exit_code == 0


@pytest.mark.parametrize(
    "line",
    [
        "# convert-to-uff a.pb; trtexec --workspace=1",
        "echo 'first; convert-to-uff a.pb; trtexec --workspace=1'",
        "which convert-to-uff",
        "trtexec --uff=m.uff --uffInput=in,1,2,3 --output=y --int8 --calib=c",
        "trtexec --uff=m.uff --uffInput=in,1,2,3 --output=y $MORE",
        "trtexec --uff=m.uff '--uffInput=in,1,2,3' --output=y",
        "trtexec --uff=m.uff --uffInput='a;b,1,2,3' --output=y",
        "test -f e || trtexec --uff=m.uff --uffInput=in,1,2,3 --output=y",
    ],
)
def test_shell_lines_that_stay(tmp_path, line):
    assert fixed(tmp_path, "a.sh", f"{line}\n") == f"{line}\n"


NVINFER = """[property]
#uff-file=old.uff
uff-file=my model.uff
uff-input-dims=3;300;300;0
uff-input-blob-name=Input
output-blob-names=MarkOutput_0
batch-size=2
network-mode=2
"""


def test_a_deepstream_config(tmp_path):
    command = f"{CONVERT} 'my model.uff' -o 'my model-trt' --no-build --input Input=1x3x300x300..2x3x300x300"
    assert fixed(tmp_path, "infer.txt", NVINFER) == (
        f"[property]\n#uff-file=old.uff\n# Make it in this folder: {command} --output MarkOutput_0 --precision fp16\n"
        "onnx-file=my model-trt/model.onnx\ninfer-dims=3;300;300\nbatch-size=2\nnetwork-mode=2\n"
    )
    assert cli("scan", tmp_path, "--check").exit_code == 0
    for stays in (NVINFER + "tlt-encoded-model=m.etlt\n", NVINFER.replace("mode=2", "mode=1")):
        assert fixed(tmp_path, "infer.txt", stays) == stays


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
def test_python_keeps_its_encoding_line_ends_and_mode(tmp_path, encoding, newline):
    cookie = "# coding: latin-1\n" * (encoding == "latin-1")
    (path := tmp_path / "a.py").write_text(cookie + OLD, encoding, newline=newline)
    path.chmod(0o751)
    cli("scan", tmp_path, "--fix")
    assert path.read_bytes() == (cookie + NEW).replace("\n", newline).encode(encoding)
    assert (path.stat().st_mode & 0o777, os.listdir(tmp_path)) == (0o751, ["a.py"])


@pytest.mark.parametrize(("encoding", "mark"), [("utf-8", "\ufeff"), ("cp1252", ""), ("utf-16-be", "\ufeff")])
@pytest.mark.parametrize("name", ["a.sh", "infer.txt"])
def test_other_files_keep_their_encoding_and_line_ends(tmp_path, name, encoding, mark):
    text = (NVINFER if name == "infer.txt" else "trtexec --uff=m.uff \\\n --uffInput=x,1,2,3\n") + "# caf\xe9 \u20ac\n"
    expected = fixed(tmp_path, name, text)
    (tmp_path / name).write_text(mark + text, encoding, newline="\r\n")
    cli("scan", tmp_path, "--fix")
    assert (tmp_path / name).read_bytes() == (mark + expected).replace("\n", "\r\n").encode(encoding) != text.encode()


@pytest.mark.skipif(not shutil.which("patch"), reason="patch is not installed")
def test_the_diff_changes_nothing_and_is_the_fix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.py").write_text(OLD)
    run = cli("scan", ".", "--fix", "--diff", "--check")
    assert (run.exit_code, Path("a.py").read_text()) == (1, OLD)
    subprocess.run(["patch", "-sp0"], input=run.stdout_bytes, check=True)
    assert Path("a.py").read_text() == NEW


def test_files_that_cannot_be_rewritten_are_named_and_stay(tmp_path):
    (root := tmp_path / "project").mkdir()
    texts = {root / "two.py": "print 'x'\n" + OLD, root / "locked.py": OLD, tmp_path / "outside.py": OLD}
    for path, text in texts.items():
        path.write_text(text)
    (root / "locked.py").chmod(0o444)
    (root / "link.py").symlink_to(tmp_path / "outside.py")
    run = cli("scan", root, "--fix", "--check")
    assert run.exit_code == 1
    assert all(cause in run.stderr for cause in ("not Python 3", "read-only", "is a link"))
    assert {path: path.read_text() for path in texts} == texts


def test_a_failed_write_leaves_the_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.py").write_text(OLD)
    monkeypatch.setattr(os, "fsync", full)
    run = cli("scan", tmp_path, "--fix")
    assert (run.exit_code, (tmp_path / "a.py").read_text(), os.listdir(tmp_path)) == (2, OLD, ["a.py"])
    assert "No space left" in run.stderr


@pytest.mark.parametrize(
    ("name", "line", "gone_in"),
    [
        ("a.py", "plan = builder.build_serialized_network(n, c)\nf.write(plan.serialize())", "10"),
        ("a.py", "trt.create_inference_graph(g)", "10"),
        ("a.py", "network.add_convolution(x, 1, k, w)", "10"),
        ("a.py", "engine.get_profile_shape(0, 0)", "10"),
        ("a.py", "flag = trt.BuilderFlag.STRICT_TYPES", "10"),
        ("a.py", "layer.precision = trt.float32", "11"),
        ("a.cpp", "r->deserializeCudaEngine(p->data(), p->size(), nullptr);", "10"),
        ("a.cpp", "n->addRNNv2(*x, 1, 2, 3, op);", "10"),
        ("a.cpp", "n->addPlugin(&x, 1, p);", "8"),
        ("a.cpp", '#include "NvUtils.h"', "10"),
        ("a.cpp", "layer->setOutputType(0, t);", "11"),
    ],
)
def test_each_removal_has_its_version(tmp_path, name, line, gone_in):
    text = (HEAD if name == "a.py" else "#include <NvInfer.h>\n") + line
    assert [finding["gone_in"] for finding in found(tmp_path, name, text)] == [gone_in]
    assert bool(found(tmp_path, name, text, "--target", "jetpack-6.1")) == (gone_in != "11")


OLD_CPP = """#include <algorithm>
#include <memory>
#include <string>
#include "NvInfer.h"
#include "NvUffParser.h"
using namespace nvinfer1;
int infer(ILogger& logger, void** buffers, cudaStream_t stream, int batch) {
    IBuilder* builder = createInferBuilder(logger);
    IBuilderConfig* config = builder->createBuilderConfig();
    INetworkDefinition* network = builder->createNetworkV2(0U);
    nvuffparser::IUffParser* parser = nvuffparser::createUffParser();
    parser->registerInput("in", Dims3(1, 28, 28),
                          nvuffparser::UffInputOrder::kNCHW);
    parser->parse("lenet5.uff", *network, DataType::kFLOAT);
    config->setMaxWorkspaceSize(1 << 20);
    network->addPooling(*network->getInput(0), PoolingType::kMAX, DimsHW{2, 2});
    ICudaEngine* engine = builder->buildEngineWithConfig(*network, *config);
    IExecutionContext* context = engine->createExecutionContext();
    int index = engine->getBindingIndex("a, (b"), count = engine->getNbBindings();
    Dims dims = engine->getBindingDimensions(index);
    if (engine->bindingIsInput(count - 1)) return dims.d[0] * engine->getMaxBatchSize();
    engine->getProfileDimensions(0, 0, OptProfileSelector::kMAX);
    context->setOptimizationProfile(0);
    context->execute(batch, buffers);
    bool ok = context->enqueue(batch, buffers, stream, nullptr);
    context->destroy();
    nvuffparser::shutdownProtobufLibrary();
    return ok;
}
"""


def replaced_cpp(folder):
    lines = dict(enumerate(OLD_CPP.splitlines(), 1))
    for finding in found(folder, "old.cpp", OLD_CPP):
        lines[finding["line"]] = "\n".join(finding["lines"] or ())
    return "\n".join(lines.values())


def test_cpp_gets_lines_and_is_not_written(tmp_path):
    new = replaced_cpp(tmp_path)
    assert "bool ok = context->enqueueV3(stream);\ndelete context;" in new
    assert found(tmp_path, "new.cpp", new) == []
    assert fixed(tmp_path, "old.cpp", OLD_CPP) == OLD_CPP
    assert "    + delete context;" in cli("scan", tmp_path).stdout


@pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
def test_the_lines_for_cpp_compile(tmp_path):
    headers = Path(os.environ.get("TRT_MIGRATE_HEADERS", "")) / "NvInfer.h"
    if not headers.with_name("NvOnnxParser.h").is_file() or "kSTRONGLY_TYPED" not in headers.read_text():
        pytest.skip("it needs the headers of TensorRT 10 or later in TRT_MIGRATE_HEADERS")
    (tmp_path / "cuda_runtime_api.h").write_text("typedef struct S* cudaStream_t; typedef struct E* cudaEvent_t;")
    command = ["g++", "-fsyntax-only", "-w", "-I", headers.parent, "-I", tmp_path, "-xc++", "-"]
    subprocess.run(command, input=replaced_cpp(tmp_path).encode(), check=True)
