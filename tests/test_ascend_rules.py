"""The rules that carry Ascend settings to widths that nobody tuned for."""

import itertools
from dataclasses import replace

import pytest
import torch
from support import CPU, assert_right, backends, cases_of

from swiglu_kit.backends import ascend
from swiglu_kit.backends.ascend import chip, simulator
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


def tasks_of(launch, unit, **changes):
    return sum(task.unit == unit for task in simulator.timeline(replace(launch, arguments=launch.arguments | changes)))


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
    assert tasks_of(launches[0], "cube") == tasks_of(launches[1], "cube")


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


@backends("ascend")
@pytest.mark.parametrize(("pass_", "m", "n"), [("forward", 128, 1152), ("forward", 76, 281), ("backward", 19, 523)])
def test_a_tiny_case_is_no_slower_than_with_the_published_settings(target, pass_, m, n):
    trial = Trial(cases_of("silu"), {"m": m, "n": n}, "ascend", CPU, torch.bfloat16)
    with check.Timer() as timer:
        published = bench.published_rows(trial, pass_, timer)
    _, [launch] = check.recorded(trial, pass_, trial.ours(), compute=False)
    assert simulator.time_us(launch) <= bench.total_us(published)


def test_rows_that_just_pass_a_wave_get_shorter_tasks():
    # Two tasks of 14 tiles for each of 40 row tiles would leave 16 cores idle in the fourth wave.
    assert tiles.ASCEND_FORWARD.choose(2, m=5120, k=1000, n=1790).l1_reuse == 10


@backends("ascend")
@pytest.mark.parametrize(("pass_", "m"), [("forward", 512), ("backward", 512), ("backward", 1024)])
def test_a_short_elementwise_call_has_one_task_for_each_core(target, pass_, m):
    trial = Trial(cases_of("swiglu"), {"m": m, "n": 4096}, "ascend", CPU, torch.bfloat16)
    _, [launch] = check.recorded(trial, pass_, trial.ours(), compute=False)
    assert tasks_of(launch, "vector") == chip.VECTOR_CORES


@pytest.mark.parametrize(("m", "tile"), [(1, (16, 1024)), (4096, (64, 256)), (220000, (256, 64))])
def test_few_shares_of_db_are_added_in_wide_tiles(m, tile):
    assert tiles.ASCEND_ACTIVATION.choose(2, m=m, k=512, n=1024).partials_vector() == tile


def test_a_barrier_comes_after_whole_waves():
    assert tiles.ASCEND_FORWARD.choose(2, m=17130, k=2368, n=640).stitch % chip.CUBE_CORES == 0
    assert tiles.ASCEND_FORWARD.choose(2, m=16384, k=2368, n=640).stitch == 128  # which needs none


@backends("ascend")
def test_forced_settings_stay_as_they_are_with_no_bias(target):
    forced = tiles.PUBLISHED[tiles.ASCEND_FORWARD]
    with tiles.ASCEND_FORWARD.forced(forced):
        assert launched({"m": 1024, "k": 128, "n": 512}, without=("b_gate", "b_up")).tiles is forced


@backends("ascend")
@pytest.mark.parametrize("without", [(), ("b_gate", "b_up")], ids=["biased", "plain"])
def test_saving_and_clamping_add_no_tasks(target, without):
    launch = launched({"m": 188, "k": 512, "n": 1024}, without)
    saving = {"save": True, "saved_gate": launch.tensors["y"].clone(), "saved_up": launch.tensors["y"].clone()}
    for changes in saving, saving | {"limit": 7.0}:
        assert tasks_of(launch, "vector", **changes) <= tasks_of(launch, "vector")


@backends("ascend")
def test_the_down_projection_keeps_its_tasks_with_a_limit(target):
    trial = Trial(cases_of("swiglu_mlp"), {"m": 16, "h": 256, "i": 256}, "ascend", CPU, torch.bfloat16)
    _, [launch] = check.recorded(trial, "forward", trial.ours(), compute=False)
    settings = replace(launch.tiles, l0_n=128, l1_reuse=4, down_n=64, down_reuse=1)
    assert [tasks_of(launch, "cube", tiles=settings, limit=limit) for limit in (None, 7.0)] == [1 + 4, 1 + 4]
