"""One kernel at one shape as the tuner sees it: something to time and to check with other tile settings."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace

from swiglu_kit.backends import ascend
from swiglu_kit.backends.ascend import simulator
from swiglu_kit.cases import Variant
from swiglu_kit.tiles import Shape, Tiles, TileTable
from swiglu_kit.tools import check, timing
from swiglu_kit.tools.trial import Trial

# It compiles the clamp in, and leaves the results alone: a value that rounds across a limit would flip its gradient.
_UNREACHED_LIMIT = 2.0**15


@dataclass(frozen=True)
class Target:
    trial: Trial
    pass_: str
    variant: Variant  # the first call that reads these settings
    saving: bool  # they are read by the forward that a backward starts from
    table: TileTable
    shape: Shape  # as the launcher asks the table, which need not be the operator's
    itemsize: int

    def using(self, tiles: Tiles) -> contextlib.AbstractContextManager[None]:
        """An operator may use one table at two shapes, so only this shape gets the settings."""
        place = self.itemsize, self.table.kind.bucket(self.shape)
        return self.table.overridden(
            lambda itemsize, shape: tiles if (itemsize, self.table.kind.bucket(shape)) == place else None
        )

    def timer(self, tiles: Tiles, timeout_s: float | None = None) -> Callable[[], float]:
        """What times these settings. In the simulator it may run on another thread, beside others."""
        if check.simulated(self.trial):
            launches = self._launches(tiles, self.pass_, self.variant)
            return lambda: sum(simulator.time_us(launch, timeout_s) for launch in launches)
        return functools.partial(self._measured_us, tiles)

    def _measured_us(self, tiles: Tiles) -> float:
        trial, function = self.trial, self.trial.ours(**self.variant.keywords)
        with self.using(tiles):
            if self.saving:
                call = functools.partial(trial.start_backward, function)
                return timing.measure([call], trial.device, check.size_us(trial, "backward"))[0]
            return check.measured_us(trial, self.pass_, function)

    def _launches(self, tiles: Tiles, pass_: str, variant: Variant) -> list[ascend.Launch]:
        with self.using(tiles):
            launches = _dry_run(self.trial, pass_, variant)
        # A launcher that derives its own settings from the table's leaves no mark, so then the whole pass counts.
        return [launch for launch in launches if launch.tiles is tiles] or launches

    def _calls(self) -> Iterator[tuple[str, Variant]]:
        """Each variant of the pass, and each again with the most temporaries: a limit, and saving for the backward."""
        cases, last = self.trial.cases, self.trial.cases.passes[-1]
        variants = [variant for pass_, variant in check.runs(self.trial) if pass_ == self.pass_]
        yield from ((self.pass_, variant) for variant in variants)
        takes_limit = "limit" in inspect.signature(cases.function).parameters and "limit" not in self.trial.arguments
        for variant in variants:
            limited = replace(variant, keywords={"limit": _UNREACHED_LIMIT, **variant.keywords})
            crowded = limited if takes_limit else variant
            if last != self.pass_ and self._read_by(last, crowded):
                yield last, crowded
            elif takes_limit:
                yield self.pass_, crowded

    def _read_by(self, pass_: str, variant: Variant) -> bool:
        asked: list[object] = []
        with self.table.overridden(lambda itemsize, shape: asked.append((itemsize, self.table.kind.bucket(shape)))):
            _dry_run(self.trial, pass_, variant)
        return (self.itemsize, self.table.kind.bucket(self.shape)) in asked

    def fault(self, tiles: Tiles) -> str | None:
        """Why these settings must not be stored: a call that would use them misses its golden, or cannot run."""
        simulated = check.simulated(self.trial)
        for pass_, variant in self._calls():
            try:
                with self.using(tiles), ascend.record() if simulated else contextlib.nullcontext():
                    verdicts = self.trial.check(pass_, **variant.keywords)
                for launch in self._launches(tiles, pass_, variant) if simulated else ():
                    simulator.time_us(launch)  # which runs every compiler pass
            except Exception as error:
                return reason(error)
            for verdict in verdicts:
                if not verdict.passed:
                    return (
                        f"{verdict.name} is off by {verdict.error:.2g} ({verdict.metric}), past {verdict.allowed:.2g}"
                    )
        return None


def reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _dry_run(
    trial: Trial, pass_: str, variant: Variant, saved: Callable[[], None] = lambda: None
) -> list[ascend.Launch]:
    """A pass's PyPTO launches, none of which runs; other backends' kernels do. `saved` is called between the passes."""
    function = trial.ours(**variant.keywords)
    with ascend.record(compute=False) as launches:
        run = trial.start_backward(function) if pass_ == "backward" else functools.partial(trial.forward, function)
        saved()
        run()
    return launches


def targets(trial: Trial) -> list[Target]:
    """Each table with something to tune, at each shape that the operator's calls ask it for."""
    asked: list[tuple[TileTable, int, Shape]] = []
    found: dict[object, Target] = {}

    def collect(pass_: str, variant: Variant, saving: bool) -> None:
        for table, itemsize, shape in asked:
            place = table, itemsize, tuple(table.kind.bucket(shape).items())
            found.setdefault(place, Target(trial, pass_, variant, saving, table, shape, itemsize))
        asked.clear()

    with contextlib.ExitStack() as stack:
        for table in trial.cases.tables:
            if any(field.metadata.get("choices") for field in fields(table.kind)):
                stack.enter_context(table.overridden(functools.partial(lambda *call: asked.append(call), table)))
        for pass_, variant in check.runs(trial):
            _dry_run(trial, pass_, variant, functools.partial(collect, pass_, variant, True))
            collect(pass_, variant, False)
    return list(found.values())
