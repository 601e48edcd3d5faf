"""`swiglu new`, and the commands on a designer's own folder."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import edit, forward_only, new_folder, rows_of, swiglu
from support import backends
from torch.utils.flop_counter import FlopCounterMode

import swiglu_kit
from swiglu_kit import folders, kernel_registry
from swiglu_kit.tools import derive

SILU_ATOM = "gate / (pypto.exp(gate * -1.0) + 1.0)"
SILU_GOLDEN = "gate / (1 + torch.exp(-gate))"


def missed(target, folder, pass_="forward"):
    [cases] = folders.load(folder)
    return [verdict.name for verdict in target.trial(cases, cases.ragged[0]).check(pass_) if not verdict.passed]


@backends("ascend")
@pytest.mark.parametrize("origin", kernel_registry.names())
def test_a_new_folder_passes_and_runs_its_own_atom_and_golden(target, numbers_only, tmp_path, origin):
    folder = new_folder(tmp_path, origin)
    assert not [name for pass_ in kernel_registry.get_op(origin).cases.passes for name in missed(target, folder, pass_)]
    edit(folder / "swiglu_pypto.py", SILU_ATOM, SILU_ATOM.replace("-1.0", "-2.0"))
    assert missed(target, folder)
    edit(folder / "golden/swiglu.py", SILU_GOLDEN, SILU_GOLDEN.replace("-gate", "-2 * gate"))
    assert not missed(target, folder)


@pytest.mark.parametrize("origin", kernel_registry.names())
def test_a_folder_has_no_triton_and_no_import_of_what_it_was_copied_from(origin):
    files = derive.files(kernel_registry.get_op(origin).cases, 'a "b" \\ {c}')
    assert files.keys() >= {"kernels_pypto.py", "swiglu_pypto.py", "on_ascend.py", "cases.py", "tiles.json"}
    home = Path(sys.modules[kernel_registry.get_op(origin).cases.function.__module__].__file__).parent
    assert ("DESIGN.md" in files) == (home / "DESIGN.md").exists()
    for name, text in files.items():
        if name.endswith(".md"):
            assert set(re.findall(r"\]\((?!#|\w+:)([^)]*)\)", text)) <= files.keys()
        else:
            assert not re.search(r"(?i)triton|swiglu_kit\.(ops|atoms|golden)", text), name
            compile(text, name, "exec")


@backends("ascend")
def test_the_folders_own_test_runs_wherever_it_is_moved(target, tmp_path):
    folder = new_folder(tmp_path, "gmm_swiglu_quant").rename(tmp_path / "moved 到-here")
    command = [sys.executable, "-m", "pytest", folder, "-q", "-k", "256"]
    assert "1 passed" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout


@backends("ascend")
def test_check_times_the_edited_atom_and_tune_stores_in_the_folder(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, options = forward_only(new_folder(tmp_path, "silu")), "--backend ascend --shape m=16,n=256"
    [before] = rows_of("check", folder, options)
    assert (before["op"], before["passed"], before["warnings"]) == (folder.name, True, [])
    edit(folder / "swiglu_pypto.py", SILU_ATOM, "gate / (pypto.exp(pypto.log(pypto.exp(gate * -1.0))) + 1.0)")
    if target.interpreted:
        assert rows_of("check", folder, options)[0]["time_us"] > before["time_us"]
    slow = {
        "backend": "ascend",
        "kernel": "forward",
        "shape": {"m": 16, "n": 256},
        "settings": {"vec_m": 1, "vec_n": 64},
    }
    (folder / "tiles.json").write_text(json.dumps({"format": 1, "entries": [slow]}))
    [tuned] = rows_of("tune", folder, options, "--candidates 2")
    assert tuned["stored_in"] == str(folder / "tiles.json")
    assert [path.name for path in tmp_path.iterdir()] == [folder.name]


def test_folders_collide_neither_with_the_built_in_nor_with_one_another(tmp_path):
    made = [new_folder(tmp_path / parent, "silu", "silu") for parent in "ab"]
    for folder, factor in zip(made, (2, 3), strict=True):
        edit(folder / "golden/swiglu.py", SILU_GOLDEN, f"{factor} * {SILU_GOLDEN}")
    functions = [swiglu_kit.silu, *(folders.load(folder)[0].function for folder in made)]
    x = torch.randn(3, 5)
    for factor, function in enumerate(functions, 1):
        # Under a dispatch mode, calls go through the operator that is registered with torch.library.
        with FlopCounterMode(display=False):
            torch.testing.assert_close(function(x), factor * torch.nn.functional.silu(x))


def test_a_new_forward_with_the_old_derivative_is_warned_of(tmp_path):
    folder = new_folder(tmp_path, "fused_swiglu")
    edit(folder / "golden/swiglu.py", SILU_GOLDEN, "torch.nn.functional.gelu(gate)")
    forward, backward, _ = rows_of("check", folder, "--backend torch --shape m=8,k=16,n=16")
    assert backward["passed"] and "not the derivative of golden (autograd gives other dx, dw_gate, db_gate)" in str(
        backward["warnings"]
    )
    assert forward["warnings"] == ["this backend runs the golden, so the folder's PyPTO kernels went unchecked"]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("kernels_pypto.py", "def forward(", "def forward()(", "SyntaxError"),
        ("swiglu_pypto.py", "def silu(", "def silu（", "SyntaxError"),  # noqa: RUF001
        ("golden/swiglu.py", "def widen(", "def widen)(", "SyntaxError"),
        ("golden/swiglu.py", "torch.exp(-gate)", "torch.exp(-gat)", "NameError: name 'gat'"),
        ("golden/swiglu.py", "def silu(x: Tensor,", "def silu(z: Tensor,", "does not take the cases' inputs"),
        ("on_ascend.py", "from . import tiles", "from .tyles import tiles", "the folder has no tyles.py"),
        ("cases.py", "from swiglu_kit.tiles import Shape", "import no_such_thing", "no_such_thing"),
    ],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, file, old, new, message):
    folder = new_folder(tmp_path, "silu")
    line = edit(folder / file, old, new)
    error = swiglu("check", folder, "--backend torch --shape m=2,n=8", status=2).stderr
    assert message in error and f"{folder / file}:{line}" in error


@pytest.mark.parametrize(
    "part", ["__init__.py", "cases.py", "kernels_pypto.py", "on_ascend.py", "function.py", "tiles.py"]
)
def test_a_missing_part_is_named(tmp_path, part):
    folder = new_folder(tmp_path, "silu")
    (folder / part).unlink()
    assert part.removesuffix(".py") in swiglu("bench", folder, "--backend torch", status=2).stderr


def test_unknown_names_get_the_valid_ones(tmp_path):
    for command in ("new", tmp_path / "a/b", "--from geglu"), ("tune", tmp_path / "none"):
        assert ", ".join(kernel_registry.names()) in swiglu(*command, status=2).stderr
    assert not any(tmp_path.iterdir())
    assert (
        "its backends are ascend, torch"
        in swiglu("check", new_folder(tmp_path, "silu"), "--backend triton", status=2).stderr
    )


@pytest.mark.parametrize("typed", ["D", "d"])
def test_a_dimension_named_in_capitals(tmp_path, typed):
    cases = new_folder(tmp_path, "silu") / "cases.py"
    cases.write_text(cases.read_text(encoding="utf-8").replace('"n"', '"D"'), encoding="utf-8")
    assert rows_of("check", cases.parent, f"--backend torch --shape M=2,{typed}=24")[0]["shape"] == {"m": 2, "D": 24}


def test_a_folder_with_a_built_ins_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "swiglu check ./silu" in swiglu("new silu --from swiglu").stdout
    assert "write ./silu" in swiglu("check silu --backend torch --shape m=2,n=8").stderr
    assert rows_of("check ./silu --backend torch --shape m=2,n=8")[1]["output"] in ("dgate", "dup")


def test_new_overwrites_nothing_but_takes_an_empty_folder(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for taken in tmp_path, tmp_path / "notes":
        assert "already exists" in swiglu("new", taken, "--from silu", status=2).stderr
    assert "cannot write" in swiglu("new", tmp_path / "notes/op", "--from silu", status=2).stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes": "mine"}
    (tmp_path / "empty").mkdir()
    assert json.loads((new_folder(tmp_path, "silu", "empty") / "tiles.json").read_text())["entries"]


def test_an_interrupted_new_leaves_nothing(tmp_path, monkeypatch):
    write = Path.write_text

    def interrupted(path, *args, **kwargs):
        if path.name == "cases.py":
            raise KeyboardInterrupt
        return write(path, *args, **kwargs)

    monkeypatch.setattr(Path, "write_text", interrupted)
    swiglu("new", tmp_path / "op", "--from silu", status=130)
    assert not any(tmp_path.iterdir())
