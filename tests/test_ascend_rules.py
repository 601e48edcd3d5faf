"""The rules that carry Ascend settings to widths that nobody tuned for."""

import itertools

import pytest
import torch
from support import assert_right, backends, cases_of

from swiglu_kit.ops.fused_swiglu import tiles
from swiglu_kit.tools.trial import Trial

WIDTHS = (67, 768, 1024, 1153, 1536, 2048, 5120, 28672)


@pytest.mark.parametrize("itemsize", [2, 4])
def test_every_shape_gets_settings_within_the_budgets(itemsize):
    tables = [table for table in tiles.TABLES if table.backend == "ascend"]
    for table, m, k, n in itertools.product(tables, (1, 100, 2000, 30000), WIDTHS, WIDTHS):
        assert table.choose(itemsize, m=m, k=k, n=n).broken_rule(itemsize) is None, (table.kernel, m, k, n)


def test_a_deep_product_is_loaded_in_even_parts_beside_x():
    chosen = tiles.ASCEND_FORWARD.choose(2, m=256, k=1280, n=2432)
    assert (chosen.tile_m, chosen.l1_k, chosen.l1_reuse) == (128, 640, 4)


@backends("ascend")
@pytest.mark.parametrize(("k", "n"), [(1270, 40), (40, 1270)], ids=["forward", "dx"])
def test_loads_whose_depth_is_no_power_of_two(target, numbers_only, k, n):
    assert_right(Trial(cases_of("fused_swiglu"), {"m": 131, "k": k, "n": n}, "ascend", target.device, torch.bfloat16))
