"""`swiglu bench --sweep`: which cases it draws, and what it reports of them."""

import json

import pytest
import torch
from support import CPU, assert_right, backends, cases_of, operators
from typer.testing import CliRunner

from swiglu_kit.cli import app
from swiglu_kit.tools import sweep, sweep_points

GPU = torch.device("cuda")  # drawing cases touches no device


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(sweep_points, "MODELS", {"tiny": (64, 128, 2)})
    monkeypatch.setattr(sweep, "_MOST_FLOPS", dict.fromkeys(sweep._MOST_FLOPS, 2e7))


@operators()
def test_a_sweep_covers_every_factor(cases):
    points = sweep.plan([cases], "triton", GPU, 30, seed=1)
    assert points == sweep.plan([cases], "triton", GPU, 30, seed=1) != sweep.plan([cases], "triton", GPU, 30, seed=2)
    assert {point.dtype for point in points} == {torch.bfloat16, torch.float16}
    assert {point.layout for point in points} == {"weight.T", "[K, N]"}
    assert {point.pass_ for point in points} == set(cases.passes)
    assert {point.interface for point in points} >= {"function", "torch.compile", "CUDA graph"}
    assert {point.sizes for point in points} >= {"random", "unaligned", "DeepSeek-V3 expert"}
    rows = [point.shape["m"] for point in points]
    assert min(rows) <= 16 and 4096 < max(rows) <= 32768 and sum(17 <= m <= 512 for m in rows) >= 15


def test_the_simulator_gets_narrowed_weights_and_says_so():
    points = sweep.plan([cases_of("fused_swiglu")], "ascend", CPU, 30, seed=1)
    widths = {point.sizes: (point.shape["k"], point.shape["n"]) for point in points}
    assert widths["Qwen3-0.6B"] == (1024, 3072) and widths["Qwen3-8B, narrowed"] == (2048, 1536)
    assert all(point.shape["k"] * point.shape["n"] * 4 <= 17e6 for point in points)


@pytest.mark.parametrize("layout", ["weight.T", "[K, N]"])
def test_a_case_has_the_layout_and_routing_that_it_names(layout):
    shape = {"e": 4, "m": 50, "k": 64, "n": 128}
    point = sweep_points.Point(cases_of("gmm_swiglu_quant"), "forward", "", shape, torch.bfloat16, layout, True, "")
    trial = point.trial("torch", CPU)
    assert trial.arguments["weight"].stride(1 if layout == "weight.T" else 2) == 1
    assert trial.arguments["group_list"].tolist() == [24, 12, 8, 6]
    assert_right(trial)


def test_the_means_are_geometric_and_few_tokens_count_apart():
    rows = [
        sweep.SweepRow("gmm", "forward", "", "", False, {"e": 2, "m": m}, span="forward", speedup=ratio, routing="even")
        for m, ratio in [(2, 8.0), (64, 2.0), (65, 0.5)]
    ]
    assert sweep.geometric_means(rows) == {
        "gmm forward": (pytest.approx(2.0), 3),
        "gmm, up to 32 tokens per expert": (pytest.approx(4.0), 2),
    }


@backends("torch", "ascend")
def test_the_command_prints_the_worst_first_and_draws(target, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep_points, "_log_uniform", lambda low, high, draw: low)
    operator = "swiglu_mlp" if target.backend == "torch" else "silu"
    command = ["bench", operator, "--sweep", "--count", "2", "--backend", target.backend]
    monkeypatch.setattr("swiglu_kit.cli.options._accelerator", lambda: target.device)
    done = CliRunner().invoke(app, [*command, "--json", "--plot", str(tmp_path / "map.svg")])
    assert done.exit_code == 0, done.output
    rows = json.loads(done.stdout)
    assert [row["speedup"] for row in rows] == sorted(row["peer_us"] / row["time_us"] for row in rows)
    assert len(rows) == 2 and f"{operator} forward" in (tmp_path / "map.svg").read_text()
    assert "Geometric means" in CliRunner().invoke(app, command).stdout


def test_a_sweep_refuses_a_shape():
    done = CliRunner().invoke(app, ["bench", "--sweep", "--shape", "m=4"])
    assert done.exit_code == 2 and "draws its own cases" in done.output
