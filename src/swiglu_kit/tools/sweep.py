"""Times operators against their best peer on many cases that nobody tuned for, through every interface."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from swiglu_kit.cases import Cases
from swiglu_kit.nn import SwiGLUMLP
from swiglu_kit.tools import bench, check, timing
from swiglu_kit.tools.rows import Row
from swiglu_kit.tools.sweep_points import Point, points, weights_of
from swiglu_kit.tools.trial import Trial

_ROUNDS = 11
_MOST_FLOPS = {"accelerator": 5e12, "simulator": 6e10, "cpu": 6e9}  # to keep a case to seconds
_SIMULATED_WEIGHT_BYTES = 17e6  # PyPTO unrolls every cube tile of a loop iteration: larger weights compile for minutes
FEW_TOKENS = 32  # per expert


@dataclass
class SweepRow(Row):
    sizes: str = ""
    dtype: str = ""
    layout: str | None = None
    routing: str | None = None
    interface: str = ""
    peer: str | None = None
    peer_us: float | None = None
    peer_wall_us: float | None = None


def _interfaces(cases: Cases, backend: str, device: torch.device) -> list[str]:
    module = ["module"] if cases.name == "swiglu_mlp" else []
    if backend == "torch":  # the FP32 reference is not for speed, but a module must stay fast where it has no kernel
        return module
    plain = ["function", *(["autograd"] if "backward" in cases.passes else [])]
    if device.type == "cpu":
        return plain if cases.published else []
    return plain + module + (["torch.compile", "CUDA graph"] if device.type == "cuda" else [])


def plan(selected: Sequence[Cases], backend: str, device: torch.device, count: int, seed: int) -> list[Point]:
    place = "accelerator" if device.type != "cpu" else "simulator" if backend == "ascend" else "cpu"
    weights = _SIMULATED_WEIGHT_BYTES if place == "simulator" else math.inf
    found = [
        point
        for cases in selected
        if (interfaces := _interfaces(cases, backend, device))
        for point in points(cases, interfaces, count, seed, _MOST_FLOPS[place], weights)
    ]
    if not found:
        raise ValueError(f"on the {backend} backend, none of these operators has a peer to be swept against")
    return found


def _module(trial: Trial) -> Callable[..., Any]:
    arguments = trial.arguments
    module = SwiGLUMLP(trial.shape["h"], trial.shape["i"], bias="b_gate" in arguments, device="meta")
    state = {f"{name[2:]}_proj.weight": arguments[name].T for name in arguments if name.startswith("w_")}
    state |= {f"{name[2:]}_proj.bias": arguments[name] for name in arguments if name.startswith("b_")}
    module.load_state_dict(state, assign=True)
    return lambda x, **_: module(x)


def _ours(trial: Trial, interface: str) -> Callable[..., Any]:
    if interface == "module":
        return _module(trial)
    if interface == "torch.compile":
        return functools.partial(torch.compile(trial.cases.function, fullgraph=True), backend=trial.backend)
    return trial.ours()


def _measure(row: SweepRow, trial: Trial) -> None:
    peers = bench.peers_of(trial)
    functions = [_ours(trial, row.interface), *peers.values()]
    calls = [functools.partial(trial.run, row.pass_, function) for function in functions]
    if trial.backend != "torch":  # there the module is plain PyTorch, and has its rounding
        row.judged(trial.verdicts(row.pass_, calls[0]()))
    size_us = 0.0 if row.interface == "CUDA graph" else check.size_us(trial, row.pass_)
    row.time_us, *times = timing.measure(calls, trial.device, size_us, _ROUNDS)
    row.peer_us, row.peer = min(zip(times, peers, strict=True))
    if row.interface != "CUDA graph" and timing.is_small(size_us):
        row.wall_us, *walls = (timing.wall_us(call, trial.device, repeats=10) for call in calls)
        row.peer_wall_us = min(walls)


def _simulate(row: SweepRow, trial: Trial) -> None:
    """Times alone: the interpreter would take minutes over each case's numbers."""
    with check.Timer() as timer:
        _, launches = check.recorded(trial, row.pass_, trial.ours(), compute=False)
        ours = [timer.add(Row.of(trial, row.pass_, launch.kernel.name), launch) for launch in launches]
        published = bench.published_rows(trial, row.pass_, timer)
    row.time_us, row.peer_us, row.peer = bench.total_us(ours), bench.total_us(published), "published"
    row.note = next((part.note for part in ours + published if part.note), None)
    row.passed = False if row.time_us is None else None


def run(point: Point, backend: str, device: torch.device) -> SweepRow:
    trial = point.trial(backend, device)
    simulated = check.simulated(trial)
    span = point.pass_ if simulated or point.pass_ == "forward" else "forward+backward"
    row = SweepRow(point.cases.name, point.pass_, backend, span, False, dict(point.shape), span=span, role="ours")
    row.sizes, row.dtype, row.interface = point.sizes, str(point.dtype).removeprefix("torch."), point.interface
    row.layout = point.layout if weights_of(trial) else None
    row.routing = ("skewed" if point.skewed else "even") if "group_list" in trial.arguments else None
    row.timing = "simulated" if simulated else "measured"
    (_simulate if simulated else _measure)(row, trial)
    row.speedup = row.peer_us / row.time_us if row.peer_us and row.time_us else None
    return row


def geometric_means(rows: Sequence[SweepRow]) -> dict[str, tuple[float, int]]:
    """Each operator's and span's mean ratio, with its number of cases."""
    groups = defaultdict(list)
    for row in rows:
        if row.speedup:
            groups[f"{row.op} {row.span}"].append(row.speedup)
            if row.routing and row.shape["m"] <= FEW_TOKENS * row.shape["e"]:
                groups[f"{row.op}, up to {FEW_TOKENS} tokens per expert"].append(row.speedup)
    return {name: (statistics.geometric_mean(ratios), len(ratios)) for name, ratios in sorted(groups.items())}
