"""Measured times, and the hardware's limit. Simulated times come from `backends.ascend.simulator`."""

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from swiglu_kit.backends.ascend import chip
from swiglu_kit.cases import Work

Call = Callable[[], object]
_SMALL_US = 150
_EVICT_BYTES = 128 << 20
_ROUND_US, _GRAPHED_CALLS = 3_000, 10


def is_small(limit_us: float | None) -> bool:
    """Whether Python's launches would hide the kernels of a case with this limit."""
    return limit_us is not None and limit_us < _SMALL_US


def measure(
    calls: Sequence[Call], device: torch.device, limit_us: float | None = None, rounds: int = 25
) -> list[float]:
    """Median microseconds of each call.

    They take short turns in shuffled order. A card at its power limit swings its clock by a tenth, in a rhythm that
    would favour some places of a fixed order.
    """
    graphed = device.type == "cuda" and is_small(limit_us)
    samplers = [_graph_sampler(call, device) if graphed else _sampler(call, device) for call in calls]
    samples: list[list[float]] = [[] for _ in calls]
    order = random.Random(0)
    for _ in range(rounds):
        for index in order.sample(range(len(calls)), len(calls)):
            samples[index] += samplers[index]()
    return [statistics.median(taken) for taken in samples]


def _device_times(call: Call, device: torch.device, repeats: int, before: Call = lambda: None) -> list[float]:
    if device.type == "cpu":
        ticks = [time.perf_counter(), *((call(), time.perf_counter())[1] for _ in range(repeats))]
        return [(end - start) * 1e6 for start, end in itertools.pairwise(ticks)]
    module = torch.get_device_module(device)
    events = [(module.Event(enable_timing=True), module.Event(enable_timing=True)) for _ in range(repeats)]
    for start, end in events:
        before()
        start.record()
        call()
        end.record()
    module.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in events]


@functools.cache
def _evictor(device: torch.device) -> Call:
    """Empties the L2 cache by reading: a write would leave dirty lines for the timed call to flush."""
    if device.type == "cpu":
        return lambda: None
    return torch.zeros(_EVICT_BYTES // 4, device=device).sum


def _sampler(call: Call, device: torch.device) -> Callable[[], list[float]]:
    call()
    once = max(_device_times(call, device, 1)[0], 50)
    warm = int(device.type != "cpu")  # a turn's first call starts on an idle device, and so waits for Python
    return lambda: _device_times(call, device, warm + max(1, int(_ROUND_US / once)), _evictor(device))[warm:]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # one for all graphs, since cuBLAS keeps a workspace for each stream


def _graph(device: torch.device, *steps: Call) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream(device)):
        for step in steps:
            step()
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for step in steps * _GRAPHED_CALLS:
                step()
        finally:
            graph.capture_end()
    return graph


def _graph_sampler(call: Call, device: torch.device) -> Callable[[], list[float]]:
    """Replays a CUDA graph of (evict L2, call), and subtracts the same graph without the call."""
    both, alone = _graph(device, _evictor(device), call), _graph(device, _evictor(device))

    def sample() -> list[float]:
        overhead = statistics.median(_device_times(alone.replay, device, 3))
        return [(total - overhead) / _GRAPHED_CALLS for total in _device_times(both.replay, device, 3)]

    return sample


def wall_us(call: Call, device: torch.device, repeats: int = 200) -> float:
    """The time per call of many calls in a row from Python: launch cost, for a small case."""

    def batch() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) * 1e6 / repeats

    return statistics.median(batch() for _ in range(5))


def peak_mib(call: Call, device: torch.device) -> float | None:
    """The most memory that a call holds beyond its inputs."""
    if device.type == "cpu":
        return None
    module = torch.get_device_module(device)
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    call()
    return (module.max_memory_allocated() - before) / 2**20


@functools.cache
def _gpu_rates(device: torch.device) -> tuple[float, float]:
    """FLOPs and bytes per microsecond, of a large BF16 matmul and a large copy on this card."""
    size = 8192
    a = torch.randn(size, size, device=device, dtype=torch.bfloat16)
    source = torch.randn(8, size, size, device=device, dtype=torch.bfloat16)
    target = torch.empty_like(source)
    (matmul_us,), (copy_us,) = (
        measure([lambda: a @ source[0].T], device),
        measure([lambda: target.copy_(source)], device),
    )
    return 2 * size**3 / matmul_us, 2 * source.nbytes / copy_us


def limit_us(work: Work, backend: str, device: torch.device) -> float | None:
    """The time of the arithmetic or of the memory traffic, whichever is longer. A CPU has no stated limit."""
    if device.type == "cuda":
        flops_per_us, bytes_per_us = _gpu_rates(device)
    elif backend == "ascend":
        flops_per_us, bytes_per_us = chip.FLOPS_PER_US, chip.BYTES_PER_US
    else:
        return None
    return max(work.flops / (flops_per_us * work.rate), work.bytes / bytes_per_us)
