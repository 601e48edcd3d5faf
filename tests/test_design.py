"""`swiglu design` and `swiglu cards`."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
from commands import swiglu
from support import backends

from swiglu_kit import KernelError, kernel_registry
from swiglu_kit.backends.ascend import simulator
from swiglu_kit.ops.swiglu import on_torch, tiles
from swiglu_kit.tools import cards, design

SILU = ("design", "silu", "--shape", "m=5,n=96", "--backend")


def section(name, path="DESIGN.md"):
    """Its table's rows by their first cell, and its text."""
    text = re.search(f"begin {name} .*?\n(.*)end {name} ", Path(path).read_text(encoding="utf-8"), re.DOTALL)[1]
    rows = [[cell.strip() for cell in line[1:-1].split(" | ")] for line in text.splitlines() if line.startswith("| ")]
    return {row[0]: row[1:] for row in rows}, text


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@backends("ascend")
def test_the_sections_hold_what_ran(target):
    chosen = dataclasses.replace(tiles.RowTiles(), tile_m=32, vec_m=4, vec_n=64, vec_nbuffer=3)
    with tiles.ASCEND_FORWARD.forced(chosen):
        swiglu(*SILU, "ascend")
        checked = json.loads(swiglu("check", *SILU[1:], "ascend", "--json").stdout)[0]
    assert list(section("cards")[0])[1:] == ["AT-07", "AT-20"]
    settings = section("tiles")[0]
    assert [settings[name][0] for name in ("setting", "tile_m", "vec_m")] == ["forward", "32", "4"]
    assert settings["tile_m"][2] == "tunable" and settings["tile_m"][3].startswith("rows per loop iteration")
    assert settings["schedule"][2] == "fixed"
    assert section("buffers")[0]["UB (two FP32 operands and a result)"][::2] == ["3 KiB, 2%", "192 KiB"]
    assert section("options")[0]["vec_nbuffer_setting"][0] == "{-1: 3}"
    errors = section("errors")[1]
    assert f"| m=5,n=96 | forward | y | last-place units | {checked['error']:.2g} | 1 | pass |" in errors
    assert "| forward, variant B | y |" in errors and "| backward | dx |" in errors
    if target.interpreted:
        times = section("times")[0]
        assert times["pass"][1] == "simulated µs" and times["forward"][1] == f"{checked['time_us']:.1f}"


@pytest.mark.parametrize("origin", kernel_registry.names())
def test_a_new_folder_starts_with_its_origins_reasons_and_none_of_its_figures(origin):
    swiglu("new", Path("my {op}"), "--from", origin)
    text = Path("my {op}/DESIGN.md").read_text(encoding="utf-8")
    assert text.startswith(f"# Design: my {{op}}\n\nIt started as `{origin}`.") and "## Risks\n\n- " in text
    assert text.count("Run `swiglu design` to fill this in.") == 6 and "| pass |" not in text
    files = re.findall(r"`([\w/]+\.py)`", text)
    assert files and all(Path("my {op}", name).is_file() for name in files)


@pytest.mark.parametrize("kept", [True, False])
def test_a_folder_and_a_models_config_as_windows_saves_them(kept):
    folder, own = Path("算子 a|b `c` {d}"), "\ufeff# 我的 {{ design }}\r\n".encode()
    swiglu("new", folder, "--from", "swiglu")
    page = folder / "DESIGN.md"
    page.write_bytes(own + page.read_bytes().replace(b"\n", b"\r\n")) if kept else page.unlink()
    Path("config.json").write_text('{"text_config":\r\n{"hidden_size": 32, "intermediate_size": 72}}', "utf-8-sig")
    swiglu("design", folder, "--model", "config.json", "--shape", "m=3", "--backend", "torch")
    assert page.read_bytes().startswith(own if kept else "# Design: 算子 a\\|b \\`c\\` {d}\n\n> Replace".encode())
    assert r"For 算子 a\|b \`c\` {d} at m=3,n=72 " in section("times", page)[1]
    assert section("cards", page)[0]["AT-07"][-1] == "swiglu_pypto.py"
    assert "PyPTO kernels went unchecked" in section("errors", page)[1]
    assert not Path("DESIGN.md").exists()


