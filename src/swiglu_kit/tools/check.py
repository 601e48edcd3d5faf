"""Runs an operator's kernels against its golden, and times them."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor

from swiglu_kit import outputs
from swiglu_kit.backends import ascend
from swiglu_kit.backends.ascend import pool, simulator
from swiglu_kit.cases import OtherChip, Variant
from swiglu_kit.errors import KernelError
from swiglu_kit.tolerances import Verdict
from swiglu_kit.tools import blind_spots, timing
from swiglu_kit.tools.rows import Row
from swiglu_kit.tools.trial import Results, Trial

DEFAULT = Variant("", {}, passes=("forward", "backward"))


def simulated(trial: Trial) -> bool:
    return trial.backend == "ascend" and trial.device.type == "cpu"


def caveats(trial: Trial) -> list[str]:
    """Why passing proves less than it seems to."""
    unchecked = trial.cases.folder and trial.backend == "torch"
    return ["this backend runs the golden, so the folder's PyPTO kernels went unchecked"] if unchecked else []


def runs(trial: Trial) -> Iterator[tuple[str, Variant]]:
    """Each pass, with the plain call and then each variant that this backend has."""
    for pass_ in trial.cases.passes:
        for variant in DEFAULT, *trial.cases.variants:
            if pass_ in variant.passes and trial.backend in variant.backends:
                yield pass_, variant


def pass_limit_us(trial: Trial, pass_: str) -> float | None:
    return timing.limit_us(trial.cases.work(trial.shape, pass_, trial.dtype.itemsize), trial.backend, trial.device)


def size_us(trial: Trial, pass_: str) -> float | None:
    """How large a case is beside its cost in Python: the forward's limit, or a third of it for a training step.

    A step has three times a forward's arithmetic, and for every entrant about ten times its Python.
    """
    limit_us = pass_limit_us(trial, "forward")
    return limit_us if limit_us is None or pass_ == "forward" else limit_us / 3


def recorded(
    trial: Trial, pass_: str, function: Callable[..., Any], compute: bool = True
) -> tuple[Results, list[ascend.Launch]]:
    """A pass's results and its PyPTO launches. A backward's launches leave out the forward that it starts from."""
    with outputs.poisoned(), ascend.record(compute=compute) as launches:
        if pass_ == "forward":
            return trial.forward(function), launches
        backward = trial.start_backward(function)
        launches.clear()
        return backward(), launches


class Timer:
    """Times launches in the cost model in the background, while the interpreter works on the next ones."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(min(4, os.cpu_count() or 1))
        self._pending: list[tuple[Row, Future[float]]] = []

    def add(self, row: Row, launch: ascend.Launch) -> Row:
        self._pending.append((row, self._threads.submit(simulator.time_us, launch)))
        return row

    def __enter__(self) -> "Timer":
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        try:
            for row, future in self._pending if error is None else ():
                try:
                    row.time_us, row.timing = future.result(), "simulated"
                except (KernelError, TimeoutError) as failure:
                    row.failed(failure)
        finally:
            self._threads.shutdown(wait=False, cancel_futures=True)
            if not all(future.done() for _, future in self._pending):
                pool.interrupt()


def _memory(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}


def _own_verdicts(launches: list[ascend.Launch], results: Results, verdicts: list[Verdict]) -> list[list[Verdict]]:
    """For each launch, those of the results that it wrote, or else of the results that were made from what it wrote.

    They are matched by memory: a kernel's names for its outputs need not be the operator's.
    """
    written = [_memory(t for name, t in each.tensors.items() if name in each.kernel.outputs) for each in launches]
    places = [(_memory([result]), verdict) for result, verdict in zip(results.values(), verdicts, strict=True)]

    def held_in(memory: set[int]) -> list[Verdict]:
        return [verdict for place, verdict in places if place & memory]

    # What the launcher copied or finished in torch could be any kernel's work.
    untraced = [verdict for place, verdict in places if not any(place & memory for memory in written)]
    found = []
    for index, memory in enumerate(written):
        reached = set(memory)
        for later, its in zip(launches[index + 1 :], written[index + 1 :], strict=True):
            reached |= its if reached & _memory(later.tensors.values()) else set()
        found.append((held_in(memory) or held_in(reached)) + untraced or verdicts)
    return found


