"""The rows that `check` and `bench` report."""

from dataclasses import asdict, dataclass, field
from typing import Any

from swiglu_kit.backends.ascend import Launch, failures
from swiglu_kit.faults import Fault
from swiglu_kit.tiles import Shape
from swiglu_kit.tolerances import Verdict
from swiglu_kit.tools.trial import Trial


@dataclass
class Row:
    op: str
    pass_: str
    backend: str
    kernel: str
    default: bool  # a plain call of the pass runs this kernel
    shape: Shape
    time_us: float | None = None
    timing: str | None = None  # "measured" or "simulated"
    note: str | None = None

    # Against the golden: the output that comes closest to its tolerance.
    passed: bool | None = None
    output: str | None = None
    metric: str | None = None
    error: float | None = None
    tolerance: float | None = None
    faults: list[Fault] = field(default_factory=list)  # one for each output that missed
    budget: failures.Budget | None = None  # the buffer that a tile overflowed
    warnings: list[str] = field(default_factory=list)

    # Benchmarks compare the rows of one shape and span.
    span: str | None = None  # "forward", "backward" or "forward+backward"
    role: str | None = None  # "ours", "total", "peer" or "limit"
    speedup: float | None = None  # the best peer's time over this one
    peak_mib: float | None = None
    wall_us: float | None = None

    @classmethod
    def of(cls, trial: Trial, pass_: str, kernel: str, default: bool = False, **fields: Any) -> "Row":
        return cls(trial.cases.name, pass_, trial.backend, kernel, default, dict(trial.shape), **fields)

    def judged(self, verdicts: list[Verdict], launch: Launch | None = None) -> "Row":
        """With the PyPTO launch that wrote these results, faults are placed among its row tiles."""
        worst = max(verdicts, key=lambda v: (not v.passed, v.error / v.allowed if v.allowed else v.error))
        self.passed, self.output, self.metric = worst.passed, worst.name, worst.metric
        self.error, self.tolerance = worst.error, worst.allowed
        self.faults = [verdict.fault for verdict in verdicts if verdict.fault]
        if launch and launch.kernel.by_row:
            self.faults = [fault.within_tiles(launch.tiles.tile_m) for fault in self.faults]
        return self

    def failed(self, error: Exception) -> "Row":
        self.passed, self.note, self.budget = False, str(error), failures.broken_budget(str(error))
        return self

    def as_json(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: plain(inner) for name, inner in value.items()}
            if isinstance(value, list):
                return list(map(plain, value))
            return None if isinstance(value, float) and not abs(value) < float("inf") else value  # JSON has no NaN

        return {name.rstrip("_"): plain(value) for name, value in asdict(self).items()}
