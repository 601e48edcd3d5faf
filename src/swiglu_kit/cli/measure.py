"""`swiglu check` and `swiglu bench`."""

from typing import Annotated

import torch
import typer

from swiglu_kit.cli import options, report
from swiglu_kit.tools import bench as benching
from swiglu_kit.tools import check as checking
from swiglu_kit.tools.rows import Row
from swiglu_kit.tools.trial import Trial


def _finish(rows: list[Row], device: torch.device, as_json: bool, table: report.Layout) -> None:
    report.show(rows, device, as_json, table)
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
        shapes = {c: options.resized(c.quick if device.type == "cpu" else c.reference, changes[c]) for c in changes}
        rows = checking.check(Trial(cases, sizes, backend, device, element) for cases, sizes in shapes.items())
    _finish(rows, device, as_json, report.CHECK)


def bench(
    operators: options.Operators = None,
    backend: options.Backend = None,
    shape: options.ShapeText = None,
    model: options.ModelPath = None,
    dtype: options.Dtype = "bfloat16",
    only: Annotated[str | None, typer.Option("--pass", help="forward or backward. Default: both.")] = None,
    as_json: options.Json = False,
) -> None:
    """Time kernels beside their peers and the hardware's limit."""
    selected = options.operators(operators)
    changes, element = options.changes(selected, shape, model), options.dtype(dtype)
    backend, device = options.target(backend, selected)
    if backend == "triton" and device.type == "cpu":
        options.refuse("Triton's interpreter has no time worth measuring; bench needs a GPU for this backend")
    if only is not None:
        valid = dict.fromkeys(pass_ for cases in changes for pass_ in cases.passes)
        changes = {cases: sizes for cases, sizes in changes.items() if only in cases.passes}
        if not changes:
            options.refuse(f"there is no pass {only!r}; the passes are {', '.join(valid)}")
    rows = []
    with options.running():
        for cases, sizes in changes.items():
            shapes = cases.bench.get(backend, [cases.quick])
            for each in [options.resized(shapes[0], sizes)] if sizes else shapes:
                rows += benching.bench(Trial(cases, each, backend, device, element), [only] if only else None)
    _finish(rows, device, as_json, report.BENCH)
