"""Edits Python source by its syntax tree, and keeps the comments and layout of all that it leaves alone."""

import ast
import itertools
import re
from collections.abc import Callable, Iterator

Edit = Callable[[ast.AST], str | None]  # a node's new text: "" deletes it, and None looks at its children


def edited(source: str, edit: Edit) -> str:
    data = source.encode()  # the tree counts columns in bytes
    starts = [0, *itertools.accumulate(map(len, data.splitlines(keepends=True)))]

    def changes(parent: ast.AST) -> Iterator[tuple[int, int, str]]:
        for node in ast.iter_child_nodes(parent):
            if not isinstance(node, ast.stmt | ast.expr | ast.keyword) or (text := edit(node)) is None:
                yield from changes(node)
                continue
            first, last = node.lineno - 1, (node.end_lineno or 0) - 1
            start, end = starts[first] + node.col_offset, starts[last] + (node.end_col_offset or 0)
            if text:
                yield start, end, text
            elif data[starts[first] : start].strip():
                raise ValueError(f"cannot delete {ast.unparse(node)}, which shares its line")
            else:  # whole lines, with the decorators and comments above them
                while first and data[starts[first - 1] : starts[first]].lstrip().startswith((b"#", b"@")):
                    first -= 1
                yield starts[first], starts[last + 1], ""

    for start, end, text in sorted(changes(ast.parse(source)), reverse=True):
        data = data[:start] + text.encode() + data[end:]
    spaced = re.sub(r"\n{4,}", "\n\n\n", data.decode())
    return spaced.strip() + "\n"


def without(source: str, node: ast.AST, unwanted: Callable[[ast.AST | None], bool]) -> str | None:
    """A tuple less its unwanted items, or a dict less its unwanted keys. None if there is nothing to take out."""

    def text(part: ast.AST | None) -> str:
        return str(part and ast.get_source_segment(source, part))

    if isinstance(node, ast.Tuple) and any(map(unwanted, node.elts)):
        kept = [text(item) for item in node.elts if not unwanted(item)]
        return f"({', '.join(kept)}{',' * (len(kept) == 1)})"
    if isinstance(node, ast.Dict) and any(map(unwanted, node.keys)):
        pairs = zip(node.keys, node.values, strict=True)
        return "{" + ", ".join(f"{text(key)}: {text(value)}" for key, value in pairs if not unwanted(key)) + "}"
    return None


def defined(statement: ast.AST) -> set[str]:
    """The names that a function, class or assignment binds."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
    return set()


def variables(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def mentioned(tree: ast.AST) -> set[str]:
    """Every name that may be another module's: imports, attributes, and strings, by which launchers name kernels."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            found.add(node.name)
        elif isinstance(node, ast.Attribute):
            found.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.add(node.value)
    return found


def without_unused_imports(source: str) -> str:
    tree = ast.parse(source)
    used = variables(tree).union(*(mentioned(each) for each in tree.body if defined(each) == {"__all__"}))

    def edit(node: ast.AST) -> str | None:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            return None
        count = len(node.names)
        node.names = [alias for alias in node.names if (alias.asname or alias.name).partition(".")[0] in used]
        return None if len(node.names) == count else ast.unparse(node) if node.names else ""

    return edited(source, edit)


def with_sorted_imports(source: str) -> str:
    """Relative imports in a block of their own, after the others. Each must be on one line."""
    lines = source.splitlines()
    found = [each for each in ast.parse(source).body if isinstance(each, ast.Import | ast.ImportFrom)]
    if not found:
        return source
    start, end = found[0].lineno - 1, found[-1].end_lineno
    own = sorted(line for line in lines[start:end] if line.startswith("from ."))
    others = "\n".join(line for line in lines[start:end] if line not in own)
    blocks = ["\n".join(lines[:start]), others, "\n".join(own)]
    return "\n".join(["\n\n".join(block.strip() for block in blocks if block.strip()), *lines[end:]]) + "\n"
