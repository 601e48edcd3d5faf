"""Every E4M3 and E8M0 code through the grouped matmul, against values worked out here from the formats' definitions."""

import math

import pytest
import torch

from swiglu_kit import gmm_swiglu_quant

# 256 rows over 32 experts reach the GPU's kernel for few tokens, and over 2 its kernel for many.
KERNELS = [("torch", 2), ("ascend", 2), ("triton", 2), ("triton", 32)]
pytestmark = [
    pytest.mark.usefixtures("numbers_only"),
    pytest.mark.parametrize(("target", "experts"), KERNELS, indirect=["target"]),
]

SIZE, GATE = 256, 32  # silu(32) is 32 in FP32
ONE, UNIT = 0x38, 127  # the E4M3 and the E8M0 code of 1
EVERY = list(range(256))


@pytest.fixture(autouse=True)
def _few_in_tritons_interpreter(target, experts, request):
    kept = experts == 2 and request.node.originalname in ("test_every_value_code_in_x", "test_every_scale_code_in_x")
    if target.interpreted and target.backend == "triton" and not kept:
        pytest.skip("too slow in Triton's interpreter")


def e4m3(code):
    exponent, mantissa = code >> 3 & 15, code & 7
    size = math.nan if code & 0x7F == 0x7F else (mantissa + 8 * (exponent > 0)) * 2.0 ** (max(exponent, 1) - 10)
    return -size if code & 0x80 else size


def e8m0(code):
    return math.nan if code == 255 else 2.0 ** (code - 127)


def in_range(scale_codes):
    """An E4M3 code for each scale that keeps the scaled value among BF16's normal numbers: 448, or 2^-9."""
    return [0x7E if code < 128 else 0x01 for code in scale_codes]


class Diagonal:
    """Operands, as bytes, whose every gate is 32 and whose up is diagonal: row r gives 32 * x[r] * w[r] in column r."""

    def __init__(self, experts, x=ONE, x_scale=UNIT, w=ONE, w_scale=UNIT):
        self.codes = [codes if isinstance(codes, list) else [codes] * SIZE for codes in (x, x_scale, w, w_scale)]
        x, x_scale, w, w_scale = (torch.tensor(codes, dtype=torch.uint8) for codes in self.codes)
        k = SIZE + 64
        self.x, self.weight = x.new_zeros(SIZE, k), x.new_zeros(experts, 2 * SIZE, k).transpose(1, 2)
        self.x_scale = x.new_full((SIZE, k // 64, 2), UNIT)
        self.weight_scale = x.new_full((experts, k // 64, 2 * SIZE, 2), UNIT)
        self.x[:, :SIZE], self.weight[:, :SIZE, SIZE:] = x.diag(), w.diag()
        self.x_scale[:, :-1], self.weight_scale[:, :-1, SIZE:] = x_scale[:, None, None], w_scale[:, None]
        self.x[:, SIZE], self.weight[:, SIZE, :SIZE] = ONE, 0x60

    def run(self, target):
        values = [t.to(target.device).view(torch.float8_e4m3fn) for t in (self.x, self.weight)]
        scales = [t.to(target.device).view(torch.float8_e8m0fnu) for t in (self.x_scale, self.weight_scale)]
        counts = [SIZE // len(self.weight)] * len(self.weight)
        q, scale = gmm_swiglu_quant(*values, *scales, counts, backend=target.backend)
        return q.cpu(), scale.cpu()

    def check(self, target):
        exact = [GATE * e4m3(x) * e8m0(xs) * e4m3(w) * e8m0(ws) for x, xs, w, ws in zip(*self.codes, strict=True)]
        want = torch.tensor(exact).bfloat16().float()
        q, scale = self.run(target)
        finite = want.isfinite()
        assert torch.equal(scale.isfinite(), finite)
        torch.testing.assert_close(scale[finite], want[finite].abs() / 127, rtol=1e-6, atol=0)
        assert torch.equal(q[finite], (127 * want.nan_to_num().sign()).diag().to(torch.int8)[finite])


def test_every_value_code_in_x(target, experts):
    assert [e4m3(code) for code in (0x01, 0x7E, 0x80, 0x60)] == [2**-9, 448, 0, GATE]
    Diagonal(experts, x=EVERY).check(target)


@pytest.mark.parametrize("layout", ["K-major", "N-major"])
def test_every_finite_value_code_in_the_weights(target, experts, layout):
    operands = Diagonal(experts, w=[ONE if code & 0x7F == 0x7F else code for code in EVERY])
    if layout == "N-major":
        operands.weight = operands.weight.contiguous()
    operands.check(target)


def test_every_scale_code_in_x(target, experts):
    Diagonal(experts, x=in_range(EVERY), x_scale=EVERY).check(target)


def test_every_finite_scale_code_in_the_weights(target, experts):
    codes = [*range(255), UNIT]
    Diagonal(experts, w=in_range(codes), w_scale=codes).check(target)


def test_extreme_scales_that_cancel(target, experts):
    rising, falling = [*range(255), UNIT], [*range(254, -1, -1), UNIT]
    Diagonal(experts, in_range(rising), rising, in_range(falling), falling).check(target)


@pytest.mark.parametrize(
    ("name", "place", "code"),
    [("weight", (7, 3), 0x7F), ("weight", (300, SIZE + 9), 0xFF), ("weight_scale", (2, SIZE + 5, 1), 255)],
)
def test_a_nan_in_one_expert_reaches_its_rows_alone(target, experts, name, place, code):
    operands = Diagonal(experts)
    getattr(operands, name)[1][place] = code
    _, scale = operands.run(target)
    its_rows = torch.arange(SIZE) // (SIZE // experts) == 1
    assert not scale[its_rows].isfinite().any()
    torch.testing.assert_close(scale[~its_rows], torch.full_like(scale[~its_rows], GATE / 127))


def test_ties_round_to_even(target, experts):
    operands = Diagonal(experts, x_scale=UNIT - 5, w=0)
    # Two terms for each value, since 125.5 and its like are not E4M3 numbers.
    terms = torch.tensor([[128, 0, 0, 0, 0, 0, 128, 128], [-1, 0.5, 1.5, 2.5, -0.75, -1.5, -2.5, -1.5]])
    operands.x[0, :2] = ONE
    operands.weight[0, :2, SIZE : SIZE + 8] = terms.to(torch.float8_e4m3fn).view(torch.uint8)
    q, scale = operands.run(target)
    assert q[0, :8].tolist() == [127, 0, 2, 2, -1, -2, 126, 126] and scale[0] == 1
