"""Tile settings as data: how they are declared, stored beside an operator, and chosen for a shape."""

import contextlib
import dataclasses
import functools
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from swiglu_kit import ops
from swiglu_kit.tile_files import Entry, read_entries, update, user_file

Shape = Mapping[str, int]


def shape_text(shape: Shape) -> str:
    """As `--shape` takes it."""
    return ",".join(f"{name}={size}" for name, size in shape.items())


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


def largest_power(value: int) -> int:
    """The largest power of two that is at most `value`."""
    return 1 << value.bit_length() - 1


@dataclasses.dataclass(frozen=True)
class Tiles:
    """One kernel's settings. Subclasses declare each field with `tunable` or `fixed`."""

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        """These settings cut down to a shape and an element size that they were not tuned for."""
        return self

    def carried(self, shape: Shape, itemsize: int) -> Any:
        """A guess from these settings for other widths or another element size. Tuning there replaces it."""
        return self

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        """Settings for any shape with no stored entry of its own, or None to take the nearest entry's."""
        return None

    @staticmethod
    def row_class(m: int) -> int:
        """The row count whose settings this one gets. There are few, so that a kernel is compiled for few settings."""
        return next_power(m)

    @classmethod
    def bucket(cls, shape: Shape) -> dict[str, int]:
        return {**shape, "m": cls.row_class(shape["m"])}

    def broken_rule(self, itemsize: int) -> str | None:
        """The buffer budget or alignment rule that these settings break, if any."""
        return None

    def leads(self, shape: Shape, itemsize: int) -> list[Any]:
        """Settings that are often fast for this kind of kernel, likeliest first. A search tries them early."""
        return []


T = TypeVar("T", bound=Tiles)
Override = Callable[[int, Shape], Any]
_declared: dict[Path, dict[str, set[str]]] = {}  # each operator's kernels, by backend


