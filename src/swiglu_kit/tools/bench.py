"""Times an operator beside its peers and the hardware's limit. Our results are checked in the same run."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from swiglu_kit.tiles import Shape, Tiles
from swiglu_kit.tools import check, timing
from swiglu_kit.tools.rows import Row
from swiglu_kit.tools.trial import Trial


def bench(trial: Trial, passes: Sequence[str] | None = None) -> list[Row]:
    rows = []
    for pass_ in passes or trial.cases.passes:
        rows += (_simulated if check.simulated(trial) else _measured)(trial, pass_)
    for row in rows:
        peers = [r.time_us for r in rows if r.role == "peer" and r.span == row.span and r.time_us]
        whole = row.role == "total" or not any(r.role == "total" and r.span == row.span for r in rows)
        if peers and row.time_us and row.role in ("ours", "total") and whole:
            row.speedup = min(peers) / row.time_us
    return rows


def total_us(parts: list[Row]) -> float | None:
    times = [part.time_us for part in parts]
    return sum(filter(None, times)) if times and all(times) else None


def _fitted(tiles: Tiles, itemsize: int, shape: Shape) -> Tiles:
    return tiles.fitted(tiles.bucket(shape), itemsize)


def published_rows(trial: Trial, pass_: str, timer: check.Timer) -> list[Row]:
    """Our kernels at the published settings, cut down to the shape: the cost model charges for absent rows."""
    with contextlib.ExitStack() as stack:
        for table, tiles in trial.cases.published.items():
            stack.enter_context(table.overridden(functools.partial(_fitted, tiles)))
        _, launches = check.recorded(trial, pass_, trial.ours(), compute=False)
    return [timer.add(Row.of(trial, pass_, launch.kernel.name), launch) for launch in launches]


def _simulated(trial: Trial, pass_: str) -> list[Row]:
    row = functools.partial(Row.of, trial, pass_, span=pass_, timing="simulated")
    with check.Timer() as timer:
        ours = check.simulated_rows(trial, pass_, check.DEFAULT, timer)
        published = published_rows(trial, pass_, timer) if trial.cases.published else []
    for part in ours:
        part.span, part.role = pass_, "ours"
    rows = list(ours)
    if len(ours) > 1:
        rows.append(row("total", role="total", time_us=total_us(ours)))
    if published:
        failure = next((part.note for part in published if part.note), None)
        rows.append(row("published", role="peer", time_us=total_us(published), note=failure))
    for baseline in trial.cases.baselines:
        if (baseline.pass_, baseline.shape) == (pass_, trial.shape) and trial.dtype == torch.bfloat16:
            rows.append(row("baseline", role="peer", time_us=baseline.time_us))
    return [*rows, row("limit", role="limit", time_us=check.pass_limit_us(trial, pass_), timing=None)]


def peers_of(trial: Trial) -> dict[str, Callable[..., Any]]:
    peers = {}
    if trial.cases.eager is not None:
        peers["eager"] = trial.cases.eager
        if trial.device.type == "cuda":
            torch.compiler.reset()
            peers["torch.compile"] = torch.compile(trial.cases.eager, dynamic=False)
    for name, function in trial.cases.peers(trial.device).items():
        with contextlib.suppress(NotImplementedError):  # a peer's way to say that it does not take these inputs
            trial.forward(function)
            peers[name] = function
    return peers


def _measured(trial: Trial, pass_: str) -> list[Row]:
    """The inference forward, or a whole training step: peers differ in what their forward saves for the backward."""
    span = "forward" if pass_ == "forward" else "forward+backward"
    row = functools.partial(Row.of, trial, pass_, span=span, timing="measured")
    entrants: list[tuple[Row, Callable[..., Any]]] = []
    for variant in (variant for each, variant in check.runs(trial) if each == pass_):
        ours = row(variant.name or span, variant is check.DEFAULT and pass_ == "forward", role="ours")
        entrants.append((ours.judged(trial.check(pass_, **variant.keywords)), trial.ours(**variant.keywords)))
    entrants += [(row(name, role="peer"), function) for name, function in peers_of(trial).items()]

    calls = [functools.partial(trial.run, pass_, function) for _, function in entrants]
    forward_limit, size_us = check.pass_limit_us(trial, "forward"), check.size_us(trial, pass_)
    for (entry, function), call, time_us in zip(
        entrants, calls, timing.measure(calls, trial.device, size_us), strict=True
    ):
        entry.time_us, entry.peak_mib = time_us, timing.peak_mib(call, trial.device)
        if timing.is_small(size_us):
            bare = functools.partial(function, **trial.arguments) if pass_ == "forward" else call
            entry.wall_us = timing.wall_us(bare, trial.device)
    rows = [entry for entry, _ in entrants]
    if pass_ == "backward":
        time_us = check.measured_us(trial, pass_, trial.ours())
        rows.insert(0, row("backward", True, span="backward", role="ours", time_us=time_us))
    if forward_limit is not None:
        limit_us = forward_limit + (check.pass_limit_us(trial, pass_) or 0 if pass_ == "backward" else 0)
        rows.append(row("limit", role="limit", time_us=limit_us, timing=None))
    return rows
