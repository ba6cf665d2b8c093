"""A manifest means the same however it was saved, or the message gives the line and the cause."""

import pytest

import migrate
from migrate.zoo import plan
from tests.zoo.models import zoo_of

CSV = "model,name,inputs,outputs,timeout\ndefaults,,,,10m\nété/my net.pb,a,x:0=1x3x8,y z,\nb.pb,b,,,90\n"
YAML = """version: 1
defaults: {timeout: 10m}
models:
  - {model: été/my net.pb, name: a, inputs: {"x:0": [1, 3, 8]}, outputs: [y, z]}
  - {model: b.pb, name: b, timeout: 90}
"""
TOML = """[defaults]
timeout = "10m"
[[models]]
model = "été/my net.pb"
name = "a"
inputs = { "x:0" = "1,3,8" }
outputs = ["y", "z"]
[[models]]
model = "b.pb"
name = "b"
timeout = 90
"""
FORMS = {
    "plain.csv": CSV.encode(),
    "plain.yaml": YAML.encode(),
    "plain.toml": TOML.encode(),
    "windows.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows.yaml": YAML.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows.toml": TOML.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel.csv": CSV.replace(",", ";").encode("cp1252"),
    "unicode.txt": CSV.replace(",", "\t").encode("utf-16"),
    "CAPITALS.CSV": CSV.replace("model,name,inputs", " Model ,NAME,Input").encode(),
    "titled.csv": ("Our models, 2024\n\n" + CSV.replace("\n", "\n,,,,\n\n")).encode(),
}


def jobs(folder, name, content):
    (folder / name).write_bytes(content)
    return [(job.name, job.path, job.options, job.timeout) for job in plan.plan(folder / name, None, {}, print)]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_means_the_same(tmp_path, name):
    assert jobs(tmp_path, name, FORMS[name]) == [
        ("a", tmp_path / "été/my net.pb", {"inputs": {"x:0": "1x3x8"}, "outputs": ["y", "z"]}, 600),
        ("b", tmp_path / "b.pb", {}, 90),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.csv", "model,precison\na.pb,fp16\n", r"(?s)line 1: 'precison' is no key.*Did you mean 'precision'"),
        ("m.csv", "model,inputs\n\na.pb,x=1,3,8\n", r"line 3: '3' is in a column without a name"),
        ("m.csv", "model;timeout\na.pb;1,500\n", r"line 2: .* two ways"),
        ("m.csv", "model\n", "lists no models"),
        ("m.yaml", "models:\n  - model: a.pb\n    precision: fp61\n", r"line 3: .*'fp61' is no precision"),
        ("m.yaml", "models:\n\t- a.pb\n", "line 2: it is not valid YAML"),
        ("m.yaml", "models:\n  - model: a.pb\n    allow_code: true\n", "line 3: a manifest cannot allow"),
        ("m.yaml", "version: 2\nmodels: [a.pb]\n", "version 1, not 2"),
        ("m.toml", '[[models]]\nmodel = "a.pb"\n[[models]]\nname = "b"\n', "line 3: this entry names no model"),
    ],
)
def test_a_fault_has_its_line(tmp_path, name, content, message):
    with pytest.raises(migrate.InputError, match=message):
        jobs(tmp_path, name, content.encode())


@pytest.mark.parametrize("suffix", ["yaml", "toml", "csv"])
def test_init_writes_what_inspect_deduces(tmp_path, suffix):
    path = migrate.write_manifest(zoo_of(tmp_path / "zoo", 1), tmp_path / f"zoo.{suffix}", precision="fp16")
    (job,) = plan.plan(path, None, {}, print)
    assert job.path == tmp_path / "zoo/m00.pb"
    assert job.options == {"inputs": {"x": "2x4"}, "outputs": ["y"], "precision": "fp16"}
    with pytest.raises(migrate.InputError, match="exists already"):
        migrate.write_manifest(tmp_path / "zoo", path)
