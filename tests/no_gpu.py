"""Lets a script launch Triton kernels for a named card, on a host that has none."""

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from swiglu_kit import backends
from swiglu_kit.backends.triton import launch


class Driver:
    """What Triton asks of one in order to compile."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def target(card, run):
    """From now on the Triton backend takes CPU tensors, and each launch is a call of `run`."""
    triton.runtime.driver.set_active(Driver(card.capability))
    JITFunction.run = run
    launch._card = lambda device: card
    backends.obstacle = lambda backend, device: None
