"""Every example in the README and the manual runs, and every link resolves."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gajax

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page):
    return re.findall(r"^```(python|bash)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_code_blocks(p)], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    paths = {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    namespace = {}
    for language, code in extract_code_blocks(page):
        if language == "python":
            exec(code, namespace)
            continue
        for command in re.findall(r"(?:^|&& )(gajax .*)", code.replace("\\\n", " "), re.M):
            arguments = [sys.executable, "-m", *shlex.split(command, comments=True)]
            process = subprocess.run(
                arguments, env=os.environ | paths, capture_output=True, text=True
            )
            assert process.returncode == 0, f"{command}\n{process.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            ]


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = [name for name in (*gajax.__all__, *gajax.ga.__all__) if name != "ga"]
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []
    assert all(getattr(gajax, name) for name in gajax.__all__)
