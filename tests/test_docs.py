"""A card's code is the tested code, a design has the shipped tiles, examples run, and links lead somewhere."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest
import typer
from support import backends

from swiglu_kit import kernel_registry
from swiglu_kit.backends.ascend.tiles import VectorTiles
from swiglu_kit.cli import app, options
from swiglu_kit.tools import cards, check, design, design_sections
from swiglu_kit.tools.card_use import cards_used

ROOT = Path(__file__).parents[1]
folders = pytest.mark.parametrize("folder", sorted(path.parent.name for path in ROOT.glob("ops/*/cases.py")))
AT_07 = ROOT / "patterns/AT-07-swiglu.md"


def pages(*patterns):
    found = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    return pytest.mark.parametrize("page", found, ids=[str(path.relative_to(ROOT)) for path in found])


def read(path):
    return path.read_text(encoding="utf-8")


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)


def links(page):
    """Each local link's file and heading."""
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", read(page), flags=re.DOTALL)
    found = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose)
    return [(page.parent / path if path else page, heading) for path, heading in found]


def unindented(code):
    return "\n".join(line.strip() for line in code.splitlines())


@pages("*.md", "docs/*.md", "patterns/*.md", "ops/*/*.md")
def test_links(page):
    for path, heading in links(page):
        assert path.exists(), path
        if heading and path.suffix == ".md":
            titles = re.findall(r"^#+ (.*)$", read(path), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], path


@pages("patterns/??-*.md")
def test_a_cards_code_is_in_the_files_that_it_links_to(page):
    sources = [unindented(read(path)) for path, _ in links(page) if path.suffix == ".py"]
    assert code_blocks(page)
    for block in code_blocks(page):
        assert any(unindented(block) in source for source in sources), block


@pages("patterns/??-*.md")
def test_a_card_has_every_part_on_two_screens(page):
    card, text = cards.find(page.name[:5]), read(page)
    assert card.path.name == page.name and card.body.startswith(f"# {card.id}: {card.name}\n")
    for part in "**Contract.**", "## Tiles", "## Tolerances", "## Pitfalls", "## Links":
        assert part in text
    assert any(path.name.startswith("test_") for path, _ in links(page))
    assert len(text.splitlines()) <= 110


@pages("patterns/??-*.md")
def test_a_cards_settings_exist_with_that_status(page):
    tables = [table for name in kernel_registry.names() for table in kernel_registry.get_op(name).cases.tables]
    fields = [field for table in tables if table.backend == "ascend" for field in dataclasses.fields(table.kind)]
    known = {(field.name, "tunable" if field.metadata["choices"] else "fixed") for field in fields}
    rows = re.findall(r"^\| (.*?) \| (tunable|fixed) \|", read(page), re.MULTILINE)
    assert rows and {(name, status) for names, status in rows for name in re.findall(r"\w+", names)} <= known


def test_every_card_is_named_by_a_kernel_that_uses_it():
    used = {
        path.parent.name: set(cards_used(path, ())) - {"AT-07", "AT-20"} for path in ROOT.glob("ops/*/kernels_pypto.py")
    }
    assert used["gmm_swiglu_quant"] == {"AT-05", "AT-08", "SK-07"}  # and not AT-06, which is beside AT-05
    assert set().union(*used.values(), {"AT-07", "AT-20"}) == set(cards.library())


def test_the_indexes_are_current():
    for path, text in cards.indexes().items():
        assert read(ROOT / "patterns" / path.name) == text, "run python -m swiglu_kit.tools.cards"
    listed = [
        path.name for path, _ in links(ROOT / "patterns/index-atoms.md") + links(ROOT / "patterns/index-skeletons.md")
    ]
    assert {path.name for path in ROOT.glob("patterns/??-*.md")} <= set(listed)


def test_at_07_marks_the_settings_that_are_tunable():
    rows = re.findall(r"^\| (.*?) \| tunable \|", read(AT_07), re.MULTILINE)
    tunable = {name for name, field in VectorTiles.__dataclass_fields__.items() if field.metadata.get("choices")}
    assert set(re.findall(r"\w+", " ".join(rows))) == tunable


@pages("README.md", "docs/api.md", "docs/quantised.md")
def test_the_examples_run(page):
    blocks = code_blocks(page)
    assert blocks
    exec("\n".join(blocks), {})


@folders
def test_every_operator_has_a_whole_design(folder):
    design, heading = read(ROOT / "ops" / folder / "DESIGN.md"), re.compile("^## .*", re.MULTILINE)
    assert heading.findall(design) == heading.findall(read(ROOT / "DESIGN_TEMPLATE.md"))
    generated = re.compile(r"<!-- swiglu design v1: begin .*?: end [^\n]*", re.DOTALL)
    assert ["\n|---|" in section for section in generated.findall(design)] == [True] * 6
    assert all(part.strip() for part in heading.split(generated.sub("", design)))
    assert "FAIL" not in design and "\n> " not in design


@pages("README.md", "docs/*.md")
def test_the_commands_parse(page):
    commands = typer.main.get_command(app).commands
    for block in re.findall(r"^```sh\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL):
        for line in re.findall(r"^(?:\S+=\S+ |\.venv/bin/)?swiglu (.*)", block, re.MULTILINE):
            name, *words = shlex.split(line, comments=True)
            assert commands[name].make_context(name, words).args == []


@backends("ascend")
@folders
def test_a_design_has_the_shipped_tiles(target, folder):
    text, cases = read(ROOT / "ops" / folder / "DESIGN.md"), kernel_registry.get_op(folder).cases
    sizes, table = re.search(r"begin tiles .*? at (\S+) in bfloat16:\n\n(.*?)\n\n", text, re.DOTALL).groups()
    trial = target.trial(cases, options.sizes(sizes, [cases]))
    launches = [each for pass_ in cases.passes for each in check.recorded(trial, pass_, trial.ours(), compute=False)[1]]
    assert table == design_sections._tiles(design._settings(trial, launches)), (
        f"run swiglu design {folder} in ops/{folder}"
    )
