"""The pattern cards, and their two indexes. Run as a module, it writes the indexes anew."""

import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from swiglu_kit import patterns
from swiglu_kit.tools import markdown

FOLDER = Path(patterns.__file__).parent
KINDS = {"AT": "atoms", "SK": "skeletons"}
ID = re.compile(rf"\b(?:{'|'.join(KINDS)})-\d\d\b", re.ASCII)
_PREFACES = {
    "AT": "An atom is one step of a kernel. [Skeletons](index-skeletons.md) put atoms together.",
    "SK": "A skeleton is a whole kernel: its loops, and the order of its [atoms](index-atoms.md).",
}


@dataclass(frozen=True)
class Card:
    path: Path
    body: str
    id: str
    name: str
    summary: str
    tags: list[str]
    flow_pattern: str
    examples: list[str]


def library() -> dict[str, Card]:
    """Every card by its ID, atoms first."""
    found = {}
    for path in sorted(FOLDER.glob("??-*.md")):
        _, matter, body = path.read_text(encoding="utf-8").split("---\n", 2)
        card = Card(path, body, **yaml.safe_load(matter))
        found[card.id] = card
    return found


def find(name: str) -> Card:
    cards = library()
    if (wanted := name.strip().upper()) not in cards:
        raise ValueError(f"there is no card {name!r}; the cards are {', '.join(cards)}")
    return cards[wanted]


def indexes() -> dict[Path, str]:
    """Each index's file, and the text that the cards' front matter gives it."""

    def row(card: Card) -> list[str]:
        cells = card.name, card.summary, card.flow_pattern, ", ".join(card.tags), ", ".join(card.examples)
        return [f"[{card.id}]({card.path.name})", *map(markdown.text, cells)]

    def page(prefix: str) -> str:
        rows = [row(card) for card in library().values() if card.id.startswith(prefix)]
        parts = [
            f"<!-- Written from the cards' front matter by `python -m {__package__}.cards`. -->",
            f"# {KINDS[prefix].capitalize()}",
            f"{_PREFACES[prefix]} `swiglu cards ID` prints a card.",
            markdown.table(["card", "name", "gives", "flow", "tags", "examples"], rows),
            "The flow is the order of work on the cube (C) and vector (V) cores.",
        ]
        return "\n\n".join(parts) + "\n"

    return {FOLDER / f"index-{kind}.md": page(prefix) for prefix, kind in KINDS.items()}


if __name__ == "__main__":
    for index, content in indexes().items():
        index.write_text(content, encoding="utf-8")
