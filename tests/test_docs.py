"""The manual is true: its commands run, its links lead somewhere, and its messages and ops exist."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.helpers import cli

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])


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


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "(?:sh|python)")], ids=lambda page: page.stem)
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
