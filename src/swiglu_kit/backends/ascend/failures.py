"""Turns what a failed job of the simulator left behind into a message: the cause, the vendor's words, the line."""

import ast
import linecache
import os
import pickle
import re
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from swiglu_kit.backends.ascend import chip
from swiglu_kit.backends.ascend.kernel import Launch

_LOGGED_LINES = 3  # the cause comes first; the rest are its callers giving up
_SPILLED = "opSequenceAfterOOO_"  # the cost model's complaint about a graph with spills in it
_SIZED_BY = {
    "UB": ("vec_m", "vec_n"),
    "L1": ("l0_m", "l0_n", "l1_k"),
    "L0A": ("l0_m", "l0_k"),
    "L0B": ("l0_k", "l0_n"),
    "L0C": ("l0_m", "l0_n"),
}


@dataclass(frozen=True)
class Budget:
    """A buffer that a tile does not fit."""

    buffer: str
    needed_bytes: int | None  # the vendor does not say by how much a tile spills
    size_bytes: int

    def __str__(self) -> str:
        needed = f"{self.needed_bytes / 1024:g} KiB" if self.needed_bytes else "more, with its temporaries"
        return f"{self.buffer} has {self.size_bytes / 1024:g} KiB, and a tile needs {needed}"


def broken_budget(message: str) -> Budget | None:
    """What the vendor's message says of one."""
    if found := re.search(r"size \[(\d+)\] exceeds MEM_(\w+) size \[(\d+)\]", message):
        return Budget(found[2], int(found[1]), int(found[3]))
    return Budget("UB", None, chip.UB_BYTES) if _SPILLED in message else None


def explain(folder: Path, status: int, launch: Launch) -> str:
    """The first error, what the vendor's compiler logged first, and the lines of the kernel that led there."""
    package = launch.kernel.package
    sources = Path(str(sys.modules[package].__file__)).parent
    log = (folder / "log").read_text(errors="replace")
    if (folder / "error").exists():
        message, frames = pickle.loads((folder / "error").read_bytes())[0]  # the later ones are PyPTO's masks
    else:
        message = f"it crashed with {signal.Signals(-status).name}" if status < 0 else f"it exited with status {status}"
        frames = re.findall(r'^  File "(.*)", line (\d+) in ', log, re.MULTILINE)[::-1]  # from faulthandler
    message = re.sub(rf"(?<=module ')({re.escape(package)})\.(\w+)", lambda m: f"{sources / m[2]}.py", message)
    lines = [line for line in message.splitlines() if not re.search(r"\) \[0x[0-9a-f]+\]", line)]  # C++ stack frames
    logged = re.findall(r"^\[ERROR\] PYPTO\S* \S+ (?:\[[^\]]*\]:?)*(.*)$", log, re.MULTILINE)
    lines += list(dict.fromkeys(logged))[:_LOGGED_LINES]
    places = [
        (file, int(n)) for file, n in frames if file.startswith(f"{sources}{os.sep}") or file.endswith("_pypto.py")
    ]
    calls: tuple[str, ...] = ()
    if budget := broken_budget("\n".join(lines)):
        names = [name for name in _SIZED_BY.get(budget.buffer, ()) if hasattr(launch.tiles, name)]
        calls = ("set_vec_tile_shapes", "set_vector_tiles") if budget.buffer == "UB" else ("set_cube_tile_shapes",)
        settings = ", ".join(f"{name}={getattr(launch.tiles, name)}" for name in names)
        hint = f" (the settings have {settings})" * bool(names)
        lines.insert(0, f"{budget}. Give {calls[0]} a smaller tile{hint}")
    for file, number in places or _suspects(sources / "kernels_pypto.py", launch.kernel.name, calls):
        linecache.checkcache(file)
        lines.append(f"at {file}:{number}: {linecache.getline(file, number).strip()}")
    return "\n  ".join(line.strip()[:500] for line in lines if line.strip())


def _suspects(file: Path, kernel: str, calls: tuple[str, ...]) -> list[tuple[str, int]]:
    """The compiler's passes know no line. So this is where the kernel makes one of the calls, or else its `def`."""
    try:
        functions = {node.name: node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.FunctionDef)}
    except (OSError, SyntaxError):
        return []
    if kernel not in functions:
        return []
    helpers = [functions[n.id] for n in ast.walk(functions[kernel]) if isinstance(n, ast.Name) and n.id in functions]
    for candidates in [functions[kernel]], helpers:
        called = (node.func for function in candidates for node in ast.walk(function) if isinstance(node, ast.Call))
        if numbers := {node.lineno for node in called if ast.unparse(node).rpartition(".")[2] in calls}:
            return [(str(file), number) for number in sorted(numbers)]
    return [(str(file), functions[kernel].lineno)]
