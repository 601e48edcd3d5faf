"""Finds row counts that need a Triton kernel which a first call does not compile, with no GPU.

It prints, as JSON, the kernels that were compiled ahead and those that were missed. Nothing is really compiled:
each launch only works out the key of Triton's cache.
"""

import json

import no_gpu
import torch
from support import cases_of, step

from swiglu_kit.backends.triton import ahead, launch
from swiglu_kit.backends.triton.tiles import ROW_CLASSES
from swiglu_kit.ops import fused_swiglu
from swiglu_kit.tools.sweep_points import Point

CPU = torch.device("cpu")
# A first call rehearses the top of each class of rows. A rule that reads the exact count differs most at the bottom.
LOWEST = [rows + 1 for rows in ROW_CLASSES[:-1]]
WIDTHS = [
    ("swiglu", {"n": 1003}),
    ("fused_swiglu", {"k": 42, "n": 4076}),
    ("fused_swiglu", {"k": 1024, "n": 2752}),
    ("fused_swiglu", {"k": 2816, "n": 512}),  # with tails of rows
    ("swiglu_mlp", {"h": 747, "i": 367}),
    ("swiglu_mlp", {"h": 272, "i": 725}),
    ("swiglu_mlp", {"h": 604, "i": 6500}),  # with `recompute`, its rows go in chunks
    ("swiglu_ffn_w8a8", {"h": 1031, "i": 768}),
    ("gmm_swiglu_quant", {"e": 3, "k": 512, "n": 518}),
]
prepared, missed = set(), []


def cache_key(self, *arguments, grid, warmup, **options):
    *_, bind = self.device_caches[0]
    return self.fn.__name__, str(bind(*arguments, **options)[1:])


def compared(pick_by_row):
    """In place of `compiled_ahead`."""

    def decorate(launcher):
        def call(*arguments):
            if ahead.state.device is not None:
                return launcher(*arguments)
            by_row = set(map(id, ahead.by_row_tensors(pick_by_row, arguments)))

            def kernels(counts):
                ahead.state.device, ahead.state.kernels = CPU, set()
                ahead.rehearse(launcher, arguments, by_row, counts)
                ahead.state.device = None
                return ahead.state.kernels

            first = kernels(ROW_CLASSES)
            prepared.update(name for name, _ in first)
            missed.extend(f"{name} in {label}" for name, _ in kernels(LOWEST) - first)

        return call

    return decorate


no_gpu.target(launch.Card(132, 227 << 10, 90), cache_key)
ahead.compiled_ahead = compared
fused_swiglu.PADDED_ON = ("cpu",)
for name, widths in WIDTHS:
    for layout in "weight.T", "[K, N]":
        label = f"{name} {widths} {layout}"
        point = Point(cases_of(name), "forward", "", widths | {"m": 3}, torch.float16, layout, False, "")
        trial = point.trial("triton", CPU)
        step(trial)
        if name in ("fused_swiglu", "swiglu_mlp"):
            step(trial, trial.ours(recompute=True))
print(json.dumps({"prepared": sorted(prepared), "missed": missed}))
