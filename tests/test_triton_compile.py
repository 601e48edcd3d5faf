"""Triton's interpreter checks the kernels' logic. Ahead-of-time compilation checks the rest, with no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import backends

ROOT = Path(__file__).parent.parent
SHARED = (
    "linear_triton.linear",
    "linear_triton.add_splits",
    "blocks_triton.copy",
    "mxfp8_triton.decode_tokens",
    "mxfp8_triton.decode_weights",
    "unaligned_triton.arrange_tokens",
    "unaligned_triton.shifted_linear",
)


def launched_kernels():
    """Every kernel that a launcher names."""
    names = set()
    for path in ROOT.glob("ops/*/on_triton.py"):
        for name in re.findall(r"kernels_triton\.(\w+)", path.read_text()):
            names.add(f"swiglu_kit.ops.{path.parent.name}.kernels_triton.{name}")
    return names | {f"swiglu_kit.atoms.{name}" for name in SHARED}


def printed_by(target, script, *arguments):
    if target.device.type == "cuda":
        pytest.skip("ahead-of-time compilation runs on hosts with no GPU")
    command = [sys.executable, ROOT / "tests" / script, *arguments]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@backends("triton")
def test_a_first_call_prepares_the_kernels_of_every_row_count(target):
    found = printed_by(target, "rehearse_triton.py")
    assert {"forward", "backward_recomputed", "linear", "grouped_swiglu", "gated_product"} <= set(found["prepared"])
    assert not found["missed"]


@backends("triton")
@pytest.mark.parametrize(
    ("capability", "shared_kib", "settings"), [(90, 227, []), (80, 163, []), (89, 99, ["all"])], ids=str
)
def test_kernels_compile_within_the_cards_shared_memory(target, capability, shared_kib, settings):
    compiled = printed_by(target, "compile_triton.py", str(capability), str(shared_kib << 10), *settings)
    assert {name for name, _ in compiled} == launched_kernels()
    assert not [(name, shared) for name, shared in compiled if shared > shared_kib << 10]
