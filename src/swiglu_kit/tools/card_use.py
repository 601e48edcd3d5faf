"""Which cards a kernel uses: those that its source names, or the source of a function that it calls.

The source is read and never run, since importing pypto writes to the home folder.
"""

import ast
import functools
import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from swiglu_kit.tools.cards import ID


class Function(NamedTuple):
    file: Path
    name: str


def _imported(file: Path, node: ast.ImportFrom) -> Path | None:
    """The file of an import from the operator's own folder, or from the kit's PyPTO code."""
    module = node.module or ""
    if node.level:
        return file.parents[node.level - 1].joinpath(*module.split(".")).with_suffix(".py") if module else None
    spec = module.startswith("swiglu_kit.") and module.endswith("_pypto") and importlib.util.find_spec(module)
    return Path(spec.origin) if spec and spec.origin else None


class _Source:
    """A file's functions, and every function that it knows by name."""

    def __init__(self, file: Path) -> None:
        self.text = importlib.util.decode_source(file.read_bytes())
        self.tree = ast.parse(self.text, file)
        self.functions = {node.name: node for node in self.tree.body if isinstance(node, ast.FunctionDef)}
        self.names = {name: Function(file, name) for name in self.functions}
        for node in self.tree.body:
            if isinstance(node, ast.ImportFrom) and (origin := _imported(file, node)) and origin.is_file():
                self.names |= {each.asname or each.name: Function(origin, each.name) for each in node.names}


def cards_used(kernels: Path, launched: Iterable[Function]) -> dict[str, set[Path]]:
    """For each card's ID, the files that name it. The search starts at a file's functions and at launched kernels."""
    read = functools.cache(_Source)
    reached = [*(Function(kernels, name) for name in read(kernels).functions), *launched]
    used: dict[str, set[Path]] = {}
    for file, name in reached:
        source = read(file)
        if node := source.functions.get(name):
            for card in ID.findall(f"{ast.get_docstring(source.tree)} {ast.get_source_segment(source.text, node)}"):
                used.setdefault(card, set()).add(file)
            named = {source.names.get(each.id) for each in ast.walk(node) if isinstance(each, ast.Name)}
            reached += [callee for callee in named if callee and callee not in reached]
    return used
