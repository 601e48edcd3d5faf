"""The files that hold tuned tile settings: an operator folder's `tiles.json`, and the user's own."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

FORMAT = 1
Entry = dict[str, Any]
_REQUIRED = {"backend": str, "kernel": str, "shape": dict, "settings": dict}
_OPTIONAL = {"operator": str, "itemsize": int, "time_us": int | float}


def user_file() -> Path:
    """Where a user's settings for the built-in operators are."""
    return Path(os.environ.get("SWIGLU_TILES") or "swiglu-tiles.json").expanduser().absolute()


def read_entries(path: Path) -> list[Entry]:
    """A file's entries, none if it does not exist. Anything amiss is a ValueError that names the file."""
    try:
        stored = json.loads(path.read_bytes())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(stored, dict) or set(stored) != {"format", "entries"} or not isinstance(stored["entries"], list):
        raise ValueError(f'{path} must be of the form {{"format": {FORMAT}, "entries": [...]}}')
    if stored["format"] != FORMAT:
        raise ValueError(f"{path} has format {stored['format']!r}, but this version of swiglu-kit reads {FORMAT}")
    for number, entry in enumerate(stored["entries"], 1):
        if fault := _fault(entry):
            raise ValueError(f"{path}, entry {number}: {fault}")
    return stored["entries"]


def _fault(entry: Any) -> str | None:
    if not isinstance(entry, dict):
        return f"it is {entry!r}, not an object"
    if missing := [key for key in _REQUIRED if key not in entry]:
        return f'it has no "{missing[0]}"'
    for key, kind in (_REQUIRED | _OPTIONAL).items():
        if key in entry and not isinstance(entry[key], kind):
            return f'"{key}" cannot be {entry[key]!r}'
    for name, size in {**entry["shape"], "itemsize": entry.get("itemsize", 2)}.items():
        if type(size) is not int or size < 1:
            return f"{name} is {size!r}; it must be a positive whole number"
    return None


def check_writable(path: Path) -> None:
    target = path.resolve()
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise ValueError(f"cannot write {path}: permission denied")


def update(path: Path, change: Callable[[list[Entry]], list[Entry]]) -> None:
    """Rewrites a file's entries."""
    rewrite(path, lambda: as_text(change(read_entries(path))).encode())


def rewrite(path: Path, content: Callable[[], bytes]) -> None:
    """Readers see the old file or the new, and writers take turns. `content` may read the old."""
    import fcntl

    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    # The folder is the lock: the file is about to be replaced, and a lock file would be litter.
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        with partial.open("wb") as file:
            file.write(content())
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
        os.close(folder)


def as_text(entries: list[Entry]) -> str:
    """One line for each key of an entry, which keeps a file short and its diffs readable."""

    def block(entry: Entry) -> str:
        lines = [f"      {json.dumps({key: value}, ensure_ascii=False)[1:-1]}" for key, value in entry.items()]
        return "    {\n" + ",\n".join(lines) + "\n    }"

    return f'{{\n  "format": {FORMAT},\n  "entries": [\n' + ",\n".join(map(block, entries)) + "\n  ]\n}\n"
