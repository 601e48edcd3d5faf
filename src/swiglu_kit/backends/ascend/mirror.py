"""Which chip a call is for, and how the simulator stands in for an Ascend 950.

PyPTO 0.2.0 reads its chip's description from a file beside its libraries, and ships only the 910B's. A mirror of the
package, all links but for that file, compiles for the 950. Its interpreter ignores `scaled_mm`'s scales and reads E4M3
values above 240 as 240, and its cost model cannot time the chip. So this is for checks, not for results.
"""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import torch

_DESCRIPTION = Path("lib/configs/A2A3.ini")
_CHANGES = {"950": {"NpuArch": 3510, "l0_c_size": 262144, "ub_size": 253952}}
_CHIPS = {"DAV_2201": "910B", "DAV_3510": "950"}  # by PyPTO's name for the architecture; Atlas A2 and A3 share one
_simulated = ContextVar("chip", default="910B")


def chip_of(device: torch.device) -> str:
    """ "910B", "950", or PyPTO's name for an architecture that has no kernels here."""
    if device.type == "cpu":
        return _simulated.get()
    import pypto

    return _CHIPS.get(pypto.platform.npuarch, pypto.platform.npuarch)


@contextlib.contextmanager
def simulating(chip: str) -> Iterator[None]:
    """Inside the block, launchers choose this chip's kernels for CPU tensors."""
    token = _simulated.set(chip)
    try:
        yield
    finally:
        _simulated.reset(token)


def search_path(chip: str, scratch: Path) -> list[str]:
    """Folders that a worker must search before the others, so that it imports a PyPTO for this chip."""
    if chip not in _CHANGES:
        return []
    from swiglu_kit.backends.ascend.calculator import pypto_folder

    package, mirror = pypto_folder(), scratch / "mirror/pypto"
    real = [*reversed(_DESCRIPTION.parents), _DESCRIPTION]
    for folder in real[:-1]:
        (mirror / folder).mkdir(parents=True)
        for entry in (package / folder).iterdir():
            if folder / entry.name not in real:
                (mirror / folder / entry.name).symlink_to(entry)
    text = (package / _DESCRIPTION).read_text()
    for name, value in _CHANGES[chip].items():
        text = re.sub(rf"^{name}=.*", f"{name}={value}", text, flags=re.MULTILINE)
    (mirror / _DESCRIPTION).write_text(text)
    return [str(mirror.parent)]
