"""The files of a designer's operator folder, derived from a built-in operator's own.

It follows the imports from the operator's table of cases, and takes along the atoms, goldens and other operators that
they reach. Triton, the peers, and whatever only those needed are left out.
"""

import ast
import functools
import importlib.util
import json
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from swiglu_kit import atoms, golden, ops, tile_files
from swiglu_kit.cases import Cases
from swiglu_kit.tools import design_file
from swiglu_kit.tools import source_edits as edits

_HOMES = {package.__name__: Path(package.__path__[0]) for package in (atoms, golden, ops)}
_LOADED_BY_NAME = ("on_ascend", "on_torch", "kernels_pypto")
_RIVALS = ("eager", "peers", "baselines")  # they would go on computing SwiGLU, whatever the kernel became
_INDEX = '''"""An operator of your own, which started as `{origin}`. `swiglu check`, `bench` and `tune` take its path.

kernels_pypto.py      the kernels, which call the atoms in the other *_pypto.py files
golden/               what they should compute, in plain torch
cases.py              shapes, inputs and tolerances
tiles.py, tiles.json  the tile settings, and their tuned values
on_ascend.py          launches the kernels; on_torch.py runs the golden where there is no NPU
function.py           the public function: argument checks and autograd
DESIGN.md             the decisions and their reasons; `swiglu design` fills in the figures
"""
'''
_TEST = '''"""The kernels against the golden: on the NPU if there is one, else in the simulator."""

from pathlib import Path

import pytest

from swiglu_kit import backends, folders
from swiglu_kit.tools import check
from swiglu_kit.tools.trial import Trial

DEVICE = backends.ascend_device()
SHAPES = [(cases, shape) for cases in folders.load(Path(__file__).parent) for shape in (cases.quick, *cases.ragged)]


@pytest.mark.parametrize(("cases", "shape"), SHAPES, ids=[str(shape) for _, shape in SHAPES])
def test_matches_golden(cases, shape):
    if reason := backends.obstacle("ascend", DEVICE):
        pytest.skip(reason)
    trial = Trial(cases, shape, "ascend", DEVICE)
    for pass_, variant in check.runs(trial):
        for verdict in trial.check(pass_, **variant.keywords):
            assert verdict.passed, verdict
'''


def files(cases: Cases, name: str) -> dict[str, str]:
    """The text of each file, by its path within the folder."""
    home = cases.function.__module__
    sources = _gather(home, cases.name, name)
    found = {"__init__.py": _INDEX.format(origin=cases.name), "test_" + re.sub(r"\W", "_", name) + ".py": _TEST}
    found["golden/__init__.py"] = _read(_HOMES[golden.__name__] / "__init__.py")
    for module, source in sources.items():
        place = _place(module, home)
        found[f"{place}.py"] = edits.with_sorted_imports(
            edits.edited(source, functools.partial(_relinked, module, home))
        )
        if _is_operator(module):
            entries = tile_files.read_entries(_original(module).with_name("tiles.json"))
            ascend = [entry for entry in entries if entry["backend"] == "ascend"]
            found[str(place.with_name("tiles.json"))] = tile_files.as_text(ascend)
    found["DESIGN.md"] = design_file.inherited(_original(home).with_name("DESIGN.md"), name, cases.name)
    return found


def _read(file: Path) -> str:
    return file.read_text(encoding="utf-8")


def _is_operator(module: str) -> bool:
    return module.rpartition(".")[0] == ops.__name__


@functools.cache
def _originals() -> dict[str, Path]:
    """The modules that a folder gets its own copy of. Importing them to find them would import pypto."""
    return {
        ".".join([package, *file.relative_to(root).with_suffix("").parts]).removesuffix(".__init__"): file
        for package, root in _HOMES.items()
        for file in root.rglob("*.py")
        if file != root / "__init__.py"
    }


def _original(module: str) -> Path:
    return _originals()[module]


def _place(module: str, home: str) -> PurePosixPath:
    """Where a module's copy goes, without its suffix."""
    if module == home:  # not __init__.py, which pytest imports outside any package if the folder's name has a hyphen
        return PurePosixPath("function")
    inner = re.sub(rf"^({home}|{atoms.__name__}|{ops.__name__}|swiglu_kit)\.", "", module)
    return PurePosixPath(*inner.split("."), *["__init__"] * _is_operator(module))


