"""Compiles every Triton kernel for a named card, with no GPU: `python compile_triton.py CAPABILITY SHARED_BYTES [all]`.

It prints each kernel's name and shared memory as JSON. With `all`, the tiles of larger shapes are compiled too.
"""

import json
import sys

import no_gpu
import torch
from triton.runtime.jit import JITFunction

from swiglu_kit import fused_swiglu, kernel_registry, swiglu_mlp
from swiglu_kit.backends.triton import cublas, launch, layouts
from swiglu_kit.backends.triton.tiles import MatmulTiles
from swiglu_kit.ops.gmm_swiglu_quant import tiles as gmm_tiles
from swiglu_kit.ops.swiglu_ffn_w8a8 import tiles as ffn_tiles
from swiglu_kit.tools import check
from swiglu_kit.tools.trial import Trial

CAPABILITY, SHARED_BYTES = int(sys.argv[1]), int(sys.argv[2])
LIMIT = 7.0 if CAPABILITY == 90 else None
compiled = set()


def compile_only(self, *arguments, warmup, run=JITFunction.run, **options):
    kernel = run(self, *arguments, warmup=True, **options)
    compiled.add((f"{self.fn.__module__}.{self.fn.__name__}", kernel.metadata.shared))


def launch_all(cases):
    trial = Trial(cases, cases.quick, "triton", torch.device("cpu"))
    for pass_, variant in check.runs(trial):
        trial.run(pass_, trial.ours(**variant.keywords, limit=LIMIT))


no_gpu.target(launch.Card(108, SHARED_BYTES, CAPABILITY), compile_only)
done = set()
for name in kernel_registry.names():
    cases = kernel_registry.get_op(name).cases
    launch_all(cases)
    for table in cases.tables if sys.argv[3:] else ():
        if table.backend == "triton" and issubclass(table.kind, MatmulTiles) and table not in done:
            done.add(table)
            chosen = {table.choose(2, m=m, k=4096, n=2048) for m in (16, 256, 8192)}
            for tiles in chosen:
                with table.forced(tiles):
                    launch_all(cases)
layouts.row_major(torch.empty(5, 7, dtype=torch.int8).T)
# The paths that only larger or unaligned operands take.
with gmm_tiles.TRITON_GROUPED.forced(gmm_tiles.ScaledTiles(128, 64, 64)):
    launch_all(kernel_registry.get_op("gmm_swiglu_quant").cases)
ffn_tiles.GatedProductTiles.suit = lambda *shape: True
launch_all(kernel_registry.get_op("swiglu_ffn_w8a8").cases)
gmm_tiles.DECODED_ROWS = 0
launch_all(kernel_registry.get_op("gmm_swiglu_quant").cases)
x, weight = torch.empty(100, 4099, dtype=torch.bfloat16), torch.empty(4099, 3073, dtype=torch.bfloat16)
fused_swiglu(x, weight, weight, backend="triton")
swiglu_mlp(x[:8, :2], weight[:2], weight[:2], weight[:3073], backend="triton")
cublas.product(weight.T, weight, torch.empty(3073, 3073, dtype=torch.bfloat16))
print(json.dumps(sorted(compiled)))
