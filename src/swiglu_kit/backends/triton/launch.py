"""Launches Triton kernels, and describes the card to their launchers."""

import functools
from typing import Any, NamedTuple

import torch

from swiglu_kit.backends.triton import ahead
from swiglu_kit.backends.triton.recording import note_launch


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # per program
    capability: int  # 90 for Hopper


def card(device: torch.device) -> Card:
    return _card(ahead.state.device or device)


@functools.cache
def _card(device: torch.device) -> Card:
    if device.type != "cuda":  # the interpreter: few multiprocessors, so that persistent programs take several blocks
        return Card(2, 227 * 1024, 0)
    found: Any = torch.cuda.get_device_properties(device)
    return Card(found.multi_processor_count, found.shared_memory_per_block_optin, 10 * found.major + found.minor)


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def even_chunks(rows: int, most: int) -> int:
    """The height, in whole blocks, of the fewest equal chunks of about `most` rows or fewer."""
    return cdiv(rows, 256 * cdiv(rows, max(most, 1))) * 256


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any) -> None:
    """On Hopper a kernel starts while the one before still runs. It gets a last argument for `await_previous`.

    `launch_pdl=False` is for products of many tokens: an early start slows those that share a multiprocessor.
    """
    device = ahead.state.device or device
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device
            return launch(kernel, grid, device, *arguments, **options)
    chained = card(device).capability >= 90
    options["launch_pdl"] = chained and options.get("launch_pdl", True)
    if ahead.state.device is not None:
        ahead.state.kernels.add(kernel.run(*arguments, chained, grid=grid, warmup=True, **options))
    else:
        compiled = kernel[grid](*arguments, chained, **options)
        note_launch(compiled, grid, (*arguments, chained))


def dot_precision(dtype: torch.dtype) -> str:
    """FP32 inputs follow torch's TF32 setting."""
    return "ieee" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"
