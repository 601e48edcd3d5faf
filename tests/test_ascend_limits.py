"""PyPTO's size limits: long inputs go in parts, and what cannot be split is refused before anything is copied."""

import pytest
import torch
from support import assert_right, backends, cases_of, row_tiles_of, step

from swiglu_kit import fused_swiglu, swiglu_mlp
from swiglu_kit.backends.ascend import kernel, npu, simulator

pytestmark = backends("ascend")


@pytest.mark.parametrize("variant", ["A", "B"])
def test_more_rows_than_one_tensor_holds(target, numbers_only, monkeypatch, variant):
    cases, sizes, most = cases_of("fused_swiglu"), [], 40 * 64
    runner = simulator if target.interpreted else npu
    run = runner.run

    def noted(launch, **options):
        sizes.extend(tensor.numel() for tensor in launch.tensors.values())
        run(launch, **options)

    monkeypatch.setattr(kernel, "MAX_ELEMENTS", most)
    monkeypatch.setattr(runner, "run", noted)
    trial = target.trial(cases, {"m": 45, "k": 16, "n": 64})
    with row_tiles_of(cases, 16):
        assert_right(trial, step(trial, trial.ours(variant=variant)))
    assert max(sizes) <= most


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (fused_swiglu, [(1, 65536), (65536, 16), (65536, 16)], r"x is \[1, 65536\].*65535 columns"),
        (fused_swiglu, [(1, 16), (16, 65536), (16, 65536)], r"w_gate is \[16, 65536\].*65535 columns"),
        (swiglu_mlp, [(1, 16), (16, 65536), (16, 65536), (65536, 16)], "w_gate is .*65535 columns"),
        (fused_swiglu, [(1, 50000), (50000, 50000), (50000, 50000)], "w_gate is .*2147483647 elements"),
    ],
    ids=["k", "n", "i", "weight"],
)
def test_sizes_that_cannot_be_split_are_refused(target, function, shapes, message):
    tensors = [torch.ones(1, dtype=target.half, device=target.device).expand(shape) for shape in shapes]
    with pytest.raises(ValueError, match=message):
        function(*tensors, backend="ascend")
