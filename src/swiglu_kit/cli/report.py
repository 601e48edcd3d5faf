"""Prints rows as a table or as JSON."""

import importlib.metadata
import json
from collections.abc import Callable

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from swiglu_kit.backends.ascend import chip
from swiglu_kit.tools.rows import Row

Layout = dict[str, Callable[[Row], str | Text]]
_LEFT = ("kernel", "output", "metric", "result", "pass")


def _number(value: float | None, form: str, suffix: str = "") -> str:
    return "" if value is None else f"{value:{form}}{suffix}"


def _result(row: Row) -> Text:
    return Text("") if row.passed is None else Text("pass", "green") if row.passed else Text("FAIL", "bold red")


CHECK: Layout = {
    "kernel": lambda row: row.kernel,
    "output": lambda row: row.output or "",
    "metric": lambda row: row.metric or "",
    "error": lambda row: _number(row.error, ".2g"),
    "tolerance": lambda row: _number(row.tolerance, ".2g"),
    "µs": lambda row: _number(row.time_us, ".1f"),
    "result": _result,
}
BENCH: Layout = {
    "pass": lambda row: row.span or "",
    "kernel": lambda row: Text(row.kernel, "bold" if row.role in ("ours", "total") else ""),
    "µs": lambda row: _number(row.time_us, ".1f"),
    "vs best peer": lambda row: _number(row.speedup, ".2f", "×"),
    "peak MiB": lambda row: _number(row.peak_mib, ".0f"),
    "wall µs": lambda row: _number(row.wall_us, ".1f"),
    "result": _result,
}


def _host(backend: str, device: torch.device) -> str:
    packages = {"ascend": ["pypto", "torch_npu"], "triton": ["triton"]}.get(backend, [])
    versions = [f"torch {torch.__version__}"]
    for package in packages:
        versions += [f"{package} {found.version}" for found in importlib.metadata.distributions(name=package)][:1]
    if device.type != "cpu":
        place = f"measured on {torch.get_device_module(device).get_device_name(device)}"
    elif backend == "ascend":
        place = f"no NPU: numbers from PyPTO's interpreter, times simulated by its cost model of an {chip.NAME}"
    else:
        place = "in Triton's interpreter, untimed" if backend == "triton" else "measured on the CPU"
    return f"Backend {backend} ({', '.join(versions)}), {place}."


def show(rows: list[Row], device: torch.device, as_json: bool, layout: Layout) -> None:
    if as_json:
        print(json.dumps([row.as_json() for row in rows], indent=1))
        return
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = 160
    columns = {title: cell for title, cell in layout.items() if any(len(cell(row)) for row in rows)}
    table = Table("operator", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    simulated = any(row.timing == "simulated" for row in rows)
    for title in columns:
        heading = "simulated µs" if title == "µs" and simulated else title
        table.add_column(heading, justify="left" if title in _LEFT else "right", overflow="fold")
    for index, row in enumerate(rows):
        same = [(other.op, other.shape) == (row.op, row.shape) for other in rows[max(index - 2, 0) : index][::-1]]
        shape = ",".join(f"{name}={size}" for name, size in row.shape.items())
        if not same or not same[0]:
            table.add_section()
            alone = index + 1 == len(rows) or (rows[index + 1].op, rows[index + 1].shape) != (row.op, row.shape)
            label = Text(row.op, "bold") + (Text(f"\n{shape}", "not bold") if alone else "")
        else:
            label = Text("" if same == [True, True] else shape)
        table.add_row(label, *(cell(row) for cell in columns.values()))
    console.print(_host(rows[0].backend, device))
    console.print(table)
    for row in rows:
        if row.note:
            console.print(f"{row.op}, {row.kernel}: {row.note}", soft_wrap=True)
    judged = [row.passed for row in rows if row.passed is not None]
    console.print(f"{sum(judged)} of {len(judged)} kernels match their goldens.")
