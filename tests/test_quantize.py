import math

import pytest
import torch
from support import LAYOUTS, assert_same_bits, guarded_outputs

from swiglu_kit import BackendUnavailableError, quantize_int8, quantize_mxfp8
from swiglu_kit.golden import quantize as golden
from swiglu_kit.ops.gmm_swiglu_quant import mxfp8

pytestmark = pytest.mark.usefixtures("numbers_only")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def on(target, t, dim):
    return [result.cpu() for result in quantize_int8(t.to(target.device), dim, backend=target.backend)]


def test_int8_hard_rows(target):
    rows = torch.zeros(7, 8)
    rows[0] = torch.tensor([127, 0.5, 1.5, 2.5, -0.75, -1.5, 125.5, 126.5])
    rows[2], rows[3] = rows[0] * -(2.0**120), rows[0] * 2.0**-120
    rows[4:, 3] = torch.tensor([math.nan, math.inf, -math.inf])
    q, scale = on(target, rows, 1)
    rounded = [127, 0, 2, 2, -1, -2, 126, 126]
    assert q[:4].tolist() == [rounded, [0] * 8, [-value for value in rounded], rounded]
    assert scale[:4].tolist() == [1, 0, 2.0**120, 2.0**-120]
    assert not scale[4:].isfinite().any()


def test_int8_never_wraps_under_a_scale_with_few_digits(target):
    """A subnormal scale may round far down: 180 * 2^-149 / 127 becomes 2^-149."""
    rows = torch.tensor([[1.0, -1, 0, 0, 0, 0, 0, 0]]) * torch.arange(1.0, 50000, 179)[:, None] * 2.0**-149
    q, _ = on(target, rows, 1)
    assert (q[:, 0] >= 0).all() and torch.equal(q[:, 1], -q[:, 0]) and q[-1, 0] == 127


@pytest.mark.parametrize(("shape", "dim"), [((67, 131), -1), ((3, 9001), 1), ((3, 131, 5), 1), ((131,), 0)])
def test_int8_equals_the_golden_bit_for_bit(target, shape, dim):
    t = normal(*shape).to(target.half)
    q, scale = on(target, t, dim)
    want_q, want_scale = golden.quantize_int8(t.movedim(dim, -1))
    assert torch.equal(q, want_q.movedim(-1, dim)) and torch.equal(scale, want_scale)
    assert torch.equal(scale, t.float().abs().amax(dim) / 127)
    assert q.stride(dim) == 1 and (q.dtype, scale.dtype) == (torch.int8, torch.float32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_int8_of_strided_rows_writes_nothing_beyond(target, layout):
    t = normal(13, 131).to(target.device, target.half)
    with guarded_outputs():
        got = on(target, LAYOUTS[layout](t), 1)
    assert all(map(torch.equal, got, golden.quantize_int8(t.cpu())))


def test_int8_of_no_rows(target):
    q, scale = on(target, torch.zeros(2, 0, 128), -1)
    assert (q.shape, scale.shape) == ((2, 0, 128), (2, 0))


@pytest.mark.parametrize(
    ("block", "byte", "values"),
    [
        ([1, -0.3, 2**-17, 2**-18], 119, [256, -80, 2**-9, 0]),
        ([448, 17, 19, -0.0], 127, [448, 16, 20, 0]),  # ties round to even
        ([511, -480, 1, 0], 127, [448, -448, 1, 0]),  # saturates, where a plain cast gives NaN
        ([0, 0, 0, 0], 0, [0, 0, 0, 0]),
        ([2.0**-126, 2.0**-130, 0, 0], 0, [2, 0.125, 0, 0]),  # the scale stops at 2^-127
        ([3e38, 0, 0, 0], 246, [448, 0, 0, 0]),
    ],
)
def test_mxfp8_follows_the_specification(block, byte, values):
    t = torch.ones(64)
    t[32:] = torch.tensor(block).repeat(8)
    got, scales = quantize_mxfp8(t, 0)
    assert (got.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float8_e8m0fnu)
    assert scales.view(torch.uint8).tolist() == [[119, byte]]
    assert got.float().tolist() == [256] * 32 + values * 8


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_mxfp8_marks_a_block_that_is_not_finite(bad):
    t = torch.ones(64)
    t[3] = bad
    values, scales = quantize_mxfp8(t, 0)
    assert scales.view(torch.uint8).tolist() == [[255, 119]] and (values.float()[32:] == 256).all()


def test_e8m0_decodes_as_torch_does():
    codes = torch.arange(256, dtype=torch.uint8)
    want = codes.view(torch.float8_e8m0fnu).float()
    torch.testing.assert_close(golden.decode_e8m0(codes), want, rtol=0, atol=0, equal_nan=True)


def test_e4m3_without_torchs_casts(monkeypatch):
    """Every code, and every value of 16 bits with its two FP32 neighbours, which includes every tie."""
    monkeypatch.setattr(golden, "_NO_FP8_CASTS", ("cpu",))
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    torch.testing.assert_close(golden.decode_e4m3(codes), codes.float(), rtol=0, atol=0, equal_nan=True)
    near = (torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16) + torch.tensor([[-1], [0], [1]], dtype=torch.int32)
    values = near.view(torch.float32).clamp(-448, 448)
    assert_same_bits(golden.encode_e4m3(values), values.to(torch.float8_e4m3fn))


@pytest.mark.parametrize("k_major", [False, True])
@pytest.mark.parametrize("chunk", [1 << 26, 1000])
def test_mxfp8_layout(k_major, chunk, monkeypatch):
    monkeypatch.setattr(mxfp8, "_CHUNK", chunk)
    exponents = torch.arange(3 * 4 * 5).view(3, 4, 5) - 30
    t = (normal(3, 128, 5).sign() * exponents.repeat_interleave(32, 1).float().exp2()).bfloat16()
    t = t.mT.contiguous().mT if k_major else t
    values, scales = quantize_mxfp8(torch.nn.Parameter(t), 1)
    assert values.stride() == t.stride() and scales.is_contiguous() and not values.requires_grad
    assert torch.equal(values.float(), 256 * t.float().sign())
    for block in range(4):
        assert torch.equal(scales.view(torch.uint8)[:, block // 2, :, block % 2].long(), exponents[:, block] + 119)


@pytest.mark.parametrize("quantize", [quantize_int8, quantize_mxfp8])
def test_quantisers_compile(quantize):
    t = normal(3, 128)
    compiled = torch.compile(lambda t: quantize(t, -1), fullgraph=True, backend="aot_eager")
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(compiled(t), quantize(t, -1), strict=True))


@pytest.mark.parametrize("quantize", [quantize_int8, quantize_mxfp8])
@pytest.mark.parametrize(
    ("t", "dim", "error", "message"),
    [
        (torch.zeros(2, 64, dtype=torch.int32), 1, TypeError, "t is torch.int32"),
        (torch.zeros(2, 64), 2, ValueError, r"dim is 2 but t is \[2, 64\]"),
        (torch.zeros(2, 0), 1, ValueError, "not empty"),
        (torch.zeros(2, 64), None, TypeError, "dim is a NoneType"),
    ],
)
def test_bad_arguments_are_named(quantize, t, dim, error, message):
    with pytest.raises(error, match=message):
        quantize(t, dim)


def test_mxfp8_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="multiple of 64"):
        quantize_mxfp8(torch.zeros(2, 96), 1)
    with pytest.raises(BackendUnavailableError, match="only the torch backend"):
        quantize_mxfp8(torch.zeros(2, 64), 1, backend="triton")
