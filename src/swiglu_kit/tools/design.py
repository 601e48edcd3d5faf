"""Runs an operator, and gathers what its DESIGN.md reports."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from swiglu_kit.backends.ascend import Launch
from swiglu_kit.cases import Variant
from swiglu_kit.errors import KernelError
from swiglu_kit.tiles import Tiles
from swiglu_kit.tools import check
from swiglu_kit.tools.rows import Row
from swiglu_kit.tools.trial import Trial
from swiglu_kit.tools.tune_target import targets


class Setting(NamedTuple):
    """The tiles that one kernel ran with."""

    kernel: str
    tiles: Tiles
    itemsize: int


class Findings(NamedTuple):
    launches: list[Launch]
    settings: list[Setting]
    errors: list[Row]  # one for each output
    times: list[Row]  # one for each kernel in the simulator, else for each pass

    @property
    def failures(self) -> list[Row]:
        return [row for row in (*self.errors, *self.times) if row.passed is False]


def _judged(trial: Trial, pass_: str, variant: Variant) -> tuple[list[Row], list[Launch]]:
    label = f"{pass_}, {variant.name}" if variant.name else pass_
    try:
        results, launches = check.recorded(trial, pass_, trial.ours(**variant.keywords))
    except (KernelError, TimeoutError) as failure:
        return [Row.of(trial, pass_, label).failed(failure)], []
    return [Row.of(trial, pass_, label).judged([verdict]) for verdict in trial.verdicts(pass_, results)], launches


def _worst(rows: Iterable[Row]) -> list[Row]:
    """For each output, the shape that comes closest to its tolerance."""

    def share(row: Row) -> float:
        return math.inf if not row.passed else (row.error or 0) / (row.tolerance or 1)

    by_output: dict[object, list[Row]] = {}
    for row in rows:
        by_output.setdefault((row.kernel, row.output), []).append(row)
    return [max(group, key=share) for group in by_output.values()]


def _settings(trial: Trial, launches: list[Launch]) -> list[Setting]:
    """What the tables give, and then what a launcher made up without one."""
    asked = [Setting(t.table.kernel, t.table.choose(t.itemsize, **t.shape), t.itemsize) for t in targets(trial)]
    if not launches:
        return asked
    itemsizes = {setting.tiles: setting.itemsize for setting in asked}
    ran = [Setting(each.kernel.name, each.tiles, itemsizes.get(each.tiles, trial.dtype.itemsize)) for each in launches]
    return list(dict.fromkeys(ran))


def examine(trial: Trial) -> Findings:
    """Each pass at the trial's shape, and each variant too at the operator's small ragged shapes."""
    errors: list[Row] = []
    launches: list[Launch] = []
    times: list[Row] = []
    with check.Timer() as timer:
        for pass_ in trial.cases.passes:
            rows, ran = _judged(trial, pass_, check.DEFAULT)
            errors += rows
            launches += ran
            if check.simulated(trial):
                times += [timer.add(Row.of(trial, pass_, launch.kernel.name, True), launch) for launch in ran]
            elif not rows[0].note and (trial.backend == "torch" or trial.device.type != "cpu"):
                time_us = check.measured_us(trial, pass_, trial.ours())
                times.append(Row.of(trial, pass_, pass_, True, time_us=time_us, timing="measured"))
        ragged = [Trial(trial.cases, shape, trial.backend, trial.device, trial.dtype) for shape in trial.cases.ragged]
        errors += _worst(row for each in ragged for run in check.runs(each) for row in _judged(each, *run)[0])
    return Findings(launches, _settings(trial, launches), errors, times)
