"""Markdown for generated pages. Whatever a designer's names and reasons hold stays text, on one line."""

import re
from collections.abc import Iterable, Sequence


def text(value: object) -> str:
    # An underscore inside a word is no emphasis, and names have many.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already."""
    head, *body = ["| " + " | ".join(cells) + " |" for cells in (heading, *rows)]
    return "\n".join([head, "|---" * len(heading) + "|", *body])
