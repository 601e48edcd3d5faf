"""Draws `bench`'s times, and the simulated cores' timelines. Each file is signed, and only a signed one is replaced."""

import io
import itertools
import json
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from swiglu_kit import tile_files
from swiglu_kit.backends.ascend import chip, simulator
from swiglu_kit.backends.ascend.chip import Task
from swiglu_kit.tools import check
from swiglu_kit.tools.rows import Row
from swiglu_kit.tools.sweep_points import TOKEN_BANDS
from swiglu_kit.tools.trial import Trial

SUFFIXES = {"plot": (".png", ".svg", ".pdf"), "trace": (".png", ".svg", ".pdf", ".json")}
_CORES = {"cube": chip.CUBE_CORES, "vector": chip.VECTOR_CORES}
_COLOURS = {"ours": "#1f6fb2", "peer": "#a6a6a6", "limit": "#222222", "wrong": "#c0392b"}
_UNIT_COLOURS = {"cube": "#1f6fb2", "vector": "#e08a1e"}
_CHINESE_FONTS = ("Noto Sans CJK SC", "Source Han Sans SC", "WenQuanYi Micro Hei", "PingFang SC", "Microsoft YaHei")


class Timeline(NamedTuple):
    """A pass's kernels, one after another."""

    title: str
    kernels: list[tuple[str, list[Task]]]


def _signature(kind: str) -> str:
    return f"swiglu-kit bench {kind} v1"


def check_target(path: Path, kind: str) -> None:
    """Raises a ValueError unless a "plot" or "trace" may be written there."""
    if path.suffix.lower() not in SUFFIXES[kind]:
        raise ValueError(f"--{kind} cannot write {path}: the name must end in {', '.join(SUFFIXES[kind])}")
    tile_files.check_writable(path)
    if path.exists() and not (path.is_file() and (not path.stat().st_size or _is_signed(path, kind))):
        raise ValueError(f"{path} exists and was not written by --{kind}, so it is left alone; choose another name")


def _is_signed(path: Path, kind: str) -> bool:
    return _signature(kind).encode() in path.read_bytes()


def _write(path: Path, kind: str, data: bytes) -> None:
    check_target(path, kind)  # again: the benchmark took a while
    tile_files.rewrite(path, lambda: data)


def _title(op: str, shape: Any, span: str | None) -> str:
    return f"{op}  {', '.join(f'{name}={size}' for name, size in shape.items())}  {span}"


def _draw(path: Path, kind: str, caption: str, panels: Sequence[Any], heights: list[float], draw: Any) -> None:
    from matplotlib import font_manager, rc_context
    from matplotlib.figure import Figure

    fonts = ["DejaVu Sans", *(name for name in _CHINESE_FONTS if name in font_manager.get_font_names())]
    style: Any = {"font.family": fonts, "font.size": 9, "text.parse_math": False, "axes.titlelocation": "left"}
    data, form = io.BytesIO(), path.suffix[1:].lower()
    with rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9, sum(heights) + 0.8 * len(panels) + 0.5), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, panel in zip(grid[:, 0], panels, strict=True):
            axes.spines[["top", "right"]].set_visible(False)
            draw(axes, panel)
        figure.suptitle(caption, fontsize=8, wrap=True)
        signed = {"Software" if form == "png" else "Creator": _signature(kind)}
        figure.savefig(data, format=form, dpi=130, metadata=signed)
    _write(path, kind, data.getvalue())


def plot(rows: list[Row], path: Path, caption: str) -> None:
    """A panel for each shape and span: a bar for each of ours and each peer, and a line for the limit."""
    panels: dict[str, list[Row]] = {}
    for row in rows:
        panels.setdefault(_title(row.op, row.shape, row.span), []).append(row)
    _draw(path, "plot", caption, list(panels.items()), [0.3 * len(group) for group in panels.values()], _bars)


def _bars(axes: Any, panel: tuple[str, list[Row]]) -> None:
    title, rows = panel
    limit = next((row.time_us for row in rows if row.role == "limit"), None)
    entrants = [row for row in rows if row.role != "limit"]
    summed = any(row.role == "total" for row in entrants)
    for place, row in enumerate(entrants):
        colour = _COLOURS["wrong" if row.passed is False else "peer" if row.role == "peer" else "ours"]
        bar = axes.barh(place, row.time_us or 0, 0.7, color=colour, alpha=0.45 if summed and row.role == "ours" else 1)
        label = f"{row.time_us:,.1f}" if row.time_us else "did not run"
        label += f"  ({row.speedup:.2f}× the best peer's speed)" if row.speedup else ""
        label += "  FAILED" * (row.passed is False)
        axes.bar_label(bar, [label], padding=4, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5})
    if limit:
        axes.axvline(limit, color=_COLOURS["limit"], linestyle="--", linewidth=1, label=f"limit {limit:,.1f} µs")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderpad=0, borderaxespad=0.4)
    names = [row.kernel if row.role == "peer" else f"ours: {row.kernel}" for row in entrants]
    axes.set_yticks(range(len(names)), names)
    longest = max(row.time_us or 0 for row in rows) or 1
    unit = "simulated µs" if any(row.timing == "simulated" for row in rows) else "measured µs"
    axes.set(title=title, xlabel=f"{unit} (shorter is better)", xlim=(0, longest * 1.5), ylim=(len(names) - 0.4, -0.6))


