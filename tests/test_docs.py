"""The docs' code and the examples run, and the docs' links lead somewhere."""

import re
import runpy
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import unrolled_vamp as uvamp
from unrolled_vamp.cli.app import app
from unrolled_vamp.io import arrays

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("*/README.md"), *ROOT.glob("docs/*.md")])
PAGES = [page for page in PAGES if not page.parent.name.startswith(".")]


def code_blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if code_blocks(p)], ids=lambda p: p.name)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "page"}
    for language, block in code_blocks(page):
        if language == "sh":
            for line in block.splitlines():
                assert not app(shlex.split(line)[1:], standalone_mode=False)
        elif "from sionna" not in block or find_spec("sionna"):
            exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.name)
def test_example_runs(script, tmp_path, monkeypatch, capsys):
    if "from sionna" in script.read_text():
        pytest.importorskip("sionna")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script), "--quick"])
    monkeypatch.syspath_prepend(script.parent)
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out or list(tmp_path.iterdir())


def test_the_page_of_names_lists_every_public_name_and_no_other():
    page = (ROOT / "docs/names.md").read_text()
    listed = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| `[^|]*", page, re.MULTILINE))))
    public = {name for m in (uvamp, uvamp.theory, uvamp.training, arrays) for name in m.__all__}
    assert listed == public - {"theory", "training"}


def test_links_lead_somewhere():
    broken = [
        (page.name, target)
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
        if not (page.parent / target).exists()
    ]
    assert not broken
