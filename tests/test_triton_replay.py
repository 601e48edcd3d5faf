"""A first call compiles for every row count, and repeated calls are replayed. Poisoned outputs switch both off."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    LAYOUTS,
    assert_right,
    assert_same_bits,
    backends,
    bits,
    cases_of,
    operators,
    sample,
    step,
    tensors_of,
)

from swiglu_kit import outputs, swiglu
from swiglu_kit.ops.gmm_swiglu_quant import tiles as gmm_tiles
from swiglu_kit.tiles import TileTable
from swiglu_kit.tools import timing
from swiglu_kit.tools.trial import Trial

pytestmark = backends("triton")
CALLS = 3  # a signature is seen, then recorded, then replayed


@pytest.fixture
def replays(accelerator, monkeypatch):
    """Counts the replays."""
    from swiglu_kit.backends.triton import plans

    count, run = [], plans.Plan.run
    monkeypatch.setattr(outputs, "_poisoned", False)
    monkeypatch.setattr(plans.Plan, "run", lambda *arguments: (count.append(1), run(*arguments))[1])
    return count


def assert_each_call_matches_a_fresh_launch(trials):
    for trial in trials:
        got = step(trial), trial.forward(trial.ours())
        with outputs.poisoned():
            assert_same_bits(got[0], step(trial))
            assert_same_bits(got[1], trial.forward(trial.ours()))


@operators()
def test_a_replay_reads_the_new_tensors(accelerator, replays, cases):
    shape = {**sample(cases, accelerator), "m": 9}
    shape = {name: size if name in "me" else -(-size // 64) * 64 for name, size in shape.items()}
    assert_each_call_matches_a_fresh_launch([accelerator.trial(cases, shape, seed=seed) for seed in range(CALLS)])
    assert replays


@operators()
@pytest.mark.parametrize("layout", ["misaligned", "sliced"])
def test_calls_that_copy_an_operand_copy_it_each_time(accelerator, replays, cases, layout):
    trials = [accelerator.trial(cases, sample(cases, accelerator), seed=seed) for seed in range(CALLS)]
    for trial in trials:
        trial.arguments |= {name: LAYOUTS[layout](tensor) for name, tensor in tensors_of(trial).items()}
    assert_each_call_matches_a_fresh_launch(trials)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("swiglu_mlp", {"m": 300, "h": 256, "i": 512}),
        ("swiglu_mlp", {"m": 20, "h": 1001, "i": 1030}),
        ("swiglu_mlp", {"m": 300, "h": 1001, "i": 1030}),
        ("swiglu_mlp", {"m": 2100, "h": 301, "i": 603}),
        ("fused_swiglu", {"m": 300_000, "k": 64, "n": 256}),
        ("fused_swiglu", {"m": 3000, "k": 203, "n": 301}),
    ],
    ids=["cuBLAS", "in place", "padded", "padded for cuBLAS", "chunks", "gaps"],
)
def test_a_whole_training_step_is_replayed(accelerator, replays, name, shape, recompute):
    for seed in range(CALLS + 1):
        trial = accelerator.trial(cases_of(name), shape, seed=seed)
        replays.clear()
        got = step(trial, trial.ours(recompute=recompute))
    assert len(replays) == 2
    with outputs.poisoned():
        assert_same_bits(got, step(trial, trial.ours(recompute=recompute)))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("swiglu_ffn_w8a8", {"m": 600, "h": 2560, "i": 1536}),
        ("gmm_swiglu_quant", {"e": 4, "m": 1000, "k": 256, "n": 512}),
        ("fused_swiglu", {"m": 9000, "k": 256, "n": 512}),
    ],
    ids=["gated product", "chunks of tall blocks", "K-major copy"],
)
def test_the_ways_for_many_rows_are_replayed(accelerator, replays, monkeypatch, name, shape):
    monkeypatch.setattr(gmm_tiles, "CHUNK_BYTES", 1)
    monkeypatch.setattr(TileTable, "overrides", 1)  # else every row count up to 524,288 is rehearsed in such chunks
    trials = [accelerator.trial(cases_of(name), shape, seed=seed) for seed in range(CALLS)]
    for trial in trials if "e" in shape else ():
        trial.arguments["weight"] = trial.arguments["weight"].mT.contiguous().mT
    assert_each_call_matches_a_fresh_launch(trials)
    assert replays


def test_a_replay_made_in_inference_mode_works_outside_it(accelerator, replays):
    trial = accelerator.trial(cases_of("swiglu_mlp"), {"m": 200, "h": 192, "i": 320})
    with torch.inference_mode():
        for _ in range(CALLS + 1):
            trial.forward(trial.ours())
    assert_right(trial, {"forward": trial.forward(trial.ours())})


def test_one_tensor_passed_twice_is_not_mistaken_for_the_rule(accelerator, replays):
    gate, up = torch.randn(2, 3, 80, device=accelerator.device)
    for _ in range(CALLS):
        swiglu(gate, gate)
    for _ in range(CALLS):
        torch.testing.assert_close(swiglu(gate, up), torch.nn.functional.silu(gate) * up)


def test_new_tile_settings_take_effect(accelerator, replays):
    cases = cases_of("swiglu")
    trial = Trial(cases, {"m": 5, "n": 256}, "triton", accelerator.device)
    for _ in range(CALLS):
        trial.forward(trial.ours())
    replays.clear()
    table = next(table for table in cases.tables if (table.backend, table.kernel) == ("triton", "forward"))
    with table.forced(dataclasses.replace(table.kind(), block_n=128)):
        trial.forward(trial.ours())
    assert not replays


@operators()
@pytest.mark.parametrize("aligned", [True, False])
def test_a_new_row_count_compiles_nothing(accelerator, replays, monkeypatch, cases, aligned):
    import triton

    widths = {name: size if name == "e" else 3 * 448 for name, size in cases.quick.items()}
    widths |= {"n": 6 * 448} if "n" in widths else {}
    if not aligned:
        widths = {name: size if name == "e" else size + cases.size_step for name, size in widths.items()}
    step(accelerator.trial(cases, widths | {"m": 37}, torch.float16))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda fn, **_: compiled.append(fn.name))
    for m in 1, 16, 17, 100, 333, 2049, 20000:
        step(accelerator.trial(cases, widths | {"m": m}, torch.float16))
    assert not compiled


@pytest.mark.parametrize("rows", [(1, 7), (7, 1)], ids=str)
def test_one_row_of_a_packed_tensor_and_many_share_their_compilation(accelerator, replays, monkeypatch, rows):
    import triton

    compiled, options = [], {"limit": 3.0, "variant": "B" if rows[0] == 1 else "A"}
    first, second = (torch.randn(1, m, 2 * 1344, device=accelerator.device).half().chunk(2, -1) for m in rows)
    swiglu(*first, **options)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda fn, **_: compiled.append(fn.name))
    swiglu(*second, **options)
    assert not compiled


def test_threads_that_make_the_same_first_call_leave_a_small_plan(accelerator, replays):
    trial = accelerator.trial(cases_of("swiglu_ffn_w8a8"), {"m": 8, "h": 1088, "i": 576})
    with ThreadPoolExecutor(CALLS) as threads:
        list(threads.map(trial.forward, [trial.ours()] * CALLS))
    for _ in range(CALLS):
        assert timing.peak_mib(lambda: trial.forward(trial.ours()), accelerator.device) < 10
    assert replays


@operators()
def test_a_new_thread_and_a_cuda_graph_replay_too(accelerator, replays, cases):
    shape = {name: 9 if name == "m" else size for name, size in cases.quick.items()}
    trial, other = accelerator.trial(cases, shape), accelerator.trial(cases, shape, seed=1)
    want, *_ = [trial.forward(trial.ours()) for _ in range(CALLS)]
    with ThreadPoolExecutor(1) as thread:
        assert_same_bits(thread.submit(trial.forward, trial.ours()).result(), want)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = trial.forward(trial.ours())
    if "group_list" in other.arguments:
        other.arguments["group_list"] = torch.tensor([0, 7], device=accelerator.device)
    for name, tensor in tensors_of(trial).items():
        bits(tensor).copy_(bits(other.arguments[name]))
    graph.replay()
    assert_same_bits(got, other.forward(other.ours()))


def test_weights_that_lie_at_other_distances_get_plans_of_their_own(accelerator, replays):
    trial = accelerator.trial(cases_of("fused_swiglu"), {"m": 4096, "k": 1024, "n": 2048})
    room = torch.randn(4, 2048, 1024, device=accelerator.device).bfloat16().mT / 32
    for gate, up in [(0, 1), (0, 2), (3, 1), (2, 3), (1, 1)] * CALLS:
        trial.arguments |= {"w_gate": room[gate], "w_up": room[up]}
        assert_right(trial, {"forward": trial.forward(trial.ours())})
    assert replays
