"""The rules that carry Ascend settings to widths that nobody tuned for."""

import itertools
from dataclasses import replace

import pytest
import torch
from support import CPU, assert_right, backends, cases_of

from swiglu_kit.backends import ascend
from swiglu_kit.backends.ascend import simulator
from swiglu_kit.backends.ascend.plan import Plan, Product
from swiglu_kit.ops.fused_swiglu import tiles
from swiglu_kit.tools import bench, check
from swiglu_kit.tools.trial import Trial

WIDTHS = (67, 768, 1153, 2048, 2816, 28672)


@pytest.mark.parametrize(
    ("name", "itemsize"), [*itertools.product(["fused_swiglu", "swiglu_mlp"], [2, 4]), ("swiglu_ffn_w8a8", 1)]
)
def test_every_shape_gets_settings_within_the_budgets(name, itemsize):
    tables = [table for table in cases_of(name).published if table.operator == name]
    widths = [dimension for dimension in cases_of(name).reference if dimension != "m"]
    for table, m, sizes in itertools.product(tables, (1, 50, 2000, 30000), itertools.product(WIDTHS, WIDTHS)):
        chosen = table.choose(itemsize, m=m, **dict(zip(widths, sizes, strict=True)))
        assert chosen.broken_rule(itemsize) is None, (table.kernel, m, sizes)


def test_a_deep_product_is_loaded_in_even_parts_beside_x():
    assert Product(8192, 128, 1536, 1024, 2, weights=2).plan() == Plan(l0_n=128, l1_k=512, l1_reuse=8)


def launched(shape, without=()):
    trial = Trial(cases_of("fused_swiglu"), shape, "ascend", CPU, torch.bfloat16)
    trial.arguments = {name: tensor for name, tensor in trial.arguments.items() if name not in without}
    with ascend.record(compute=False) as launches:
        trial.run("forward", trial.ours())
    return launches[0]


@backends("ascend")
def test_a_short_last_load_does_not_make_the_compiler_thrash(target):
    # Loads of 1024, 1024 and 768 take four times as long, once a task has several tiles.
    launch = launched({"m": 128, "k": 2816, "n": 128})
    plan = Product(8192, 128, 2816, 1024, 2, weights=2).plan()
    assert plan.l1_reuse > 1
    launch.arguments["tiles"] = replace(launch.tiles, **plan._asdict())
    assert simulator.time_us(launch) < 50


@backends("ascend")
def test_a_forward_with_no_bias_has_the_same_cube_tasks(target):
    launches = [launched({"m": 1024, "k": 128, "n": 512}, without) for without in ((), ("b_gate", "b_up"))]
    assert launches[0].tiles.cube_bias and launches[0].tiles.tile_m > 128
    biased, plain = (sum(task.unit == "cube" for task in simulator.timeline(launch)) for launch in launches)
    assert biased == plain


@backends("ascend")
@pytest.mark.parametrize("cube_bias", [False, True])
@pytest.mark.parametrize("variant", ["A", "B"])
def test_either_unit_adds_the_bias(target, numbers_only, cube_bias, variant):
    trial = target.trial(cases_of("fused_swiglu"), {"m": 40, "k": 24, "n": 40})
    with tiles.ASCEND_FORWARD.forced(tiles.ForwardTiles(tile_m=32, cube_bias=cube_bias)):
        assert all(verdict.passed for verdict in trial.check("forward", variant=variant))


@backends("ascend")
def test_the_published_settings_are_not_charged_for_absent_rows(target):
    def time_us(m):
        trial = Trial(cases_of("silu"), {"m": m, "n": 128}, "ascend", CPU, torch.bfloat16)
        with check.Timer() as timer:
            rows = bench.published_rows(trial, "forward", timer)
        return bench.total_us(rows)

    assert time_us(16) < time_us(512)


@backends("ascend")
@pytest.mark.parametrize(("k", "n"), [(1270, 40), (40, 1270)], ids=["forward", "dx"])
def test_loads_whose_depth_is_no_power_of_two(target, numbers_only, k, n):
    assert_right(Trial(cases_of("fused_swiglu"), {"m": 131, "k": k, "n": n}, "ascend", target.device, torch.bfloat16))
