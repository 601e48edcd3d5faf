"""`swiglu bench --sweep`: runs the cases, and shows the worst first."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

from swiglu_kit.cases import Cases
from swiglu_kit.cli import options, report
from swiglu_kit.tiles import shape_text
from swiglu_kit.tools import pictures, sweep
from swiglu_kit.tools.sweep import SweepRow


def run(
    selected: Sequence[Cases],
    backend: str,
    device: torch.device,
    count: int,
    seed: int,
    plot: Path | None,
    as_json: bool,
) -> list[SweepRow]:
    with options.running():
        if plot:
            pictures.check_target(plot, "plot")
        points = sweep.plan(selected, backend, device, count, seed)
        progress = track(points, "Sweeping", console=Console(stderr=True), transient=True, auto_refresh=False)
        rows = sorted((sweep.run(point, backend, device) for point in progress), key=lambda row: row.speedup or 0)
    show(rows, device, as_json)
    if plot:
        with options.running():
            pictures.heat_map(rows, plot, report.host(backend, device))
            print(f"Wrote {plot}")
    return rows


def show(rows: list[SweepRow], device: torch.device, as_json: bool) -> None:
    if as_json:
        print(json.dumps([row.as_json() for row in rows], indent=1))
        return
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = 200
    unit = "simulated µs" if rows[0].timing == "simulated" else "µs"
    table = Table("ratio", "operator", "shape", "case", unit, "best peer", "wall µs", "", box=None, pad_edge=False)
    for row in rows:
        case = row.sizes, row.dtype, row.layout, row.routing, row.interface
        table.add_row(
            f"{row.speedup:.2f}×" if row.speedup else "",
            row.op,
            shape_text(row.shape),
            ", ".join(filter(None, case)),
            f"{row.time_us:.1f}" if row.time_us else "",
            f"{row.peer} {row.peer_us:.1f}" if row.peer_us else "",
            f"{row.wall_us:.0f} against {row.peer_wall_us:.0f}" if row.wall_us else "",
            "FAIL" if row.passed is False else "",
        )
    console.print(report.host(rows[0].backend, device), table, "\nGeometric means:", sep="\n")
    for name, (mean, count) in sweep.geometric_means(rows).items():
        console.print(f"  {mean:.2f}×  {name} ({count} cases)")
    for row in rows:
        if row.note:
            console.print(f"{row.op} at {row.shape}: {row.note}", soft_wrap=True)
