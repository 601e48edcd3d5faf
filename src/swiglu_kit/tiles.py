"""Tile settings as data: how they are declared, stored beside an operator, and chosen for a shape."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

FORMAT = 1
Shape = Mapping[str, int]


def tunable(default: Any, choices: Sequence[Any], reason: str) -> Any:
    """A setting that a search may move among `choices`."""
    return dataclasses.field(default=default, metadata={"choices": tuple(choices), "reason": reason})


def fixed(value: Any, reason: str) -> Any:
    """A setting that a search leaves alone."""
    return dataclasses.field(default=value, metadata={"choices": (), "reason": reason})


def powers(low: int, high: int) -> tuple[int, ...]:
    return tuple(1 << bit for bit in range(low.bit_length() - 1, high.bit_length()))


def next_power(value: int) -> int:
    return 1 << (max(value, 1) - 1).bit_length()


@dataclasses.dataclass(frozen=True)
class Tiles:
    """One kernel's settings. Subclasses declare each field with `tunable` or `fixed`."""

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        """These settings cut down to a shape and an element size that they were not tuned for."""
        return self

    def broken_rule(self, itemsize: int) -> str | None:
        """The buffer budget or alignment rule that these settings break, if any."""
        return None


T = TypeVar("T", bound=Tiles)


class TileTable(Generic[T]):
    """The settings of one kernel, read from the `tiles.json` beside the module that declares the table."""

    def __init__(self, declared_in: str, backend: str, kernel: str, kind: type[T]) -> None:
        self.path = Path(declared_in).with_name("tiles.json")
        self.backend, self.kernel, self.kind = backend, kernel, kind
        self._forced: T | None = None
        self._nearest = functools.lru_cache(maxsize=1024)(self._find_nearest)

    def choose(self, itemsize: int, **shape: int) -> T:
        """The stored settings of the nearest shape, fitted to this one."""
        if self._forced is not None:
            return self._forced
        # Rows count by powers of two, so that a kernel is compiled for few settings whatever the row counts.
        return self._nearest(itemsize, **{**shape, "m": next_power(shape["m"])})

    @contextlib.contextmanager
    def forced(self, tiles: T) -> Iterator[None]:
        """Makes every call use exactly these settings. It is process-wide, so autograd's threads see it too."""
        previous, self._forced = self._forced, tiles
        try:
            yield
        finally:
            self._forced = previous

    def _find_nearest(self, itemsize: int, **shape: int) -> T:
        def distance(entry: dict[str, Any]) -> float:
            return sum(math.log2(max(size, 1) / entry["shape"][name]) ** 2 for name, size in shape.items())

        entries = [e for e in read_entries(self.path) if (e["backend"], e["kernel"]) == (self.backend, self.kernel)]
        settings = min(entries, key=distance)["settings"] if entries else {}
        return self.kind(**settings).fitted(shape, itemsize)


def read_entries(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    stored = json.loads(path.read_bytes())
    if stored["format"] != FORMAT:
        raise ValueError(f"{path} has format {stored['format']}, but this version of swiglu-kit reads format {FORMAT}")
    return stored["entries"]
