"""Compiles every Triton kernel for a named card, with no GPU: `python compile_triton.py CAPABILITY SHARED_BYTES [all]`.

It prints each kernel's name and shared memory as JSON. With `all`, the tiles of larger shapes are compiled too.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from swiglu_kit import backends, kernel_registry
from swiglu_kit.backends.triton import launch
from swiglu_kit.backends.triton.tiles import MatmulTiles
from swiglu_kit.tools import check
from swiglu_kit.tools.trial import Trial

CAPABILITY, SHARED_BYTES = int(sys.argv[1]), int(sys.argv[2])
compiled = set()


class Target:
    """What Triton asks of a driver in order to compile."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)


def compile_only(self, *arguments, warmup, run=JITFunction.run, **options):
    kernel = run(self, *arguments, warmup=True, **options)
    compiled.add((f"{self.fn.__module__}.{self.fn.__name__}", kernel.metadata.shared))


def launch_all(cases):
    trial = Trial(cases, cases.quick, "triton", torch.device("cpu"))
    for pass_, variant in check.runs(trial):
        trial.run(pass_, trial.ours(**variant.keywords))


triton.runtime.driver.set_active(Target())
JITFunction.run = compile_only
launch._card = lambda device: launch.Card(108, SHARED_BYTES, CAPABILITY)
backends.obstacle = lambda backend, device: None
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
launch.row_major(torch.empty(5, 7, dtype=torch.int8).T)
launch.row_major(torch.empty(5, 7, dtype=torch.bfloat16))
print(json.dumps(sorted(compiled)))
