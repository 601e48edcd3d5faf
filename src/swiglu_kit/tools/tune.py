"""Searches a kernel's tile settings, checks the winner's numbers, and stores it where later calls read it."""

import math
import os
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

import torch

from swiglu_kit import tile_files
from swiglu_kit.backends.ascend import chip, pool
from swiglu_kit.tiles import Tiles
from swiglu_kit.tools import check
from swiglu_kit.tools.tune_search import Search
from swiglu_kit.tools.tune_target import Target, reason

Progress = Callable[[Search, Tiles, str | None], None]  # after each candidate, with the reason if it failed
_FINALISTS = 3
_NOISE = 0.01  # a measured gain below this is not believed


@dataclass
class Outcome:
    target: Target
    start_us: float | None = None
    found_us: float | None = None  # the search's best, which may be slower than the settings in use
    time_us: float | None = None
    tiles: Tiles | None = None  # the fastest that passed
    tried: int = 0
    crashed: int = 0
    pruned: int = 0
    stored_in: Path | None = None
    failed: bool = False
    interrupted: bool = False
    note: str | None = None


def destination(target: Target, in_place: bool) -> Path:
    """The file that a result goes to. It is read now, so that a fault in it does not cost a search."""
    path = target.table.path if in_place or not target.table.built_in else tile_files.user_file()
    target.table.stored(target.itemsize, target.shape)
    tile_files.check_writable(path)
    return path


def tune(
    target: Target,
    path: Path,
    seconds: float,
    *,
    start: Tiles | None = None,
    candidates: int | None = None,
    progress: Progress = lambda *_: None,
) -> Outcome:
    """Searches from `start`, or the settings in use, until the time or the candidates run out, or Ctrl-C."""
    table, simulated = target.table, check.simulated(target.trial)
    seen = tile_files.read_entries(path)
    current = table.stored(target.itemsize, target.shape, user=path != table.path)
    search = Search(start or current, current.bucket(target.shape), target.itemsize, 0.002 if simulated else _NOISE)
    first, outcome = search.best, Outcome(target)
    timed = _Timed(target, search, progress)
    try:
        timed.explore(seconds, candidates)
    except KeyboardInterrupt:
        outcome.interrupted = True
    outcome.tried, outcome.pruned = len(search.times), len(search.pruned)
    outcome.crashed = sum(time_us == math.inf for time_us in search.times.values())
    outcome.start_us, outcome.found_us = _finite(search.times.get(first)), _finite(search.best_us)
    while True:
        try:
            return _settle(outcome, timed, current, path, seen)
        except KeyboardInterrupt:
            if outcome.interrupted:
                raise
            outcome.interrupted, outcome.note = True, None  # a first Ctrl-C keeps the best, also during its check


def _settle(outcome: Outcome, timed: "_Timed", current: Tiles, path: Path, seen: list[tile_files.Entry]) -> Outcome:
    """Stores the fastest of the finalists that passes its check, if it beats the settings in use."""
    target, search = timed.target, timed.search
    table, simulated = target.table, check.simulated(target.trial)
    # A search from elsewhere must not replace faster settings, so those in use are the bar either way.
    finalists = [t for t in search.ranked() if not search.fitted(t).broken_rule(target.itemsize)][:_FINALISTS]
    bar_us = search.times.get(current, math.inf)
    if finalists and (current not in search.times or not simulated):
        bar_us = timed.once(current)
    for tiles in finalists:
        # The least of many measurements is too low, so it is taken again.
        time_us = search.times[tiles] if simulated else timed.once(tiles)
        if tiles == current or time_us >= bar_us * (1 if simulated else 1 - _NOISE):
            break
        if fault := target.fault(search.fitted(tiles)):
            outcome.note = f"faster settings were refused: {fault}"
            continue
        outcome.tiles, outcome.time_us = search.fitted(tiles), time_us
        notes = {"time_us": round(time_us, 2), "timing": _timing(target)}
        if table.store(path, target.itemsize, target.shape, tiles, notes, seen):
            outcome.stored_in = path
        else:
            outcome.note = "another run has stored faster settings meanwhile"
        return outcome
    outcome.failed = outcome.note is not None or (bar_us == math.inf and not outcome.interrupted)
    if bar_us < math.inf:
        outcome.tiles, outcome.time_us = search.fitted(current), bar_us
        outcome.note = outcome.note or "nothing found is faster than these, the settings in use"
    outcome.note = outcome.note or timed.last_failure
    return outcome


def _finite(time_us: float | None) -> float | None:
    return None if time_us == math.inf else time_us


def _timing(target: Target) -> str:
    device = target.trial.device
    if check.simulated(target.trial):
        return f"simulated {chip.NAME}"
    return (
        f"measured on {'the CPU' if device.type == 'cpu' else torch.get_device_module(device).get_device_name(device)}"
    )


class _Timed:
    """Times a search's candidates: side by side in the simulator, and one at a time on a device."""

    def __init__(self, target: Target, search: Search, progress: Progress) -> None:
        self.target, self.search, self.progress = target, search, progress
        self.last_failure: str | None = None

    def once(self, tiles: Tiles) -> float:
        return self._result(lambda: self.target.timer(self.search.fitted(tiles))())[0]

    def _result(self, timer: Callable[[], float]) -> tuple[float, str | None]:
        try:
            return timer(), None
        except Exception as error:  # compilers raise anything
            self.last_failure = reason(error)
            return math.inf, self.last_failure

    def _report(self, tiles: Tiles, timer: Callable[[], float]) -> None:
        time_us, failure = self._result(timer)
        self.search.report(tiles, time_us)
        self.progress(self.search, tiles, failure)

    def explore(self, seconds: float, candidates: int | None) -> None:
        search, began = self.search, time.monotonic()
        # The start is timed as it is, since published settings may break our rules.
        self._report(search.best, lambda: self.target.timer(search.fitted(search.best))())
        # A candidate that takes this much longer to simulate has far too many tiles to be fast.
        timeout_s = max(60, 10 * (time.monotonic() - began))
        width = min(8, len(os.sched_getaffinity(0))) if check.simulated(self.target.trial) else 0
        running: dict[futures.Future[float], Tiles] = {}
        with futures.ThreadPoolExecutor(width or 1) as threads:
            try:
                while (left := began + seconds - time.monotonic()) > 0:
                    room = len(running) < (width or 1) and len(search.times) + len(running) <= (candidates or math.inf)
                    if room and (tiles := search.propose()):
                        timer = self.target.timer(search.fitted(tiles), timeout_s)
                        if width:
                            running[threads.submit(timer)] = tiles
                        else:
                            self._report(tiles, timer)
                    elif running:
                        for done in futures.wait(running, min(left, 60), futures.FIRST_COMPLETED).done:
                            self._report(running.pop(done), done.result)
                    else:
                        break
            finally:
                while futures.wait(running, 0.05).not_done:
                    pool.interrupt()
