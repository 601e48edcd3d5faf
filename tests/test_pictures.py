"""`swiglu bench --plot` and `--trace`."""

import json

import pytest
from commands import rows_of, swiglu
from support import backends

from swiglu_kit.tools import pictures
from swiglu_kit.tools.rows import Row

matplotlib = pytest.importorskip("matplotlib")
ROWS = [
    Row("$a_$ 算子", "forward", "ascend", kernel, True, {"m": 1}, time_us, "simulated", span="forward", role=role)
    for kernel, time_us, role in [
        ("mine", 12.5, "ours"),
        ("theirs", 30, "peer"),
        ("broken", None, "peer"),
        ("limit", 7, "limit"),
    ]
]


def test_the_plot_has_ours_the_peers_and_the_limit(tmp_path):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        pictures.plot(ROWS, tmp_path / "a.svg", "caption")
    text = (tmp_path / "a.svg").read_text(encoding="utf-8")
    assert all(
        part in text
        for part in ("$a_$ 算子", "mine", "12.5", "theirs", "30.0", "did not run", "limit 7.0", "simulated")
    )


@pytest.mark.parametrize(("name", "start"), [("图 1.PNG", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.svg", b"<?xml")])
def test_a_plot_replaces_a_plot_but_a_trace_does_not(tmp_path, name, start):
    pictures.plot(ROWS, tmp_path / name, "first")
    first = (tmp_path / name).read_bytes()
    pictures.plot(ROWS[:1], tmp_path / name, "second")
    assert first.startswith(start) and (tmp_path / name).read_bytes() != first
    with pytest.raises(ValueError, match="left alone"):
        pictures.check_target(tmp_path / name, "trace")
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("name", "message"), [("photo.png", "left alone"), ("DESIGN.md", "must end in"), ("no/a.png", "no folder")]
)
def test_other_files_are_left_alone(tmp_path, name, message):
    for existing in "photo.png", "DESIGN.md":
        (tmp_path / existing).write_text("mine")
    result = swiglu("bench silu --backend torch --plot", tmp_path / name, status=2)
    assert message in result.stderr and not result.stdout
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine", "mine"]


def test_only_the_simulator_has_a_trace(tmp_path):
    assert "--backend ascend" in swiglu("bench silu --backend torch --trace", tmp_path / "a.png", status=2).stderr


@backends("ascend")
def test_the_trace_is_the_timeline_that_was_timed(simulated, tmp_path):
    command, path = "bench swiglu_ffn_w8a8 --backend ascend --shape m=2,h=128,i=64", tmp_path / "config.json"
    path.write_text('{"hidden_size": 64}')
    assert "left alone" in swiglu(command, "--trace", path, status=2).stderr
    path.write_text("")
    ours = rows_of(command, "--trace", path, "--plot", tmp_path / "plot.png")[0]
    tasks = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {task["cat"] for task in tasks} == {"cube", "vector"}
    assert max(task["ts"] + task["dur"] for task in tasks) == pytest.approx(ours["time_us"])
    pictures.check_target(path, "trace")
    swiglu(command, "--trace", tmp_path / "trace.png")
    for name in "plot.png", "trace.png":
        pixels = pytest.importorskip("matplotlib.image").imread(tmp_path / name)
        assert (pixels[..., 2] - pixels[..., 0] > 0.5).any()  # the blue of our bar, and of the cube's tasks
