"""The generated sections of a DESIGN.md, in Markdown."""

import dataclasses
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from swiglu_kit.backends.ascend import Launch
from swiglu_kit.backends.ascend.tiles import VectorTiles
from swiglu_kit.cases import Cases
from swiglu_kit.tiles import Shape, Tiles, shape_text
from swiglu_kit.tools import cards, check
from swiglu_kit.tools.card_use import Function, cards_used
from swiglu_kit.tools.design import Findings, Setting
from swiglu_kit.tools.markdown import table, text
from swiglu_kit.tools.rows import Row
from swiglu_kit.tools.trial import Trial

_KERNELS = "kernels_pypto.py"


def _shape(shape: Shape) -> str:
    return text(shape_text(shape))


def _by_kernel(first: str, settings: list[Setting], values: list[Mapping[Any, str]], last: Iterable[str] = ()) -> str:
    """A column for each kernel. A value's key is its row's first cell and last cells."""
    keys = dict.fromkeys(key for column in values for key in column)
    rows = [[key[0], *(column.get(key, "") for column in values), *key[1:]] for key in keys]
    return table([first, *(text(setting.kernel) for setting in settings), *last], [[*map(text, row)] for row in rows])


def _tiles(settings: list[Setting]) -> str:
    def column(tiles: Tiles) -> dict[Any, str]:
        return {
            (f.name, "tunable" if f.metadata.get("choices") else "fixed", f.metadata.get("reason", "")): str(
                getattr(tiles, f.name)
            )
            for f in dataclasses.fields(tiles)
        }

    return _by_kernel("setting", settings, [column(setting.tiles) for setting in settings], ["status", "reason"])


def _buffers(settings: list[Setting]) -> str:
    def column(tiles: Any, itemsize: int) -> dict[Any, str]:
        use = tiles.buffer_use(itemsize).items()
        return {(name, f"{size / 1024:g} KiB"): f"{need / 1024:g} KiB, {need / size:.0%}" for name, (need, size) in use}

    return _by_kernel("buffer", settings, [column(each.tiles, each.itemsize) for each in settings], ["has"])


def _options(settings: list[Setting]) -> str:
    def column(tiles: Any) -> dict[Any, str]:
        groups = {"pass_options": tiles.pass_options(), "runtime_options": tiles.runtime_options()}
        return {(name, group): str(value) for group, options in groups.items() for name, value in options.items()}

    return _by_kernel("option", settings, [column(setting.tiles) for setting in settings], ["in"])


def folder_of(cases: Cases) -> Path:
    return cases.folder or _package_folder(cases.function.__module__)


def _package_folder(package: str) -> Path:
    return Path(sys.modules[package].__path__[0])


def _cards(folder: Path, launches: list[Launch]) -> str:
    def label(file: Path) -> str:
        return file.name if file.parent == folder else f"{file.parent.name}/{file.name}"

    launched = (Function(_package_folder(each.kernel.package) / _KERNELS, each.kernel.name) for each in launches)
    used = cards_used(folder / _KERNELS, launched)
    rows = [
        [name, *map(text, (card.name, card.summary, ", ".join(sorted(map(label, used[name])))))]
        for name, card in cards.library().items()
        if name in used
    ]
    if not rows:
        return "The kernels name no card. Put a card's ID, such as AT-07, in a docstring to list it here."
    return table(["card", "name", "gives", "named in"], rows)


def _notes(rows: list[Row]) -> list[str]:
    return [f"**FAIL** in {text(row.kernel)} at {_shape(row.shape)}: {text(row.note)}" for row in rows if row.note]


def _errors(trial: Trial, rows: list[Row]) -> list[str]:
    def cells(row: Row) -> list[str]:
        numbers = ["" if value is None else f"{value:.2g}" for value in (row.error, row.tolerance)]
        names = [text(name or "") for name in (row.kernel, row.output, row.metric)]
        return [_shape(row.shape), *names, *numbers, "pass" if row.passed else "**FAIL**"]

    ragged = "; ".join(map(_shape, trial.cases.ragged))
    return [
        table(["shape", "pass", "output", "metric", "error", "allowed", "result"], map(cells, rows)),
        *([f"The later rows are each output's worst among the ragged shapes: {ragged}."] if ragged else []),
        *(f"**Warning**: {caveat}." for caveat in check.caveats(trial)),
        *_notes(rows),
    ]


def _times(trial: Trial, rows: list[Row]) -> list[str]:
    def us(value: float | None) -> str:
        return "" if value is None else f"{value:.1f}" if value >= 1 else f"{value:.2g}"

    lines = []
    for pass_ in dict.fromkeys(row.pass_ for row in rows):
        parts = [row for row in rows if row.pass_ == pass_]
        total = None if any(row.time_us is None for row in parts) else sum(row.time_us or 0 for row in parts)
        work, limit = trial.cases.work(trial.shape, pass_, trial.dtype.itemsize), check.pass_limit_us(trial, pass_)
        if len(parts) > 1:
            lines += [[pass_, text(row.kernel), us(row.time_us), "", "", "", ""] for row in parts]
        name, share = "total" if len(parts) > 1 else parts[0].kernel, f"{limit / total:.0%}" if limit and total else ""
        lines.append([pass_, text(name), us(total), us(limit), share, f"{work.flops:,}", f"{work.bytes:,}"])
    if not lines:
        return ["Nothing was timed."]
    timing = "simulated" if check.simulated(trial) else "measured"
    heading = ["pass", "kernel", f"{timing} µs", "limit, µs", "limit / time", "FLOPs", "bytes"]
    return [table(heading, lines), *_notes(rows)]


def subject(name: str) -> str:
    """How the generated sections name their operator."""
    return f"For {text(name)} at "


def has_subject(page: bytes) -> bool:
    return re.search(rb"-->\s*For .+ at `?\w+=\d", page) is not None


def sections(trial: Trial, found: Findings, host: str) -> dict[str, str]:
    """Each section's Markdown. `host` says what ran the kernels."""
    case = f"{subject(trial.cases.name)}{_shape(trial.shape)} in {str(trial.dtype).removeprefix('torch.')}"
    on_ascend = [setting for setting in found.settings if isinstance(setting.tiles, VectorTiles)]
    none = f"No kernel with {{}} ran on the {trial.backend} backend."
    return {
        "cards": _cards(folder_of(trial.cases), found.launches),
        "tiles": f"{case}:\n\n{_tiles(found.settings)}" if found.settings else none.format("tile settings"),
        "buffers": _buffers(on_ascend) if on_ascend else none.format("Ascend buffers"),
        "options": _options(on_ascend) if on_ascend else none.format("PyPTO options"),
        "errors": "\n\n".join([f"{case}. {text(host)}", *_errors(trial, found.errors)]),
        "times": "\n\n".join([f"{case}:", *_times(trial, found.times)]),
    }
