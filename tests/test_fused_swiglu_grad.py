"""The gradients of `fused_swiglu`, on every backend of the host."""

import pytest
import torch
from support import assert_right, backends, cases_of, dtype_for, row_tiles_of, sample, small, step

from swiglu_kit import fused_swiglu
from swiglu_kit.backends.ascend import pool, simulator
from swiglu_kit.ops.fused_swiglu import tiles

CASES = cases_of("fused_swiglu")
recomputing = pytest.mark.parametrize("recompute", [False, True], ids=["saved", "recompute"])
pytestmark = pytest.mark.usefixtures("numbers_only")


def assert_step_right(trial, **keywords):
    results = step(trial, trial.ours(**keywords))
    assert {gradient.dtype for gradient in results["backward"].values()} == {trial.dtype}
    assert_right(trial, results)


@backends("ascend", "triton")
@recomputing
def test_reference_shape(whole_device, recompute):
    assert_step_right(whole_device.trial(CASES, CASES.reference), recompute=recompute)


@pytest.mark.parametrize("shape", CASES.ragged, ids=str)
def test_ragged_shapes(target, shape):
    assert_step_right(target.trial(CASES, shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_other_dtypes(target, dtype):
    assert_step_right(target.trial(CASES, sample(CASES, target), dtype_for(target, dtype)))


@backends("ascend")
def test_variant_b_saves_what_the_backward_needs(target):
    trial = target.trial(CASES, {"m": 27, "k": 24, "n": 40})
    trial.arguments["limit"] = 1.5
    assert_step_right(trial, variant="B")


@pytest.mark.parametrize("limit", [None, 1.5])
def test_recompute(target, limit):
    trial = target.trial(CASES, small(CASES))
    trial.arguments["limit"] = limit
    assert_step_right(trial, recompute=True)


@backends("triton", "torch")
@recomputing
def test_what_is_kept_for_the_backward(target, recompute):
    trial, kept = target.trial(CASES, sample(CASES, target)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        trial.start_backward(trial.ours(recompute=recompute))
    inputs = {tensor.data_ptr() for tensor in trial.arguments.values()}
    extra = sum(tensor.nbytes for tensor in kept if tensor.data_ptr() not in inputs)
    assert extra == (0 if recompute else 2 * trial.shape["m"] * trial.shape["n"] * trial.dtype.itemsize)


@pytest.mark.parametrize("limit", [7.0, 7.01], ids=["representable", "between two values"])
def test_saving_in_16_bits_moves_no_value_across_the_limit(target, limit):
    """Gates and ups lie 2^-12 below and above the limit, so that all four round to the same 16 bits."""
    nearest = torch.tensor(limit, dtype=target.half).item()
    below, above = limit - nearest - 2**-12, limit - nearest + 2**-12
    x, weight = torch.ones(1, 1), torch.full((1, 4), nearest)
    operands = x, weight, weight, torch.tensor([below, above] * 2), torch.tensor([below, below, above, above])
    *_, b_gate, b_up = leaves = [t.to(target.device, target.half).requires_grad_() for t in operands]
    fused_swiglu(*leaves, limit=limit, backend=target.backend).sum().backward()
    assert (b_gate.grad == 0).tolist() == [False, True, False, True]
    assert (b_up.grad == 0).tolist() == [False, False, True, True]


@backends("triton")
@recomputing
@pytest.mark.parametrize("wanted", [None, ["x"], ["w_gate", "w_up"]], ids=["all", "x", "weights"])
@pytest.mark.parametrize(("k", "n"), [(32, 64), (32, 61), (29, 64)])
def test_many_more_rows_than_columns(target, recompute, wanted, k, n, monkeypatch):
    """Triton's launcher then merges its products, and recomputes in chunks of rows."""
    monkeypatch.setattr(tiles, "CHUNK_BYTES", 1)
    trial = target.trial(CASES, {"m": 700, "k": k, "n": n})
    assert_right(trial, step(trial, trial.ours(recompute=recompute), wanted))


def cancelling(target, half, k):
    """All but the last three rows cancel, so that even one partial sum rounded to 16 bits swamps the result."""
    trial = target.trial(CASES, {"m": 2 * half + 3, "k": k, "n": 64})
    x, dy = trial.arguments["x"], trial.dy(torch.empty(2 * half + 3, 64))
    x[half:-3], dy[half:-3] = x[:half], -dy[:half]
    return trial


@backends("triton")
def test_chunks_add_to_dw_in_fp32(target, monkeypatch):
    monkeypatch.setattr(tiles, "CHUNK_BYTES", 1)
    assert_step_right(cancelling(target, 640, k=32), recompute=True)


@backends("ascend")
@pytest.mark.parametrize("chunked", [False, True], ids=["one simulation", "chunks"])
def test_sums_over_many_small_tiles(target, chunked, numbers_only, monkeypatch):
    """The simulator adds up its chunks itself, in FP32, which would hide a kernel's own faulty sum."""
    if not target.interpreted:
        pytest.skip("only the simulator feeds rows in chunks")
    jobs, submit = [], pool.submit
    monkeypatch.setattr(pool, "submit", lambda job, *rest: jobs.append(job) or submit(job, *rest))
    monkeypatch.setattr(simulator, "_CHUNK_BYTES", 1 << 17 if chunked else 1 << 40)
    trial = cancelling(target, 16 * (3 if chunked else 140), k=16)
    with row_tiles_of(CASES, 16):
        assert_step_right(trial)
    assert (len(jobs) > len(numbers_only)) == chunked


@backends("ascend")
@pytest.mark.parametrize("transposed", [False, True])
def test_dw_is_summed_over_row_tiles_at_widths_with_a_ragged_last_tile(target, transposed):
    trial = target.trial(CASES, {"m": 40, "k": 130, "n": 200})
    if transposed:
        trial.arguments["w_gate"] = trial.arguments["w_gate"].T.contiguous().T
    with row_tiles_of(CASES, 16):
        assert_step_right(trial)