class TileTable(Generic[T]):
    """The settings of one kernel, read from the `tiles.json` beside the module that declares the table.

    For a built-in operator, an entry of the user's file comes first, at the shape that it was tuned for.
    """

    changes = 0  # counts what may have changed any table's choices, for callers that keep them
    overrides = 0  # how many are in force

    def __init__(self, declared_in: str, backend: str, kernel: str, kind: type[T]) -> None:
        self.path = Path(declared_in).with_name("tiles.json")
        self.operator, self.backend, self.kernel, self.kind = self.path.parent.name, backend, kernel, kind
        self.built_in = Path(ops.__file__).parent.resolve() == self.path.parent.parent.resolve()
        _declared.setdefault(self.path, {}).setdefault(backend, set()).add(kernel)
        self._override: Override | None = None
        self._chosen = functools.lru_cache(maxsize=1024)(self._choose)

    def choose(self, itemsize: int, adapt: Callable[[T], T] | None = None, /, **shape: int) -> T:
        """The stored settings of the nearest shape, fitted to this one. `adapt` changes those, but no forced ones."""
        if self._override is not None and (tiles := self._override(itemsize, shape)) is not None:
            return tiles
        chosen = self._chosen(itemsize, **self.kind.bucket(shape))
        return adapt(chosen) if adapt else chosen

    def _choose(self, itemsize: int, **shape: int) -> T:
        return self.stored(itemsize, shape).fitted(shape, itemsize)

    def forced(self, tiles: T) -> contextlib.AbstractContextManager[None]:
        """Makes every call use exactly these settings."""
        return self.overridden(lambda itemsize, shape: tiles)

    @contextlib.contextmanager
    def overridden(self, override: Override) -> Iterator[None]:
        """Asks `override(itemsize, shape)` first, unless it gives None. Process-wide, so autograd's threads see it."""
        previous, self._override = self._override, override
        TileTable.overrides += 1
        TileTable.changes += 1
        try:
            yield
        finally:
            self._override = previous
            TileTable.overrides -= 1
            TileTable.changes += 1

    def stored(self, itemsize: int, shape: Shape, *, user: bool = True) -> T:
        """The settings that a shape gets, before they are fitted to it."""
        bucket = self.kind.bucket
        shape = bucket(shape)

        def distance(entry: Entry) -> float:
            sizes = [(itemsize, entry.get("itemsize", 2)), *((shape[n], s) for n, s in bucket(entry["shape"]).items())]
            return sum(math.log2(max(ours, 1) / theirs) ** 2 for ours, theirs in sizes)

        found = self._entries(user_file(), shape) if user and self.built_in else []
        found = [(entry, tiles) for entry, tiles in found if distance(entry) == 0] or self._entries(self.path, shape)
        if all(distance(entry) for entry, _ in found) and (ruled := self.kind.by_rule(shape)):
            return ruled
        if not found:
            return self.kind()
        entry, tiles = min(found, key=lambda pair: distance(pair[0]))
        same_widths = distance(entry | {"shape": entry["shape"] | {"m": shape["m"]}}) == 0
        return tiles if same_widths else tiles.carried(shape, itemsize)

    def store(self, path: Path, itemsize: int, shape: Shape, tiles: T, notes: Entry, seen: Sequence[Entry]) -> bool:
        """Writes a shape's entry, unless a faster one has appeared since the caller read `seen`."""
        new = {} if path == self.path else {"operator": self.operator}
        new |= {"backend": self.backend, "kernel": self.kernel}
        entry = new | {"shape": dict(shape), "itemsize": itemsize, "settings": dataclasses.asdict(tiles), **notes}
        written = True

        def change(entries: list[Entry]) -> list[Entry]:
            nonlocal written
            self._entries(path, shape)  # a file that someone has broken is theirs to mend
            for index, old in enumerate(entries):
                if self._owns(old, path) and self._place(old) == self._place(entry):
                    written = old in seen or old.get("time_us", math.inf) >= entry["time_us"]
                    return [*entries[:index], old | entry if written else old, *entries[index + 1 :]]
            return [*entries, entry]

        update(path, change)
        self.forget()
        return written

    def forget(self) -> None:
        """Makes the next call read the files again."""
        self._chosen.cache_clear()
        TileTable.changes += 1

    def _owns(self, entry: Entry, path: Path) -> bool:
        ours = (entry["backend"], entry["kernel"]) == (self.backend, self.kernel)
        return ours and (path == self.path or entry.get("operator") == self.operator)

    def _entries(self, path: Path, shape: Shape) -> list[tuple[Entry, T]]:
        found: list[tuple[Entry, T]] = []
        for number, entry in enumerate(read_entries(path), 1):
            try:
                self._check_names(entry, path)
                if not self._owns(entry, path):
                    continue
                if set(entry["shape"]) != set(shape):
                    raise ValueError(f"its shape must have the dimensions {', '.join(shape)}")
                if any(self._place(entry) == self._place(other) for other, _ in found):
                    raise ValueError("an earlier entry is for the same kernel and shape; delete one of them")
                found.append((entry, self._parsed(entry)))
            except ValueError as error:
                raise ValueError(f"{path}, entry {number}: {error}") from None
        return found

    def _check_names(self, entry: Entry, path: Path) -> None:
        """An entry with a misspelt name would else be ignored."""
        operator, backend, kernel = self.operator, entry["backend"], entry["kernel"]
        if path != self.path and (named := entry.get("operator")) != operator:
            folders = [folder.name for folder in pkgutil.iter_modules(ops.__path__)]
            if named not in folders:
                raise ValueError(f"there is no operator {named!r}; the operators' folders are {', '.join(folders)}")
        elif (kernels := _declared[self.path].get(backend)) is None:
            raise ValueError(
                f"{operator} has no backend {backend!r} with tiles, only {', '.join(_declared[self.path])}"
            )
        elif kernel not in kernels:
            raise ValueError(f"{operator} has no {backend} kernel {kernel!r}, only {', '.join(sorted(kernels))}")

    def _parsed(self, entry: Entry) -> T:
        fields = {field.name: field for field in dataclasses.fields(self.kind)}
        settings = {name: tuple(v) if isinstance(v, list) else v for name, v in entry["settings"].items()}
        for name, value in settings.items():
            if name not in fields:
                raise ValueError(f"{self.kernel} has no setting {name!r}; its settings are {', '.join(fields)}")
            known = [fields[name].default, *fields[name].metadata.get("choices", ())]
            if type(value) not in map(type, known) or (type(value) is int and value < 1 and value not in known):
                raise ValueError(f"{name} cannot be {value!r}; it takes values such as {known[0]!r}")
        tiles, itemsize = self.kind(**settings), entry.get("itemsize", 2)
        if rule := tiles.fitted(tiles.bucket(entry["shape"]), itemsize).broken_rule(itemsize):
            raise ValueError(rule)
        return tiles

    def _place(self, entry: Entry) -> tuple[Shape, int]:
        return self.kind.bucket({"m": 1, **entry["shape"]}), entry.get("itemsize", 2)
