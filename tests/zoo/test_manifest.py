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
VARIANTS = {
    "plain.csv": CSV.encode(),
    "plain.yaml": YAML.encode(),
    "plain.toml": TOML.encode(),
    "windows.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows.yaml": YAML.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows.toml": TOML.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel.csv": CSV.replace(",", ";").encode("cp1252"),
    "unicode.txt": CSV.replace(",", "\t").encode("utf-16"),
    "CAPITALS.CSV": CSV.replace("model,name,inputs", " Model ,NAME,Input").encode(),
    "quoted.csv": CSV.replace("model,name,inputs,outputs,timeout", '"model", "name",inputs,outputs,"timeout"').encode(),
    "hinted.csv": ("sep=|\nZoo; all of it, by name\n" + CSV.replace(",", "|")).encode(),
    "merged.yaml": YAML.replace("{timeout: 10m}", "&d {timeout:\t10m}")
    .replace("name: b,", "name: b, <<: *d,")
    .encode(),
    "titled.csv": ("Our models, 2024\n\n" + CSV.replace("\n", "\n,,,,\n\n")).encode(),
}


def jobs(folder, name, content):
    (folder / name).write_bytes(content)
    return [(job.name, job.path, job.options, job.timeout) for job in plan.plan(folder / name, None, {}, print)]


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_means_the_same(tmp_path, name):
    assert jobs(tmp_path, name, VARIANTS[name]) == [
        ("a", tmp_path / "été/my net.pb", {"inputs": {"x:0": "1x3x8"}, "outputs": ["y", "z"]}, 600),
        ("b", tmp_path / "b.pb", {}, 90),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.csv", "model,precison\na.pb,fp16\n", r"(?s)line 1: 'precison' is no key.*Did you mean 'precision'"),
        ("m.csv", "model,inputs\n\na.pb,x=1,3,8\n", r"line 3: '3' is in a column without a name"),
        ("m.csv", "model;timeout\na.pb;1,500\n", r"line 2: .* two ways"),
        ("m.csv", "model,runs\na.pb,1\n\nTotal,1\n", "line 4: 'Total' is no model"),
        ("m.csv", "name,model\na,a.pb\nGrand total:,1\n", "line 3: 'Grand total:' is no model"),
        ("m.csv", "```csv\nmodel\na.pb\n```\n", "line 1: this is a Markdown fence"),
        ("m.csv", "Here it is:\n```\nmodel\na.pb\n```\n", "line 5: '```' is no model"),
        ("m.csv", 'model,note,build\na.pb,"two\nlines",\nb.pb,,maybe\n', "(?s)line 4: build: 'maybe'.*boolean"),
        ("m.csv", "model,runs\ndefaults,1\ndefaults,2\n", "line 3: 'runs' is given twice"),
        ("m.csv", 'model\na.pb\n"b.pb\n', "line 3: it is not valid CSV"),
        ("m.yaml", "\n```yaml\nmodels: [a.pb]\n```\n", "line 2: this is a Markdown fence"),
        ("m.yaml", "models:\n  a: a.pb\n  a: b.pb\n", "line 3: 'a' is given twice"),
        ("m.yaml", "Models:\n  - model: a.pb\n    path: b.pb\n", "line 3: 'path' is given twice"),
        ("m.yaml", "defaults:\n  name: a\nmodels: [a.pb]\n", "line 2: 'name' belongs to one model"),
        ("m.yaml", "models: [a.pb]\nmodls: []\n", "(?s)line 2: 'modls' is no section.*Did you mean 'models'"),
        ("m.yaml", "models: &m [*m, *m]\n", "line 1: its aliases make the manifest too large"),
        ("m.toml", '```toml\nmodels = ["a.pb"]\n```\n', "line 1: this is a Markdown fence"),
        ("m.toml", '[[models]]\nmodel = "a"\nruns = 1\n\n[[models]]\nmodel = "b"\nruns = 1.5\n', "line 7: runs"),
        ("m.toml", "version = 1\nmodels = [a]\n", "line 2: it is not valid TOML"),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["Größe", "niño", "90°", "½", "€", "®™"])
def test_a_short_manifest_keeps_its_accents(tmp_path, name, encoding):
    assert jobs(tmp_path, "m.csv", f"model\n{name}.pb\n".encode(encoding))[0][1] == tmp_path / f"{name}.pb"


def test_yaml_keeps_scalars_as_typed(tmp_path):
    content = b"models:\n  007: {model: a.pb, outputs: [1:0, no], target: 10.10, set: {training: no}, build: Off}"
    options = {"outputs": ["1:0", "no"], "target": "10.10", "pins": {"training": False}, "build": False}
    assert jobs(tmp_path, "m.yaml", content) == [("007", tmp_path / "a.pb", options, 3600)]


def test_a_model_may_be_called_total(tmp_path):
    (tmp_path / "total").mkdir()
    assert [job[0] for job in jobs(tmp_path, "m.csv", b"model,name\ntotal,\na.pb,sum\n")] == ["total", "sum"]


@pytest.mark.parametrize("suffix", ["yaml", "toml", "csv"])
def test_init_writes_what_inspect_deduces(tmp_path, suffix):
    path = migrate.write_manifest(zoo_of(tmp_path / "zoo", 1), tmp_path / f"zoo.{suffix}", precision="fp16")
    (job,) = plan.plan(path, None, {}, print)
    assert job.path == tmp_path / "zoo/m00.pb"
    assert job.options == {"inputs": {"x": "2x4"}, "outputs": ["y"], "precision": "fp16"}
    with pytest.raises(migrate.InputError, match="exists already"):
        migrate.write_manifest(tmp_path / "zoo", path)
