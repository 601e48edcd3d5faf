"""Stops PyPTO 0.2.0's cost model from writing two traces for viewers, which take over a third of a long job's memory.

No setting turns them off. They are written after the simulation has ended, so no time depends on them.
"""

import ctypes
import subprocess

_WRITERS = "_ZN9CostModel6SimSys11OutputTraceESs", "_ZN9CostModel6SimSys19OutputPerfettoTraceESs"


def skip() -> None:
    """Loads empty functions under the writers' names. The first loaded wins, so call this before importing pypto."""
    source = "".join(f'extern "C" void {name}() {{}}' for name in _WRITERS)
    # In memory, since the temporary folder may forbid running code. Conda's Python has no os.memfd_create.
    library = ctypes.CDLL(None).memfd_create(b"unread_traces", 0)
    path = f"/proc/self/fd/{library}"
    command = ["g++", "-shared", "-fPIC", "-nostdlib", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=source, text=True, pass_fds=[library], check=True)
    ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
