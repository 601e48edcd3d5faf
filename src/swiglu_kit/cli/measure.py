"""`swiglu check` and `swiglu bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from swiglu_kit.cli import options, report
from swiglu_kit.cli import sweep as sweeping
from swiglu_kit.tools import bench as benching
from swiglu_kit.tools import check as checking
from swiglu_kit.tools import pictures
from swiglu_kit.tools.rows import Row
from swiglu_kit.tools.trial import Trial


def _finish(rows: Sequence[Row]) -> None:
    if any(row.passed is False for row in rows):
        raise typer.Exit(1)


def check(
    operators: options.Operators = None,
    backend: options.Backend = None,
    shape: options.ShapeText = None,
    model: options.ModelPath = None,
    dtype: options.Dtype = "bfloat16",
    as_json: options.Json = False,
) -> None:
    """Run kernels against their goldens, and print error, tolerance and time."""
    selected = options.operators(operators)
    changes, element = options.changes(selected, shape, model), options.dtype(dtype)
    backend, device = options.target(backend, selected)
    with options.running():
        shapes = {c: options.checked_shape(c, changes[c], backend, device) for c in changes}
    report.introduce(backend, device, as_json)
    with options.running():
        rows = checking.check(Trial(cases, sizes, backend, device, element) for cases, sizes in shapes.items())
    report.show(rows, as_json, report.CHECK)
    _finish(rows)


def bench(
    operators: options.Operators = None,
    backend: options.Backend = None,
    shape: options.ShapeText = None,
    model: options.ModelPath = None,
    dtype: options.Dtype = "bfloat16",
    only: Annotated[str | None, typer.Option("--pass", help="forward or backward. Default: both.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the times: .png, .svg or .pdf.")] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the simulated cores' timeline; .json is for Perfetto.")
    ] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Time many drawn cases, and print the worst first.")] = False,
    seed: Annotated[int, typer.Option(help="Which cases --sweep draws.")] = 0,
    count: Annotated[int, typer.Option(min=1, help="Cases that --sweep draws for each operator.")] = 15,
    as_json: options.Json = False,
) -> None:
    """Time kernels beside their peers and the hardware's limit."""
    if sweep and (shape or model or only or trace or dtype != "bfloat16"):
        options.refuse("--sweep draws its own cases, so it takes no --shape, --model, --dtype, --pass or --trace")
    selected = options.operators(operators)
    changes, element = options.changes(selected, shape, model), options.dtype(dtype)
    backend, device = options.target(backend, selected)
    if backend == "triton" and device.type == "cpu":
        options.refuse("Triton's interpreter has no time worth measuring; bench needs a GPU for this backend")
    if sweep:
        return _finish(sweeping.run(selected, backend, device, count, seed, plot, as_json))
    if only is not None:
        valid = dict.fromkeys(pass_ for cases in changes for pass_ in cases.passes)
        changes = {cases: sizes for cases, sizes in changes.items() if only in cases.passes}
        if not changes:
            options.refuse(f"there is no pass {only!r}; the passes are {', '.join(valid)}")
    if trace and (backend, device.type) != ("ascend", "cpu"):
        options.refuse("--trace draws the cost model's timeline, so it needs --backend ascend and a host with no NPU")
    if plot and trace and plot.resolve() == trace.resolve():
        options.refuse("--plot and --trace name the same file")
    rows: list[Row] = []
    timelines: list[pictures.Timeline] = []
    with options.running():
        for kind, path in ("plot", plot), ("trace", trace):
            if path:
                pictures.check_target(path, kind)
        shapes = {c: options.timed_shapes(c, changes[c], backend, device, model) for c in changes}
    report.introduce(backend, device, as_json)
    with options.running():
        for cases in shapes:
            for each in shapes[cases]:
                trial = Trial(cases, each, backend, device, element)
                timed = benching.bench(trial, [only] if only else None)
                rows += timed
                timelines += _timelines(trial, timed) if trace else []
                del trial  # its tensors, before the next one's are made
    report.show(rows, as_json, report.BENCH)
    with options.running():
        if plot:
            pictures.plot(rows, plot, report.host(backend, device))
            print(f"Wrote {plot}")
        if trace:
            if timelines:
                pictures.trace(timelines, trace)
            print(f"Wrote {trace}" if timelines else f"No pass ran, so {trace} was not written")
    _finish(rows)


def _timelines(trial: Trial, rows: Sequence[Row]) -> list[pictures.Timeline]:
    """Of the passes whose every kernel could be timed."""
    broken = {row.pass_ for row in rows if row.default and row.time_us is None}
    return [pictures.timeline(trial, p) for p in dict.fromkeys(row.pass_ for row in rows) if p not in broken]
