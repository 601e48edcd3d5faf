"""The tree's shape: what each operator folder has, and which way imports go."""

import ast
from pathlib import Path

import pytest
from plant_faults import FAULTS, planted

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/swiglu_kit"
PARTS = {"__init__.py", "cases.py", "tiles.py", "tiles.json", "kernels_pypto.py", "DESIGN.md"}
PARTS |= {"on_ascend.py", "on_triton.py", "on_torch.py"}


def imports(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers(files, *modules):
    prefixes = tuple(f"{module}." for module in modules)
    return [file for file in files if any(f"{name}.".startswith(prefixes) for name in imports(file))]


@pytest.mark.parametrize("folder", sorted(path.parent.name for path in ROOT.glob("ops/*/__init__.py")))
def test_every_operator_folder_has_every_part(folder):
    assert {path.name for path in (ROOT / "ops" / folder).iterdir()} >= PARTS
    assert (ROOT / "golden" / f"{folder}.py").is_file() and (ROOT / "tests" / f"test_{folder}.py").is_file()


def test_imports_go_one_way():
    above = []
    for layer, files in {
        "cli": [],
        "tools": PACKAGE.glob("tools/*.py"),
        "ops": ROOT.glob("ops/*/*.py"),
        "backends": [*PACKAGE.glob("backends/**/*.py"), *PACKAGE.glob("atoms/*.py")],
    }.items():
        assert not importers(files, *above)
        above.append(f"swiglu_kit.{layer}")


def test_a_golden_imports_torch_alone():
    assert {name.partition(".")[0] for file in ROOT.glob("golden/*.py") for name in imports(file)} == {
        "torch",
        "collections",
    }


def test_only_the_ascend_path_uses_pypto():
    """Its licence covers software for Huawei processors only."""
    users = importers([*PACKAGE.rglob("*.py"), *ROOT.glob("ops/*/*.py")], "pypto")
    assert users and all(file.stem.endswith("_pypto") or file.parent.name == "ascend" for file in users)


def test_every_planted_fault_still_fits_its_kernel():
    """`make faults` is too slow for CI, so this says when an edit to a kernel needs one to its table."""
    sources = {fault: (ROOT if fault.file.startswith("ops/") else PACKAGE) / fault.file for fault in FAULTS}
    assert not [fault.label for fault, file in sources.items() if planted(file.read_text("utf-8"), fault) is None]
