"""The tutorial's own commands and edits, run against a wheel that is built from the sdist and installed."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import backends
from typer.testing import CliRunner

import swiglu_kit
from swiglu_kit.cli import app

ROOT = Path(__file__).parents[1]
SMALL = ["--shape", "m=40,k=64,n=64"]
# The last of a repeated option counts.
QUICKER = {"check": SMALL, "tune": [*SMALL, "--candidates", "2"], "design": SMALL}


def run(*command, **keywords):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **keywords)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The folder that the wheel is installed in. Building litters, so it starts from a copy."""
    pytest.importorskip("setuptools", minversion="77")
    work = tmp_path_factory.mktemp("wheel")
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, work / "tree", ignore=litter)
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('..')", cwd=work / "tree")
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", work / "site", *work.glob("*.tar.gz"))
    return work / "site"


def test_the_wheel_has_the_template_the_cards_and_the_operators_data(site):
    wanted = [ROOT / "DESIGN_TEMPLATE.md", *ROOT.glob("patterns/*.md"), *ROOT.glob("ops/*/*.*")]
    for path in wanted:
        assert (site / "swiglu_kit" / path.relative_to(ROOT)).read_bytes() == path.read_bytes()
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "swiglu_kit"}


def edit(folder, diff):
    heading, *hunks = diff.split("@@\n")
    path = folder / heading.removeprefix("--- ").strip()
    text = path.read_text(encoding="utf-8")
    for hunk in hunks:
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    path.write_text(text, encoding="utf-8")


def follow():
    """Does what the page says, in the working directory, and returns what each command printed."""
    printed = {"from": swiglu_kit.__file__}
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    for language, block in re.findall(r"^```(sh|diff)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "diff":
            edit(Path(), block)
            continue
        for line in block.splitlines():
            program, command, *words = shlex.split(line, comments=True)
            result = CliRunner().invoke(app, [command, *words, *QUICKER.get(command, [])], catch_exceptions=False)
            assert (program, result.exit_code) == ("swiglu", line.endswith("# fails")), f"{line}\n{result.output}"
            printed.setdefault(command, []).append(result.stdout)
    return printed


@backends("ascend")
def test_the_tutorial(target, site, tmp_path):
    """All commands share a process, which saves starting torch and a simulator for each."""
    home = tmp_path / "我的 operators"
    home.mkdir()
    keywords = {"cwd": home, "env": os.environ | {"PYTHONPATH": str(site)}}
    printed = json.loads(run(sys.executable, __file__, **keywords))
    assert printed["from"].startswith(str(site))
    assert run(site / "bin/swiglu", "cards", "at-07", **keywords) == printed["cards"][1]

    *_, failed, passed = printed["check"]
    assert re.search(r"forward +y +share of tolerance .* FAIL", failed) and "FAIL" not in passed
    assert re.search(r"y is wrong in .* elements: all 40 rows", failed) and "and the golden has" in failed
    assert "backward" in passed and "warning" not in passed.lower()
    assert "forward at m=40,k=64,n=64" in printed["tune"][0]

    design = (home / "geglu/DESIGN.md").read_text(encoding="utf-8")
    template = (ROOT / "DESIGN_TEMPLATE.md").read_text(encoding="utf-8")
    assert re.findall("^## .*", design, re.MULTILINE) == re.findall("^## .*", template, re.MULTILINE)
    assert design.startswith("# Design: geglu\n") and "GELU" in design
    assert not re.search("silu|SiLU|FAIL|^>", design, re.MULTILINE)
    sections = re.findall(r": begin .*?: end ", design, re.DOTALL)
    assert len(sections) == 6 and all("\n|---|" in section for section in sections)
    assert "| AT-07 |" in design and "| backward | dw_gate |" in design
    entries = json.loads((home / "geglu/tiles.json").read_bytes())["entries"]
    tuned = [entry for entry in entries if entry["shape"]["k"] == 64]
    assert len(tuned) == ("stored in" in printed["tune"][0])


if __name__ == "__main__":
    print(json.dumps(follow()))
