"""`swiglu tune`."""

import dataclasses
import json
import time
from typing import Annotated, Any

import typer

from swiglu_kit.cli import options
from swiglu_kit.tiles import Tiles, shape_text
from swiglu_kit.tools import check
from swiglu_kit.tools import tune as tuning
from swiglu_kit.tools.rows import Row
from swiglu_kit.tools.trial import Trial
from swiglu_kit.tools.tune_search import Search
from swiglu_kit.tools.tune_target import Target, targets


def tune(
    operator: Annotated[str, typer.Argument(metavar="OPERATOR")],
    backend: options.Backend = None,
    shape: options.ShapeText = None,
    model: options.ModelPath = None,
    dtype: options.Dtype = "bfloat16",
    kernel: Annotated[list[str] | None, typer.Option(help="Tune only this kernel; may be repeated.")] = None,
    seconds: Annotated[int, typer.Option(min=1, help="Time to search, shared among the kernels.")] = 240,
    candidates: Annotated[int | None, typer.Option(min=1, help="Stop each kernel's search after this many.")] = None,
    published: Annotated[bool, typer.Option("--from-published", help="Start from the published settings.")] = False,
    in_place: Annotated[bool, typer.Option("--in-place", help="Store in a built-in operator's own folder.")] = False,
    as_json: options.Json = False,
) -> None:
    """Search tile settings, check the winner's numbers, and store it where later calls use it."""
    cases = options.operator(operator)
    changes, element = options.changes([cases], shape, model)[cases], options.dtype(dtype)
    backend, device = options.target(backend, [cases])
    if backend == "triton" and device.type == "cpu":
        options.refuse("Triton's interpreter has no time worth measuring; tune needs a GPU for this backend")
    if not any(table.backend == backend for table in cases.tables):
        options.refuse(f"{cases.name} has no tile settings for the {backend} backend")
    outcomes: list[tuning.Outcome] = []
    with options.running():
        sizes = options.timed_shapes(cases, changes, backend, device, model)[0]
        chosen = _selected(targets(Trial(cases, sizes, backend, device, element)), kernel, published)
        paths = [tuning.destination(target, in_place) for target in chosen]
        deadline = time.monotonic() + seconds
        for index, (target, path) in enumerate(zip(chosen, paths, strict=True)):
            share = max(deadline - time.monotonic(), 0) / (len(chosen) - index)
            print(f"Tuning {_label(target)} for up to {share:.0f} s. Ctrl-C keeps the best so far.")
            start = cases.published[target.table] if published else None
            progress = _Progress(time.monotonic() + share)
            outcomes.append(tuning.tune(target, path, share, start=start, candidates=candidates, progress=progress))
            deadline += max(time.monotonic() - progress.end, 0)  # checking is not searching
            if outcomes[-1].interrupted:
                break
    print(json.dumps(list(map(_as_json, outcomes)), indent=1) if as_json else "\n".join(map(_summary, outcomes)))
    raise typer.Exit(130 if outcomes[-1].interrupted else int(any(outcome.failed for outcome in outcomes)))


def _selected(found: list[Target], names: list[str] | None, published: bool) -> list[Target]:
    valid = list(dict.fromkeys(target.table.kernel for target in found))
    if not found:
        options.refuse("a call at this shape reads no tile settings")
    for name in names or ():
        if name not in valid:
            options.refuse(f"there is no kernel {name!r} at this shape; the kernels are {', '.join(valid)}")
    chosen = [target for target in found if target.table.kernel in (names or valid)]
    for target in chosen if published else ():
        if target.table not in target.trial.cases.published:
            options.refuse(f"kernel {target.table.kernel} has no published settings on this backend")
    return chosen


def _pairs(settings: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def _label(target: Target) -> str:
    return f"{target.table.kernel} at {shape_text(target.shape)}"


class _Progress:
    """A line for each candidate: its time, and how it differs from the best before it."""

    def __init__(self, end: float) -> None:
        self.end = end
        self._best: dict[str, Any] = {}

    def __call__(self, search: Search, tiles: Tiles, failure: str | None) -> None:
        settings = dataclasses.asdict(search.fitted(tiles))
        changed = _pairs({name: value for name, value in settings.items() if self._best.get(name) != value})
        result = "failed" if failure else f"{search.times[tiles]:.1f} µs"
        mark = "best" if tiles == search.best and not failure else ""
        left = max(self.end - time.monotonic(), 0)
        print(f"{len(search.times):4} {left:4.0f} s left {result:>11} {mark:4}  {changed}  {failure or ''}".rstrip())
        self._best = dataclasses.asdict(search.fitted(search.best))


def _timing(outcome: tuning.Outcome) -> str:
    return "simulated" if check.simulated(outcome.target.trial) else "measured"


def _speedup(outcome: tuning.Outcome) -> float | None:
    return outcome.start_us / outcome.time_us if outcome.start_us and outcome.time_us else None


def _summary(outcome: tuning.Outcome) -> str:
    result = f"{outcome.time_us:.1f} µs {_timing(outcome)}" if outcome.time_us else "no settings ran"
    if speedup := _speedup(outcome):
        result += f", {speedup:.2f}× the start's {outcome.start_us:.1f}"
    counts = f"{outcome.tried} timed, {outcome.crashed} of them failed, {outcome.pruned} pruned by the rules"
    if outcome.found_us and not outcome.stored_in:
        counts += f", the fastest {outcome.found_us:.1f} µs"
    lines = [f"{_label(outcome.target)}: {result} ({counts})"]
    lines += [_pairs(dataclasses.asdict(outcome.tiles))] if outcome.tiles else []
    lines += [f"checked against the golden, and stored in {outcome.stored_in}" if outcome.stored_in else "not stored"]
    return "\n  ".join(lines) + (f": {outcome.note}" if outcome.note else "")


def _as_json(outcome: tuning.Outcome) -> dict[str, Any]:
    target = outcome.target
    row = Row.of(target.trial, target.pass_, target.table.kernel, True, time_us=outcome.time_us, note=outcome.note)
    row.timing, row.speedup = _timing(outcome), _speedup(outcome)
    row.passed = False if outcome.failed else True if outcome.stored_in else None
    return row.as_json() | {
        "start_us": outcome.start_us,
        "found_us": outcome.found_us,
        "settings": outcome.tiles and dataclasses.asdict(outcome.tiles),
        "stored_in": outcome.stored_in and str(outcome.stored_in),
        **{name: getattr(outcome, name) for name in ("tried", "crashed", "pruned")},
    }
