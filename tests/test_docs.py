"""A card's code is the tested code, the API page's examples run, and links lead somewhere."""

import re
from pathlib import Path

import pytest

from swiglu_kit.backends.ascend.tiles import VectorTiles

ROOT = Path(__file__).parents[1]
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
def test_a_cards_front_matter(page):
    matter = pytest.importorskip("yaml").safe_load(read(page).split("---\n")[1])
    assert matter.keys() >= {"id", "name", "tags", "flow_pattern", "examples"}
    assert page.name.startswith(matter["id"])


def test_at_07_marks_the_settings_that_are_tunable():
    rows = re.findall(r"^\| (.*?) \| tunable \|", read(AT_07), re.MULTILINE)
    tunable = {name for name, field in VectorTiles.__dataclass_fields__.items() if field.metadata.get("choices")}
    assert set(re.findall(r"\w+", " ".join(rows))) == tunable


@pages("docs/api.md", "docs/quantised.md")
def test_the_examples_run(page):
    blocks = code_blocks(page)
    assert blocks
    exec("\n".join(blocks), {})