def _imported(module: str, node: ast.ImportFrom) -> list[tuple[str, bool, ast.alias]]:
    """For each name: the module that it is or comes from, and whether it is that module."""
    package = module if _is_operator(module) else module.rpartition(".")[0]
    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
    inner = [(f"{base}.{alias.name}", alias) for alias in node.names]
    return [(name, True, alias) if name in _originals() else (base, False, alias) for name, alias in inner]


def _gather(home: str, origin: str, name: str) -> dict[str, str]:
    """The source of each module that the table of cases reaches, less the definitions that nothing uses."""
    sources = {f"{home}.cases": _own_table(_without_triton(_read(_original(f"{home}.cases"))), origin, name)}
    while True:
        reached, trees = [f"{home}.cases", home], {}
        for module in reached:
            if module not in trees:
                sources[module] = sources.get(module) or _without_triton(_read(_original(module)))
                trees[module] = ast.parse(sources[module])
                imports = [node for node in ast.walk(trees[module]) if isinstance(node, ast.ImportFrom)]
                needed = [other for node in imports for other, _, _ in _imported(module, node)]
                needed += [f"{module}.{part}" for part in _LOADED_BY_NAME] + [module.rpartition(".")[0]]
                reached += [other for other in needed if other in _originals()]
        statements = [statement for tree in trees.values() for statement in tree.body]
        used = {"CASES", "__all__"}.union(*(edits.mentioned(each) - edits.defined(each) for each in statements))
        pruned = {module: _pruned(module, sources[module], used | edits.variables(trees[module])) for module in trees}
        if pruned == sources:
            return sources
        sources = pruned


def _pruned(module: str, source: str, used: set[str]) -> str:
    def edit(node: ast.AST) -> str | None:
        names = edits.defined(node)
        return "" if names and getattr(node, "col_offset", None) == 0 and not names & used else None

    # An atom stays whole: it is the designer's toolbox.
    return source if module.startswith(atoms.__name__) else edits.without_unused_imports(edits.edited(source, edit))


def _without_triton(source: str) -> str:
    tables = {
        name
        for statement in ast.parse(source).body
        if isinstance(statement, ast.Assign) and "TileTable" in edits.variables(statement)
        if "triton" in edits.mentioned(statement)
        for name in edits.defined(statement)
    }

    def unwanted(node: ast.AST | None) -> bool:
        return getattr(node, "id", None) in tables or (isinstance(node, ast.Constant) and node.value == "triton")

    return edits.edited(source, lambda node: edits.without(source, node, unwanted))


def _own_table(source: str, origin: str, name: str) -> str:
    """`cases.py` with one table, under the folder's name."""

    def is_name(node: ast.AST) -> bool:
        return isinstance(node, ast.keyword) and node.arg == "name" and getattr(node.value, "value", None) == origin

    [table] = next(edits.defined(each) for each in ast.parse(source).body if any(map(is_name, ast.walk(each))))

    def edit(node: ast.AST) -> str | None:
        if is_name(node):
            return f"name={json.dumps(name, ensure_ascii=False)}"
        if isinstance(node, ast.keyword) and node.arg in _RIVALS:
            return ""
        return f"CASES = ({table},)" if edits.defined(node) == {"CASES"} else None

    return '"""Shapes, inputs and tolerances."""' + edits.edited(source, edit).split('"""', 2)[2]


def _relinked(module: str, home: str, node: ast.AST) -> str | None:
    """An import of something that was copied, as an import of the copy."""
    if module == home and isinstance(node, ast.Name) and node.id == "__name__":
        return "__package__"
    if not isinstance(node, ast.ImportFrom) or _imported(module, node)[0][0] not in _originals():
        return None
    here = _place(module, home).parent.parts
    groups = defaultdict(list)
    for other, whole, alias in _imported(module, node):
        parts = [part for part in _place(other, home).parts if part != "__init__"]
        parts = parts[:-1] if whole else parts
        inside = tuple(parts[: len(here)]) == here
        prefix = "." + ".".join(parts[len(here) :]) if inside else "." * (len(here) + 1) + ".".join(parts)
        groups[prefix].append(ast.unparse(alias))
    lines = [f"from {prefix} import {', '.join(names)}" for prefix, names in sorted(groups.items())]
    return ("\n" + " " * node.col_offset).join(lines)