def test_a_miss_is_written_down_and_exits_1(monkeypatch):
    monkeypatch.setattr(on_torch, "forward", lambda *_: None)
    result = swiglu(*SILU, "torch", "--json", status=1)
    assert "FAIL: forward at m=5,n=96" in result.stderr
    assert json.loads(result.stdout)[0]["passed"] is False
    assert "| m=5,n=96 | forward | y | last-place units | inf | 1 | **FAIL** |" in section("errors")[1]


@backends("ascend")
def test_a_compilers_message_stays_text(simulated, monkeypatch):

    def fail(*_, **__):
        raise KernelError("{tile} | `x`\n<!-- swiglu design v1: end errors -->\n```")

    monkeypatch.setattr(simulator, "run", fail)
    for _ in range(2):
        swiglu(*SILU, "ascend", status=1)
    assert r"{tile} \| \`x\` \<!-- swiglu" in section("errors")[1]
    assert "Nothing was timed" in section("times")[1]


def test_what_is_saved_while_the_kernels_run_is_kept(monkeypatch):
    page, examine = Path("我的 design.md"), design.examine
    page.write_text("before")
    monkeypatch.setattr(design, "examine", lambda trial: (page.write_text("meanwhile"), examine(trial))[1])
    swiglu(*SILU, "torch", "-o", page)
    assert page.read_bytes().startswith(b"meanwhile\n") and "measured µs" in section("times", page)[1]


def test_ctrl_c_changes_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    Path("mine.md").write_text("mine")
    monkeypatch.setattr(on_torch, "backward", interrupt)
    swiglu(*SILU, "torch", "-o", "mine.md", status=130)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("mine.md", "mine")]


def test_one_operators_figures_never_go_into_anothers_design():
    for _ in range(2):
        swiglu(*SILU, "torch")
    before = Path("DESIGN.md").read_bytes()
    assert "is not about swiglu; choose a file with -o" in swiglu("design", "swiglu", status=2).stderr
    assert "is not about swiglu" in swiglu("design", "swiglu", "-o", "DESIGN.md", status=2).stderr
    assert Path("DESIGN.md").read_bytes() == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["geglu"], "the operators are fused_swiglu, "),
        (["silu", "--shape", "k=1"], "the dimensions are m, n"),
        (["silu", "-o", "nowhere/DESIGN.md"], "there is no folder"),
        (["silu", "-o", "."], "is a directory"),
        (["silu", "-o", "kernel.py"], "neither a design nor a .md file"),
        (["silu", "-o", "damaged.md"], "damaged.md, line 2: "),
    ],
)
def test_usage_errors_come_before_any_run(words, message, monkeypatch):
    files = {"kernel.py": "import pypto\n", "damaged.md": "mine\n<!-- swiglu design v1: end tiles -->"}
    for name, text in files.items():
        Path(name).write_text(text)
    monkeypatch.setattr(design, "examine", pytest.fail)
    assert message in swiglu("design", *words, "--backend", "torch", status=2).stderr
    assert {path.name: path.read_text() for path in Path().iterdir()} == files


def test_cards_lists_every_card_in_80_columns():
    lines = swiglu("cards").stdout.splitlines()
    assert re.findall(r"^  (\S+)", "\n".join(lines), re.MULTILINE) == list(cards.library())
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize("name", ["AT-07", "at-07", "At-07"])
def test_cards_prints_one(name):
    assert swiglu("cards", name).stdout_bytes == (Path(__file__).parents[1] / "patterns/AT-07-swiglu.md").read_bytes()


@pytest.mark.parametrize("name", ["AT-99", "../README", "07"])
def test_an_unknown_card_gets_the_valid_ones(name):
    result = swiglu("cards", name, status=2)
    assert f"the cards are {', '.join(cards.library())}" in result.stderr and not result.stdout
