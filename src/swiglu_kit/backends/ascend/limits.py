"""How much time and memory one simulation may take."""

import math
import os

_COPIES = 16  # the interpreter takes 13 to 40 times the bytes of a call's tensors


def _setting(name: str, unit: str, default: float) -> float:
    given = os.environ.get(name) or default
    try:
        if 0 < (value := float(given)) < math.inf:
            return value
    except ValueError:
        pass
    raise ValueError(f"{name} is {given!r}; it must be a positive number of {unit}, with no unit after it")


def timeout_s() -> float:
    return _setting("SWIGLU_SIM_TIMEOUT", "seconds", 900)


def memory_bytes() -> int:
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(_setting("SWIGLU_SIM_MEMORY", "GiB", host / 2 / 2**30) * 2**30)


def check_size(subject: str, size_bytes: int, advice: str) -> None:
    """Refuses tensors that would only be stopped at the memory limit, minutes later."""
    if size_bytes > (most := memory_bytes() // _COPIES):
        raise ValueError(
            f"{subject} has {size_bytes / 2**20:,.1f} MiB of tensors, and on this host the simulator takes "
            f"{most / 2**20:,.1f} MiB at a time (SWIGLU_SIM_MEMORY); {advice}"
        )
