"""The manual is true: its commands run, its links lead somewhere, and its messages and ops exist."""

import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import migrate
from tests.helpers import cli

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
JOURNEYS = [ROOT / f"docs/{name}.md" for name in ("jetson", "server", "only-uff", "zoo")]
EXAMPLES = [page for page in PAGES if page not in JOURNEYS]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def test_the_table_of_ops_is_current():
    from migrate.frontends.tensorflow.export import listing

    assert (ROOT / "docs/ops.md").read_text().endswith(listing.table())


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("legacy_uff_samples/**/*.md"))], ids=lambda p: p.stem)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    for file, anchor in links:
        text = (page.parent / (file or page.name)).read_text()
        headings = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", text)]
        assert not anchor or anchor in headings


def test_the_messages_exist():
    source = "".join(path.read_text() for folder in ("migrate", "rewrites") for path in (ROOT / folder).rglob("*.py"))
    messages = re.findall(r"(?m)^\| `(.*?)`", (ROOT / "docs/troubleshooting.md").read_text())
    assert len(messages) > 10
    assert [message for message in messages if message not in source] == []


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    from legacy_uff_samples.deconv_skip import recipe

    return recipe.run(tmp_path_factory.mktemp("docs") / "deconv_skip").path.parent


@pytest.mark.parametrize("page", [p for p in EXAMPLES if blocks(p, "(?:sh|python)")], ids=lambda page: page.stem)
def test_the_examples_run(page, sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(sample, "out/deconv_skip")
    Path("zoo").mkdir()
    shutil.copy(sample / "model.pb", "zoo/unet.pb")
    commands = re.findall(r"(?m)^(?:\.venv/bin/)?trt-migrate (.*)", "".join(blocks(page, "sh")))
    assert commands or blocks(page, "python")
    for command in commands:
        run = cli(*shlex.split(command))
        assert run.exit_code == 0, run.output
    for code in blocks(page, "python"):
        exec(code, {})


def run_line(line, monkeypatch):
    """Return what the line prints."""
    if recipe := re.fullmatch(r"python -m (legacy_uff_samples\.(\w+)\.recipe)", line):
        with monkeypatch.context() as patch:  # The page converts the model itself.
            patch.setattr(migrate, "convert", lambda *_, **__: None)
            importlib.import_module(recipe[1]).run(Path("out", recipe[2]))
        return ""
    if line.startswith("trt-migrate "):
        run = cli(*shlex.split(line)[1:])
        assert run.exit_code == 0, run.output
        return run.output
    line = re.sub(r"^python3 (.*)", lambda found: f"{shlex.quote(sys.executable)} {found[1]} --runs 2", line)
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", JOURNEYS, ids=lambda page: page.stem)
def test_a_journey_ends_with_a_proven_engine(page, tmp_path, monkeypatch):
    """Every line runs. The blocks for a GPU get the backend on ONNX Runtime, which is no evidence about TensorRT."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    printed = ""
    for language, code in re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", page.read_text()):
        with monkeypatch.context() as patch:
            if code.startswith("# On the GPU\n"):
                patch.setenv("TRT_MIGRATE_LIBRARY", "tests.runtime.cpu_backend:OnCpu")
            if language == "python":
                exec(code, {})
            else:
                printed += "".join(run_line(line, patch) for line in code.splitlines() if not line.startswith("#"))
    assert "Engine matches" in printed + "".join(path.read_text() for path in tmp_path.glob("*/summary.json"))
    assert f"(docs/{page.name})" in (ROOT / "README.md").read_text()
