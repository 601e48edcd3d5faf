"""A DESIGN.md as a file: the designer's text, and the marked sections that `swiglu design` replaces."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from swiglu_kit.tile_files import rewrite
from swiglu_kit.tools import markdown
from swiglu_kit.tools.cards import FOLDER

TEMPLATE = FOLDER.parent / "DESIGN_TEMPLATE.md"
FORMAT = 1
# Each section, and the heading that it gets in a file that has no place for it.
HEADINGS = {
    "cards": "Cards used",
    "tiles": "Tiling",
    "buffers": "Buffer budget",
    "options": "JIT options",
    "errors": "Verification",
    "times": "Expected speed against the limit",
}
_BOM = "\ufeff"
_MEANT = re.compile(r" {0,3}<!--\s*swiglu design\b")
_MARKER = re.compile(r"<!-- swiglu design v\d+: (begin|end) (\w+)(?: \(([^()]*)\))? -->")
_FENCE = re.compile(r" {0,3}(`{3,}(?!.*`)|~{3,})")


class _Section(NamedTuple):
    begin: int  # the markers' lines, from 0
    end: int
    digest: str | None  # of the text as it was generated


def blank(title: str) -> bytes:
    """The template, for an operator that has no design yet."""
    return TEMPLATE.read_bytes().replace(b"OPERATOR", markdown.text(title).encode(), 1)


def inherited(path: Path, title: str, origin: str) -> str:
    """A built-in operator's design as the start of another's: the reasons carry over, and the figures do not."""
    content, _ = filled(path, path.read_bytes(), dict.fromkeys(HEADINGS, "Run `swiglu design` to fill this in."))
    rest = content.decode().partition("\n")[2]
    note = f"It started as `{origin}`. Change this text with the kernels; `swiglu design` fills the marked sections."
    return f"# Design: {markdown.text(title)}\n\n{note}\n{rest}"


def _lines(path: Path, content: bytes) -> list[str]:
    lines = []
    for number, line in enumerate(content.splitlines(keepends=True), 1):
        try:
            lines.append(line.decode())
        except UnicodeDecodeError:
            raise ValueError(f"{path}, line {number}: this is not UTF-8; save the file as UTF-8") from None
    return lines


def _outside_code(lines: list[str]) -> Iterator[tuple[int, str]]:
    """A marker that the designer quotes in a code block is text."""
    resume = 0
    for index, line in enumerate(line.removeprefix(_BOM) for line in lines):
        if index < resume:
            continue
        if fence := _FENCE.match(line):
            closing = re.compile(rf" {{0,3}}{fence[1]}+\s*")
            resume = next((at + 1 for at in range(index + 1, len(lines)) if closing.fullmatch(lines[at])), 0)
        yield index, line


def _sections(path: Path, lines: list[str]) -> dict[str, _Section]:
    found: dict[str, _Section] = {}
    opened: tuple[str, int] | None = None

    def fault(index: int, message: str) -> ValueError:
        return ValueError(f"{path}, line {index + 1}: {message}. Nothing was changed")

    for index, line in _outside_code(lines):
        if not _MEANT.match(line):
            continue
        if (version := re.search(r"design v(\d+)", line)) and version[1] != str(FORMAT):
            raise fault(index, f"this marker has format {version[1]}, but this version of swiglu-kit reads {FORMAT}")
        if not (marker := _MARKER.fullmatch(line.strip())):
            raise fault(index, f"this marker is damaged; a whole one is a line such as {_marker('end', 'tiles')}")
        side, name, digest = marker.groups()
        if name not in HEADINGS:
            raise fault(index, f"there is no section {name!r}; the sections are {', '.join(HEADINGS)}")
        if opened and (side, name) != ("end", opened[0]):
            raise fault(opened[1], f"section {opened[0]!r} does not end before the marker on line {index + 1}")
        if opened:
            found[name], opened = _Section(opened[1], index, digest), None
        elif name in found:
            raise fault(index, f"section {name!r} is already on lines {found[name].begin + 1} to {found[name].end + 1}")
        elif side == "end":
            raise fault(index, f"section {name!r} ends here, but never began")
        else:
            opened = name, index
    if opened:
        raise fault(opened[1], f"section {opened[0]!r} begins here, but never ends")
    return found


def _marker(side: str, name: str, remark: str = "") -> str:
    return f"<!-- swiglu design v{FORMAT}: {side} {name}{remark and f' ({remark})'} -->"


def _digest(body: str) -> str:
    """Blind to white space, which editors and git change."""
    return hashlib.sha256("".join(body.split()).encode()).hexdigest()[:8]


def _block(name: str, body: str, newline: str) -> str:
    begin, end = _marker("begin", name, "each run replaces this section"), _marker("end", name, _digest(body))
    return f"{begin}\n\n{body}\n\n{end}".replace("\n", newline)


def _ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def filled(path: Path, content: bytes, bodies: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """The content with these sections, and the names of those in which the designer had written."""
    lines = _lines(path, content)
    sections = _sections(path, lines)
    edited: list[str] = []
    newline = _ending(lines[0]) or "\n" if lines else "\n"
    for name, (begin, end, digest) in reversed(sections.items()):
        if name in bodies:
            if _digest("".join(lines[begin + 1 : end])) not in (digest, _digest("")):
                edited.insert(0, name)
            before = lines[begin].partition("<!--")[0]
            lines[begin : end + 1] = [before + _block(name, bodies[name], _ending(lines[begin])) + _ending(lines[end])]
    if (missing := [name for name in bodies if name not in sections]) and lines and not _ending(lines[-1]):
        lines.append(newline)
    for name in missing:
        lines += [newline, f"## {HEADINGS[name]}", newline * 2, _block(name, bodies[name], newline), newline]
    return "".join(lines).encode(), edited


def current(path: Path, start: bytes) -> bytes:
    """The file's content, or `start` if it has none. Whatever would stop an update is a ValueError."""
    content = (path.read_bytes() if path.exists() else b"") or start
    if not _sections(path, _lines(path, content)) and path.suffix.lower() != ".md":
        raise ValueError(f"{path} exists, and is neither a design nor a .md file; give another name with -o")
    return content


def update(path: Path, start: bytes, bodies: Mapping[str, str]) -> Path | None:
    """Replaces the sections at once. If the designer had written inside one, it returns a copy of the old file."""
    copy = None

    def content() -> bytes:
        nonlocal copy
        old = current(path, start)  # read now: the designer may have saved while the kernels ran
        new, edited = filled(path, old, bodies)
        if edited:
            names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
            copy = next(name for name in names if not name.exists())
            with copy.open("xb") as file:
                file.write(old)
        return new

    rewrite(path, content)
    return copy
