"""Every branch of the rules that choose Triton tiles, with numbers checked on a GPU at real depths."""

import pytest
import torch
from support import assert_right, backends, cases_of, step

from swiglu_kit.tools.sweep_points import Point

pytestmark = [backends("triton"), pytest.mark.parametrize("layout", ["weight.T", "[K, N]"])]


@pytest.mark.parametrize(
    ("name", "widths", "rows"),
    [
        ("fused_swiglu", {"k": 2560, "n": 2048}, (9, 100, 250, 500, 1000, 2000, 4100)),
        ("fused_swiglu", {"k": 4096, "n": 12288}, (157, 265, 600)),
        ("fused_swiglu", {"k": 504, "n": 1000}, (1500, 8200)),
        ("fused_swiglu", {"k": 2816, "n": 512}, (4300, 8735)),
        ("fused_swiglu", {"k": 904, "n": 2600}, (100, 2500)),
        ("fused_swiglu", {"k": 1091, "n": 682}, (3000, 14000)),
        ("fused_swiglu", {"k": 4099, "n": 3110}, (9, 100, 700)),
        ("swiglu_mlp", {"h": 1024, "i": 9728}, (9, 30, 60, 700)),
        ("swiglu_mlp", {"h": 3110, "i": 4099}, (9, 100, 700, 3100)),
        ("swiglu_ffn_w8a8", {"h": 2568, "i": 10248}, (9, 100, 300)),
        ("swiglu_ffn_w8a8", {"h": 2560, "i": 1536}, (9, 30, 60, 130, 200, 300, 1000, 1100)),
        ("gmm_swiglu_quant", {"e": 4, "k": 4096, "n": 1024}, (30, 60, 120, 1000, 4200)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_row_count_gets_right_results(accelerator, layout, name, widths, rows):
    cases = cases_of(name)
    for m in rows:
        point = Point(cases, "forward", "", widths | {"m": m}, torch.bfloat16, layout, skewed=True, interface="")
        trial = point.trial("triton", accelerator.device)
        assert_right(trial)
        if name == "fused_swiglu":
            assert_right(trial, step(trial, trial.ours(recompute=True)))
