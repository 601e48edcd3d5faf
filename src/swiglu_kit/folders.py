"""Loads a designer's own operator folder, from anywhere on disk."""

import dataclasses
import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path

from swiglu_kit.backends import NAMES
from swiglu_kit.cases import Cases

_PREFIX = "swiglu_folder_"
_PARTS = {
    "__init__.py": "which makes the folder a package",
    "cases.py": "which has the table of cases",
    "on_ascend.py": "which launches the kernels",
    "kernels_pypto.py": "which has the kernels",
}
_loaded: set[Path] = set()


def load(path: str | os.PathLike[str]) -> list[Cases]:
    """The `CASES` of the folder's `cases.py`, as its files are now. Anything amiss is a ValueError that says where."""
    folder = Path(path).expanduser().resolve()
    for part, job in _PARTS.items():
        if not (folder / part).is_file():
            raise ValueError(f"{folder / part} is missing, {job}; `swiglu new` writes a whole operator folder")
    _loaded.add(folder)
    backends = tuple(name for name in NAMES if (folder / f"on_{name}.py").is_file())
    # Python takes bytecode for fresh after an edit of the same size within the same second, so none is written.
    previous, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        package = _import(folder)
        table = getattr(importlib.import_module(".cases", package), "CASES", None)
        for backend in set(backends) - {"triton"}:
            importlib.import_module(f".on_{backend}", package)
    except Exception as error:
        raise ValueError(blame(error) or f"cannot load {folder}: {error}") from error
    finally:
        sys.dont_write_bytecode = previous
    if not isinstance(table, tuple | list) or not table or not all(isinstance(cases, Cases) for cases in table):
        raise ValueError(f"{folder / 'cases.py'} must end with a tuple of tables, such as CASES = (Cases(...),)")
    for tiles in (tiles for cases in table for tiles in cases.tables):
        tiles.forget()
    return [dataclasses.replace(cases, folder=folder, backends=backends) for cases in table]


def _sources(package: Path) -> list[Path]:
    inner = [file for marker in sorted(package.glob("*/__init__.py")) for file in _sources(marker.parent)]
    return sorted(file for file in package.glob("*.py") if file.stem.isidentifier()) + inner


def _import(folder: Path) -> str:
    """Imports the package under a name made of its place and its code, so that nothing is shared or stale."""
    digest = hashlib.sha256(os.fsencode(folder))
    for file in _sources(folder):
        source = file.read_bytes()
        digest.update(os.fsencode(file) + source)
        if file.name.endswith("_pypto.py"):  # only the simulator's worker imports these
            compile(source, file, "exec")
    name = _PREFIX + digest.hexdigest()[:16]
    if name not in sys.modules:
        importlib.invalidate_caches()
        spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return name


def blame(error: BaseException) -> str | None:
    """The error with the file and line of a loaded folder that led to it, or None if no such code ran."""
    places = [(frame.filename, frame.lineno, frame.line) for frame in traceback.extract_tb(error.__traceback__)]
    message = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno, error.text))
        message = error.msg
    elif isinstance(error, ModuleNotFoundError) and error.name and error.name.startswith(_PREFIX):
        message = f"the folder has no {'/'.join(error.name.split('.')[1:])}.py"
    elif isinstance(error, ImportError) and error.path and error.name and error.name.startswith(_PREFIX):
        message = message.replace(f"{error.name!r} ({error.path})", error.path.removesuffix("__init__.py"))
    for file, number, text in reversed(places):
        if _loaded.intersection(Path(file).parents):
            return f"{type(error).__name__}: {message}\n  at {file}:{number}: {(text or '').strip()}"
    return None