def heat_map(rows: Sequence[Row], path: Path, caption: str) -> None:
    """A sweep's ratios by operator and token count. A cell shows its worst case."""
    lines: dict[str, list[list[float]]] = {}
    for row in sorted(rows, key=lambda row: (row.op, row.pass_ != "forward")):
        if row.speedup:
            band = next(index for index, (_, most) in enumerate(TOKEN_BANDS) if row.shape["m"] <= most)
            lines.setdefault(f"{row.op} {row.span}", [[] for _ in TOKEN_BANDS])[band].append(row.speedup)
    _draw(path, "plot", caption, [lines], [0.45 * len(lines) + 0.4], _cells)


def _cells(axes: Any, lines: dict[str, list[list[float]]]) -> None:
    worst = [[math.log2(min(cell)) if cell else math.nan for cell in line] for line in lines.values()]
    axes.imshow(worst, cmap="RdBu", vmin=-1.5, vmax=1.5, aspect="auto")
    for y, line in enumerate(lines.values()):
        for x, cell in enumerate(line):
            if cell:
                text = f"{min(cell):.2f}×" + f" (of {len(cell)})" * (len(cell) > 1)
                axes.text(x, y, text, ha="center", va="center", color="white" if abs(worst[y][x]) > 0.9 else "black")
    axes.set_xticks(range(len(TOKEN_BANDS)), [f"{low:,} to {high:,}" for low, high in TOKEN_BANDS])
    axes.set_yticks(range(len(lines)), list(lines))
    axes.set(title="The best peer's time over ours, in each cell's worst case", xlabel="tokens")


def timeline(trial: Trial, pass_: str) -> Timeline:
    """The kernels of a plain call, as the cost model schedules them."""
    kernels, start = [], 0.0
    for launch in check.recorded(trial, pass_, trial.ours(), compute=False)[1]:
        moved = [
            Task(unit, core, start + first, start + last) for unit, core, first, last in simulator.timeline(launch)
        ]
        kernels.append((launch.kernel.name, moved))
        start = max((task.end_us for task in moved), default=start)
    return Timeline(_title(trial.cases.name, trial.shape, pass_), kernels)


def trace(timelines: list[Timeline], path: Path) -> None:
    caption = f"Simulated by PyPTO's cost model of an {chip.NAME}; nothing ran on an NPU."
    if path.suffix.lower() == ".json":
        about = {"creator": _signature("trace"), "timing": caption}
        _write(path, "trace", json.dumps({"otherData": about, "traceEvents": _events(timelines)}).encode())
    else:
        _draw(path, "trace", caption, timelines, [3.4] * len(timelines), _lanes)


def _events(timelines: list[Timeline]) -> list[dict[str, Any]]:
    """Chrome's trace events, which Perfetto opens: a process for each pass, and a thread for each core."""
    events: list[dict[str, Any]] = []
    for pid, (title, kernels) in enumerate(timelines, 1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"{title} (simulated)"}})
        cores = {}
        for name, tasks in kernels:
            for task in tasks:
                place = {"pid": pid, "tid": 100 * pid + task.core}
                cores[place["tid"]] = place | {"args": {"name": f"{task.unit} core {task.core:02}"}}
                span = {"ts": task.start_us, "dur": task.end_us - task.start_us}
                events.append({"ph": "X", "name": name, "cat": task.unit, **place, **span})
        events += [{"ph": "M", "name": "thread_name", **core} for core in cores.values()]
    return events


def _lanes(axes: Any, panel: Timeline) -> None:
    tasks = [task for _, each in panel.kernels for task in each]
    end, lanes = max((task.end_us for task in tasks), default=1), sum(_CORES.values())
    # The model numbers its vector cores after the cube cores.
    for (unit, core), same in itertools.groupby(sorted(tasks), lambda task: task[:2]):
        spans = [(task.start_us, task.end_us - task.start_us) for task in same]
        edge = min(0.3, 60 / len(spans))  # thin enough to leave the colour of many short tasks
        axes.broken_barh(spans, (core + 0.05, 0.9), facecolors=_UNIT_COLOURS[unit], edgecolors="white", linewidth=edge)
    for name, each in panel.kernels:
        if each:
            first, last = min(task.start_us for task in each), max(task.end_us for task in each)
            axes.axvline(last, color=_COLOURS["limit"], linewidth=0.6)
            narrow = last - first < end * len(name) / 110
            label = name.replace("_", "\n" if narrow else "_") + f"\n{last - first:,.1f} µs"
            axes.text((first + last) / 2, -1, label, ha="center", va="bottom", fontsize=8)
    busy = {unit: sum(t.end_us - t.start_us for t in tasks if t.unit == unit) / end / n for unit, n in _CORES.items()}
    labels = [f"{count} {unit} cores\n{busy[unit]:.0%} busy" for unit, count in _CORES.items()]
    axes.axhline(chip.CUBE_CORES, color=_COLOURS["peer"], linewidth=0.6)
    axes.set_yticks([chip.CUBE_CORES / 2, chip.CUBE_CORES + chip.VECTOR_CORES / 2], labels)
    axes.tick_params(axis="y", length=0)
    axes.set(title=panel.title, xlabel="simulated µs", xlim=(0, end * 1.005), ylim=(lanes, -12))