def simulated_rows(trial: Trial, pass_: str, variant: Variant, timer: Timer) -> list[Row]:
    """One row for each kernel of the pass. Their times arrive when the timer closes."""
    default = variant is DEFAULT
    try:
        results, launches = recorded(trial, pass_, trial.ours(**variant.keywords))
    except (KernelError, TimeoutError) as failure:
        return [Row.of(trial, pass_, variant.name or pass_, default).failed(failure)]
    verdicts = trial.verdicts(pass_, results)
    if not launches:
        return [Row.of(trial, pass_, variant.name or pass_, default, note="no kernel ran").judged(verdicts)]
    rows = []
    for launch, own in zip(launches, _own_verdicts(launches, results, verdicts), strict=True):
        row = Row.of(trial, pass_, launch.kernel.name, default).judged(own, launch)
        if rule := launch.tiles.broken_rule(min(tensor.itemsize for tensor in launch.tensors.values())):
            row.warnings.append(f"its tile settings break a rule, so its simulated time cannot be trusted: {rule}")
        rows.append(timer.add(row, launch))
    return rows


def other_chip_row(trial: Trial, other: OtherChip) -> Row:
    """The chip's forward kernel through every compiler pass, and against the golden on the inputs that it can take."""
    reduced = copy.copy(trial)
    reduced.arguments = other.inputs(trial.arguments)
    row = Row.of(trial, "forward", f"forward_{other.name}", note=other.note)
    try:
        with ascend.simulating(other.name):
            return row.judged(reduced.check("forward"))
    except (KernelError, TimeoutError) as failure:
        return row.failed(failure)


def measured_us(trial: Trial, pass_: str, function: Callable[..., Any]) -> float:
    """A backward's time is that of forward and backward together, less the forward's."""
    calls: list[timing.Call] = [lambda: trial.run(pass_, function)]
    if pass_ == "backward":
        calls.append(lambda: trial.start_backward(function))
    times = timing.measure(calls, trial.device, size_us(trial, pass_))
    return times[0] - sum(times[1:])


def _measured_row(trial: Trial, pass_: str, variant: Variant) -> Row:
    results, launches = recorded(trial, pass_, trial.ours(**variant.keywords))
    row = Row.of(trial, pass_, variant.name or pass_, variant is DEFAULT)
    row.judged(trial.verdicts(pass_, results), launches[-1] if launches else None)  # on an NPU, the last writes dx
    del results, launches
    if (pass_, variant) == ("forward", DEFAULT):
        row.warnings += caveats(trial)
    if trial.backend == "torch" or trial.device.type != "cpu":  # an interpreter's time means nothing
        row.time_us, row.timing = measured_us(trial, pass_, trial.ours(**variant.keywords)), "measured"
    return row


def check(trials: Iterator[Trial]) -> list[Row]:
    rows: list[Row] = []
    with Timer() as timer:
        for trial in trials:
            for pass_, variant in runs(trial):
                if simulated(trial):
                    new = simulated_rows(trial, pass_, variant, timer)
                else:
                    try:
                        new = [_measured_row(trial, pass_, variant)]
                    except KernelError as failure:
                        row = Row.of(trial, pass_, variant.name or pass_, variant is DEFAULT).failed(failure)
                        row.warnings.append("a failure leaves PyPTO unusable in this process, so the check ends here")
                        return [*rows, row]
                if variant is DEFAULT and pass_ in trial.result_dtypes:
                    new[0].warnings += blind_spots.warnings(trial, pass_)
                rows += new
            if simulated(trial):
                rows += [other_chip_row(trial, other) for other in trial.cases.other_chips]
    return rows
