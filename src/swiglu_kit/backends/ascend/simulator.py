"""Runs a kernel with no NPU: numbers from PyPTO's interpreter, time from its cost model."""

from functools import partial
from typing import Any

import torch

from swiglu_kit.backends.ascend import limits, pool, time_cache
from swiglu_kit.backends.ascend.chip import BYTES_PER_US, Task
from swiglu_kit.backends.ascend.kernel import Launch

# The interpreter keeps a copy of every by-row tensor for each loop iteration, so its memory is quadratic in rows.
_CHUNK_BYTES = 256 << 20
_compiled: set[str] = set()


def _chunk_rows(launch: Launch) -> int:
    """Whole row tiles, as many as keep the interpreter's copies within bounds."""
    tile_m = launch.tiles.tile_m
    width = sum(tensor[0].numel() for name, tensor in launch.tensors.items() if name in launch.kernel.by_row)
    return tile_m * max(1, int((_CHUNK_BYTES / (4 * max(width, 1) * tile_m)) ** 0.5))


def check_size(launch: Launch) -> None:
    """Rows go in chunks, so only a tile of them counts."""
    by_row, tile_m = launch.kernel.by_row, launch.tiles.tile_m
    size = sum((tensor[:tile_m] if name in by_row else tensor).nbytes for name, tensor in launch.tensors.items())
    limits.check_size(f"kernel {launch.kernel.name}", size, "give it fewer columns or experts")


def run(launch: Launch, *, every_pass: bool = True) -> None:
    """Fills the launch's outputs. An element that the kernel never writes keeps its value.

    The interpreter accepts kernels that the compiler rejects, so a kernel's first run goes through every pass.
    """
    launch.in_parts(_chunk_rows(launch), partial(_interpret, signature=_signature(launch), every_pass=every_pass))


def _interpret(chunk: Launch, signature: str, every_pass: bool) -> None:
    # Saving a view would save all of its storage.
    arguments = chunk.arguments | {name: _compact(tensor) for name, tensor in chunk.tensors.items()}
    job = {"want": "numbers", "kernel": chunk.kernel, "arguments": arguments, "blanks": {}}
    results = pool.submit(job | {"every_pass": every_pass and signature not in _compiled}, limits.timeout_s())
    if every_pass:
        _compiled.add(signature)
    for name, values in results.items():
        chunk.tensors[name].copy_(values)


def verify(launch: Launch, scheduled: bool = True) -> None:
    """Raises unless the graph that leaves the compiler's passes computes what the traced one does.

    Without `scheduled` it stops before each task's steps are ordered, for two things that the verifier then misreads.
    It reloads a spilled tail as a whole tile, where the code generator goes by the valid shape that the spill keeps.
    And it runs a `view(dtype=)` as a copy, which the scheduler may have put before the data exists.
    """
    job = {"want": "numbers", "kernel": launch.kernel, "arguments": launch.arguments, "blanks": {}}
    # Tiles sum in another order, which can flip a BF16's last place. PyPTO's default of 1e-3 is finer than that.
    last_pass = "CodegenPreproc" if scheduled else "AddAlloc"
    options = {"pass_verify_pass_filter": [last_pass], "pass_verify_error_tol": [2**-7, 1e-3]}
    pool.submit(job | {"every_pass": True, "verify": options}, limits.timeout_s())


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
    return time_cache.remembered(job, lambda: pool.submit(job, timeout_s or limits.timeout_s()))


def time_us(launch: Launch, timeout_s: float | None = None) -> float:
    """The cost model's time, but never less than it takes to move each tensor once: the model shares no bandwidth."""
    modelled = max((task.end_us for task in timeline(launch, timeout_s)), default=0.0)
    return max(modelled, sum(tensor.nbytes for tensor in launch.tensors.values()) / BYTES_PER_US)
