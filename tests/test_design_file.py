"""`swiglu design` replaces its own sections of a file, and no other byte."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from swiglu_kit.tools import design_file, markdown

BEGIN, END = "<!-- swiglu design v1: begin tiles -->", "<!-- swiglu design v1: end tiles -->"
OWN = "{{ x }} {% y %} {0} | `a|b` \\1 \\g<0> 门控 \u2028\x0c\x85 trailing  "
SECTION = re.compile(rb"<!-- swiglu design v1: begin.*?: end [^\r\n]*", re.DOTALL)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "设计 notes.md"


def bodies(word):
    return {name: f"{word} {name}\nµs \\1 {{}}" for name in design_file.HEADINGS}


def test_the_template_has_a_place_for_every_section(path):
    design_file.update(path, design_file.blank("geglu"), bodies("new"))
    text = path.read_text(encoding="utf-8")
    assert text.startswith("# Design: geglu\n")
    assert re.findall("^new (.*)", text, re.MULTILINE) == list(design_file.HEADINGS)
    assert text.count("\n## ") == design_file.blank("").count(b"\n## ") == 10


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "layout", [[OWN, "", BEGIN, END, OWN], [BEGIN, END], [f"  {BEGIN}", END, "mixed\n", ""]], ids=range(3)
)
def test_a_second_run_keeps_every_byte_of_the_designers(path, bom, newline, layout):
    before = (bom + newline.join(layout)).encode()
    path.write_bytes(before)
    for word in "old", "new":
        assert design_file.update(path, b"", {"tiles": f"{word}\nµs"}) is None
    after = path.read_bytes()
    assert SECTION.sub(b"", after) == SECTION.sub(b"", before)
    assert f"{newline}new{newline}µs{newline}".encode() in after and b"old" not in after
    assert list(path.parent.iterdir()) == [path]


def test_changing_the_line_endings_is_no_edit(path):
    design_file.update(path, design_file.blank("x"), bodies("old"))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert design_file.update(path, b"", bodies("new")) is None
    assert path.read_bytes().count(b"\n") == path.read_bytes().count(b"\r\n")


@pytest.mark.parametrize(
    "own",
    [OWN, f"```\n{BEGIN}\n```\n", f"~~~~md\r\n~~~\r\n{END}\r\n~~~~", f"It begins at `{BEGIN}`.", "```\nnever closed"],
    ids=range(5),
)
def test_a_page_without_markers_gets_the_sections_at_its_end_once(path, own):
    path.write_bytes(own.encode())
    design_file.update(path, b"", bodies("new"))
    once = path.read_bytes()
    design_file.update(path, b"", bodies("new"))
    assert once.startswith(own.encode()) and once.count(b"new tiles") == 1
    assert path.read_bytes() == once


def test_what_was_written_inside_a_section_is_kept_in_a_copy(path):
    design_file.update(path, design_file.blank("x"), bodies("old"))
    copies = {}
    for remark in b"my first remark", b"my second remark":
        edited = path.read_bytes().replace(b"old tiles", b"old tiles " + remark)
        path.write_bytes(edited)
        copies[design_file.update(path, b"", bodies("old"))] = edited
    assert len(copies) == 2 and all(copy.read_bytes() == edited for copy, edited in copies.items())
    assert b"remark" not in path.read_bytes()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([BEGIN, "mine"], "line 2: section 'tiles' begins here, but never ends"),
        (["mine", END], "line 3: section 'tiles' ends here, but never began"),
        ([BEGIN, END, BEGIN, END], "line 4: section 'tiles' is already on lines 2 to 3"),
        ([BEGIN, "mine", BEGIN, END], "line 2: section 'tiles' does not end before the marker on line 4"),
        ([BEGIN, END.replace("tiles", "times")], "line 2: section 'tiles' does not end before"),
        ([BEGIN, END[:-1]], "line 3: this marker is damaged"),
        ([BEGIN, f"{END} mine"], "line 3: this marker is damaged"),
        ([BEGIN.replace("tiles", "tile"), END], "line 2: there is no section 'tile'; the sections are cards, tiles"),
        ([BEGIN.replace("v1: begin", "v2: open"), END], "line 2: this marker has format 2"),
        (["门控"], "line 2: this is not UTF-8"),
    ],
)
def test_a_damaged_file_is_left_alone(path, lines, message):
    before = "\r\n".join(["# Title", *lines]).encode("gbk")
    path.write_bytes(before)
    with pytest.raises(ValueError, match=message):
        design_file.update(path, b"", bodies("new"))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("step", ["os.fsync", "pathlib.Path.replace"])
def test_an_interrupted_write_loses_nothing(path, monkeypatch, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    path.write_bytes(OWN.encode())
    monkeypatch.setattr(step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        design_file.update(path, b"", bodies("new"))
    assert path.read_bytes() == OWN.encode() and list(path.parent.iterdir()) == [path]


def test_a_link_stays_a_link_and_the_mode_stays(path):
    path.write_text("mine")
    path.chmod(0o640)
    link = Path(path.parent, "link.md")
    link.symlink_to(path)
    design_file.update(link, b"", bodies("new"))
    assert link.is_symlink() and b"new tiles" in path.read_bytes() and path.stat().st_mode & 0o777 == 0o640


@settings(derandomize=True, database=None, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([*"\\`*_[](){}<>|&~$#!\n a门", "&amp;", "<!--", END]), max_size=12).map("".join))
def test_any_text_in_a_cell_is_shown_as_it_is(value):
    page = markdown.table(["a", "b"], [[markdown.text(value), "next"]])
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(page)
    cells = [token.children for token in tokens if token.type == "inline"][2:]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert ["".join(child.content for child in cell) for cell in cells] == [" ".join(value.split()), "next"]
