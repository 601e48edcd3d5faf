"""`swiglu check` and `swiglu bench`."""

import sys

import commands
import pytest
import torch
from commands import swiglu
from support import backends

from swiglu_kit import KernelError, kernel_registry
from swiglu_kit.backends import choose
from swiglu_kit.backends.ascend import calculator, simulator
from swiglu_kit.ops.swiglu import on_torch

KEYS = {"op", "pass", "backend", "kernel", "default", "shape", "time_us", "timing"}


def rows_of(command, status=0):
    rows = commands.rows_of(command, status=status)
    assert rows and all(row.keys() >= KEYS for row in rows)
    return rows


def test_check_on_each_backend(target):
    rows = rows_of(f"check swiglu --backend {target.backend} --shape m=5,n=96")
    timing = {"ascend": "simulated", "triton": None}[target.backend] if target.interpreted else "measured"
    for row in rows:
        assert (row["op"], row["backend"], row["shape"]) == ("swiglu", target.backend, {"m": 5, "n": 96})
        assert row["passed"] and 0 < row["error"] <= row["tolerance"]
        assert (row["timing"], row["time_us"] is None) == (timing, timing is None)
    assert [row["pass"] for row in rows if row["default"]] == ["forward", "backward"]
    assert [row["pass"] for row in rows if not row["default"]] == ([] if target.backend == "torch" else ["forward"])


def test_the_table_has_every_operator_and_fits_80_columns():
    lines = swiglu("check --backend torch --shape m=4,k=64,n=64,h=64,i=64").stdout.splitlines()
    assert [line.split()[0] for line in lines if " m=4" in line or ",m=4" in line] == kernel_registry.names()
    assert max(map(len, lines[1:])) <= 80
    passed = sum(line.endswith(" pass") for line in lines)
    assert lines[-1] == f"{passed} of {passed} kernels match their goldens."


@pytest.mark.parametrize("command", ["check", "bench"])
def test_an_output_that_is_never_written_fails(command, monkeypatch):
    monkeypatch.setattr(on_torch, "forward", lambda *_: print("chatter"))
    line = f"{command} silu --backend torch --shape m=2,n=64"
    assert [(row["pass"], row["passed"]) for row in rows_of(line, 1) if row["passed"] is not None] == [
        ("forward", False),
        ("backward", True),
    ]
    assert "FAIL" in swiglu(line, status=1).stdout


@backends("ascend")
@pytest.mark.parametrize("error", [KernelError, TimeoutError])
def test_a_kernel_that_fails_is_a_failed_row_with_its_message(simulated, monkeypatch, error):
    def fail(*_, **__):
        raise error("size [524288] exceeds [/bold]")

    monkeypatch.setattr(simulator, "run", fail)
    assert "size [524288] exceeds [/bold]" in swiglu("check silu --backend ascend", status=1).stdout


def test_a_failure_on_a_device_ends_the_check_with_a_report(monkeypatch):
    def fail(*_):
        raise KernelError("kernel backward failed: the vendor's words")

    monkeypatch.setattr(on_torch, "backward", fail)
    first, *rest = swiglu("check silu swiglu --backend torch --shape m=2,n=8", status=1).stdout.splitlines()
    assert f"torch {torch.__version__}" in first and "swiglu-kit 0." in first
    assert "silu, backward: kernel backward failed: the vendor's words" in rest
    assert rest[-1] == "1 of 2 kernels match their goldens."
    assert "the vendor's words" in swiglu("bench silu --backend torch --shape m=2,n=8", status=1).stderr


@backends("ascend")
def test_bench_in_the_simulator(simulated):
    rows = rows_of("bench fused_swiglu --backend ascend --shape m=16,k=64,n=64")
    time_us = {(row["pass"], row["kernel"]): row["time_us"] for row in rows}
    backward = [row for row in rows if row["default"] and row["pass"] == "backward"]
    assert len(backward) == 3 and all(row["passed"] and row["timing"] == "simulated" for row in backward)
    assert time_us["backward", "total"] == pytest.approx(sum(row["time_us"] for row in backward))
    assert 0 < time_us["forward", "limit"] < time_us["forward", "forward"]
    assert rows[0]["speedup"] == pytest.approx(time_us["forward", "published"] / time_us["forward", "forward"])


def test_bench_beside_eager_torch():
    rows = rows_of("bench silu --backend torch --shape m=8,n=64 --dtype float32")
    assert [row["pass"] for row in rows if row["default"]] == ["forward", "backward"]
    assert [row["span"] for row in rows if row["kernel"] == "eager"] == ["forward", "forward+backward"]


@backends("torch")
def test_with_no_accelerator_and_no_simulator_torch_runs_and_says_why(target, monkeypatch):
    monkeypatch.setattr("swiglu_kit.cli.options._accelerator", lambda: target.device)
    monkeypatch.setattr(calculator, "missing_requirement", lambda: "it needs g++")
    result = swiglu("check silu --shape M=2,n=64")
    assert "Backend torch" in result.stdout
    assert "Using the torch backend, since it needs g++" in result.stderr
    assert "it needs g++" in swiglu("check silu --backend ascend", status=2).stderr


def test_an_accelerator_that_gets_plain_torch_is_told_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(UserWarning, match="plain torch on cuda:7.*`cuda` extra"):
        assert choose.__wrapped__(None, torch.device("cuda:7")) == "torch"


def test_a_missing_triton_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "install swiglu-kit's `cuda` extra" in swiglu("check silu --backend triton", status=2).stderr


@pytest.mark.parametrize("command", ["check", "bench"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("geglu", "the operators are fused_swiglu, "),
        ("--backend cuda", "the backends are ascend, triton, torch"),
        ("swiglu --shape k=64", "--shape names 'k'; the dimensions are m, n"),
        ("swiglu --shape m=0", "a positive whole number"),
        ("swiglu --shape 700x512", "such as m=700"),
        ("swiglu --shape m=1,m=2", "gives m twice"),
        ("swiglu --dtype int8", "the dtypes are float32, float16, bfloat16"),
        ("silu --backend torch --shape m=1000000000,n=1000000", "memory"),
    ],
)
def test_usage_errors(command, arguments, message):
    result = swiglu(f"{command} {arguments} --json", status=2)
    assert message in result.stderr
    assert result.stdout == ""
