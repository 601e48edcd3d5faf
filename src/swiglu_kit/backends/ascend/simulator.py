"""Runs a kernel with no NPU: numbers from PyPTO's interpreter, time from its cost model."""

import os
from typing import Any

import torch

from swiglu_kit.backends.ascend import pool, time_cache
from swiglu_kit.backends.ascend.chip import BYTES_PER_US, Task
from swiglu_kit.backends.ascend.kernel import Launch

# The interpreter keeps a copy of every by-row tensor for each loop iteration, so its memory is quadratic in rows.
_CHUNK_BYTES = 256 << 20
_compiled: set[str] = set()


def _timeout_s() -> float:
    return float(os.environ.get("SWIGLU_SIM_TIMEOUT", "900"))


def _chunk_rows(launch: Launch, rows: int) -> int:
    """Whole row tiles, as many as keep the interpreter's copies within bounds."""
    tile_m = launch.tiles.tile_m
    width = sum(tensor[0].numel() for name, tensor in launch.tensors.items() if name in launch.kernel.by_row)
    if not width:
        return rows
    return tile_m * max(1, int((_CHUNK_BYTES / (4 * width * tile_m)) ** 0.5))


def run(launch: Launch, *, every_pass: bool = True) -> None:
    """Fills the launch's outputs. An element that the kernel never writes keeps its value.

    The interpreter accepts kernels that the compiler rejects, so a kernel's first run goes through every pass.
    """
    kernel, tensors = launch.kernel, launch.tensors
    by_row = [name for name in kernel.by_row if name in tensors]
    rows = len(tensors[by_row[0]]) if by_row else 1
    step = _chunk_rows(launch, rows)
    signature = _signature(launch)
    # Each chunk's share of a sum stays in FP32, so that the total is still cast once.
    summed = [name for name in kernel.outputs if name in tensors and name not in by_row and rows > step]
    totals = {name: torch.zeros_like(tensors[name], dtype=torch.float32) for name in summed}
    for start in range(0, rows, step):
        chunk = {name: tensors[name][start : start + step] for name in by_row}
        chunk |= {name: torch.full_like(total, torch.nan) for name, total in totals.items()}
        targets = tensors | chunk
        # Saving a view would save all of its storage.
        arguments = launch.arguments | {name: _compact(tensor) for name, tensor in targets.items()}
        job = {"want": "numbers", "kernel": kernel, "arguments": arguments, "blanks": {}}
        results = pool.submit(job | {"every_pass": every_pass and signature not in _compiled}, _timeout_s())
        if every_pass:
            _compiled.add(signature)
        for name, values in results.items():
            if name in totals:
                totals[name] += values
            else:
                targets[name].copy_(values)
    for name, total in totals.items():
        tensors[name].copy_(total)


def _signature(launch: Launch) -> str:
    """What the compiler sees of a launch."""
    static = {name: (t.dtype, t.shape[name in launch.kernel.by_row :]) for name, t in launch.tensors.items()}
    return repr((launch.kernel, launch.arguments | static))


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def timeline(launch: Launch, timeout_s: float | None = None) -> list[Task]:
    """Every task that the cost model schedules for the whole launch."""
    # Only INT32 tensors can steer a kernel's loops; the others' values do not affect the time.
    blanks = {name: (t.shape, t.dtype) for name, t in launch.tensors.items() if t.dtype != torch.int32}
    arguments = {name: value for name, value in launch.arguments.items() if name not in blanks}
    job: dict[str, Any] = {"want": "time", "kernel": launch.kernel, "arguments": arguments, "blanks": blanks}
    return time_cache.remembered(job, lambda: pool.submit(job, timeout_s or _timeout_s()))


def time_us(launch: Launch, timeout_s: float | None = None) -> float:
    """The cost model's time, but never less than it takes to move each tensor once: the model shares no bandwidth."""
    modelled = max((task.end_us for task in timeline(launch, timeout_s)), default=0.0)
    return max(modelled, sum(tensor.nbytes for tensor in launch.tensors.values()) / BYTES_PER_US)
