"""Prints rows as a table or as JSON."""

import importlib.metadata
import itertools
import json
import sys
from collections.abc import Callable

import torch
from rich.console import Console
from rich.text import Text

from swiglu_kit.backends.ascend import chip
from swiglu_kit.tiles import shape_text
from swiglu_kit.tools.rows import Row

Layout = dict[str, Callable[[Row], str | Text]]
_LEFT = ("kernel", "output", "metric", "pass")


def _number(value: float | None, form: str, suffix: str = "") -> str:
    return "" if value is None else f"{value:{form}}{suffix}"


def _result(row: Row) -> Text:
    return Text("") if row.passed is None else Text("pass", "green") if row.passed else Text("FAIL", "bold red")


CHECK: Layout = {
    "kernel": lambda row: row.kernel,
    "output": lambda row: row.output or "",
    "metric": lambda row: row.metric or "",
    "error": lambda row: _number(row.error, ".2g"),
    "allowed": lambda row: _number(row.tolerance, ".2g"),
    "µs": lambda row: _number(row.time_us, ".1f"),
    "": _result,
}
BENCH: Layout = {
    "pass": lambda row: row.span or "",
    "kernel": lambda row: Text(row.kernel, "bold" if row.role in ("ours", "total") else ""),
    "µs": lambda row: _number(row.time_us, ".1f"),
    "vs best peer": lambda row: _number(row.speedup, ".2f", "×"),
    "peak MiB": lambda row: _number(row.peak_mib, ".0f"),
    "wall µs": lambda row: _number(row.wall_us, ".1f"),
    "": _result,
}


def host(backend: str, device: torch.device) -> str:
    packages = {"ascend": ["pypto", "torch_npu"], "triton": ["triton"]}.get(backend, [])
    versions = [f"torch {torch.__version__}"]
    for package in *packages, "swiglu-kit":
        versions += [f"{package} {found.version}" for found in importlib.metadata.distributions(name=package)][:1]
    if device.type == "npu":
        versions.append(f"CANN {getattr(torch.version, 'cann', 'unknown')}")  # torch_npu sets it
    if device.type != "cpu":
        place = f"measured on {torch.get_device_module(device).get_device_name(device)}"
    elif backend == "ascend":
        place = f"no NPU: numbers from PyPTO's interpreter, times simulated by its cost model of an {chip.NAME}"
    else:
        place = "in Triton's interpreter, untimed" if backend == "triton" else "measured on the CPU"
    return f"Backend {backend} ({', '.join(versions)}), {place}."


def _aligned(rows: list[Row], layout: Layout, width: int) -> list[Text]:
    """The heading and each row, indented. A Rich table has no rows that span it, for the operators' names."""
    simulated = any(row.timing == "simulated" for row in rows)
    columns = []
    for title, cell in layout.items():
        cells = [Text.assemble(cell(row)) for row in rows]
        if any(cells):
            cells.insert(0, Text.assemble(("simulated µs" if title == "µs" and simulated else title, "underline")))
            longest = max(map(len, cells))
            for each in cells:
                each.align("left" if title in _LEFT else "right", longest)
            columns.append(cells)
    gap = Text("  " if sum(len(cells[0]) + 2 for cells in columns) <= width else " ")
    lines = [gap + gap.join(cells) for cells in zip(*columns, strict=True)]
    for line in lines:
        line.rstrip()
    return lines


def introduce(backend: str, device: torch.device, as_json: bool) -> None:
    """Before any kernel runs, so that a report of a crash has it too."""
    print(host(backend, device), file=sys.stderr if as_json else sys.stdout, flush=True)


def show(rows: list[Row], as_json: bool, layout: Layout) -> None:
    if as_json:
        print(json.dumps([row.as_json() for row in rows], indent=1))
        return
    console = Console(highlight=False, markup=False, emoji=False)
    heading, *lines = _aligned(rows, layout, console.width)
    console.print(Text("\n") + heading, soft_wrap=True)
    for (op, shape), group in itertools.groupby(
        zip(rows, lines, strict=True), lambda pair: (pair[0].op, pair[0].shape)
    ):
        console.print(Text.assemble((op, "bold"), " ", shape_text(shape)))
        for _, line in group:
            console.print(line, soft_wrap=True)
    console.print()
    for row in rows:
        notes = [row.note] if row.note else []
        notes += ["\n  ".join(fault.lines()) for fault in row.faults]
        for note in notes + [f"warning: {warning}" for warning in row.warnings]:
            console.print(f"{row.op}, {row.kernel}: {note}", soft_wrap=True)
    judged = [row.passed for row in rows if row.passed is not None]
    console.print(f"{sum(judged)} of {len(judged)} kernels match their goldens.")
