import pytest
import torch

from swiglu_kit import quantize_int8, swiglu_ffn_w8a8
from swiglu_kit.golden.swiglu_ffn_w8a8 import int_matmul
from swiglu_kit.ops.swiglu_ffn_w8a8 import MAX_DEPTH
from swiglu_kit.ops.swiglu_ffn_w8a8.cases import SWIGLU_FFN_W8A8 as CASES
from swiglu_kit.tools.trial import Trial

pytestmark = pytest.mark.usefixtures("numbers_only")

# On the GPU, few tokens and many get different tiles.
FEW = {"m": 7, "h": 192, "i": 80}
MANY = FEW | {"m": 300}
KERNELS = [("torch", FEW), ("ascend", FEW), ("triton", FEW), ("triton", MANY)]
TIES = [127, 0.5, 1.5, 2.5, -0.75, -1.5, 125.5, 126.5]
ROUNDED = [127, 0, 2, 2, -1, -2, 126, 126]


def each_kernel(test):
    ids = [f"{name}-m{shape['m']}" for name, shape in KERNELS]
    parametrised = pytest.mark.parametrize(("target", "shape"), KERNELS, indirect=["target"], ids=ids)(test)
    return pytest.mark.usefixtures("affordable")(parametrised)


def passes(trial, y=None):
    (verdict,) = trial.check("forward") if y is None else trial.verdicts("forward", {"y": y})
    return verdict.passed


@pytest.mark.parametrize(("m", "i"), [(1, 192), (2, 192), (32, 1536)])
def test_reference_cases(target, m, i):
    if target.interpreted and target.backend == "triton":
        pytest.skip("too large for Triton's interpreter")
    assert passes(target.trial(CASES, {"m": m, "h": 5120, "i": i}))


@pytest.mark.parametrize("shape", [*CASES.ragged, MANY], ids=str)
def test_tails(target, shape):
    assert passes(target.trial(CASES, shape))


@pytest.mark.parametrize("k_major", [False, True])
def test_a_hidden_row_wider_than_one_block(target, k_major):
    """Kernels hold 8192 columns at most. The largest value lies past them, and the scale must still cover it."""
    trial = target.trial(CASES, {"m": 2, "h": 32, "i": 8192 + 64})
    trial.arguments["w13_scale"][-64:] *= 16
    if not k_major:  # on a GPU, SwiGLU then has a kernel of its own
        trial.arguments["w13"] = trial.arguments["w13"].contiguous()
    assert passes(trial)


@each_kernel
def test_n_major_weights_and_16_bit_scales(target, shape):
    trial = target.trial(CASES, shape, torch.float32)
    for name in "w13", "w2":
        trial.arguments[name] = trial.arguments[name].contiguous()
        trial.arguments[f"{name}_scale"] = trial.arguments[f"{name}_scale"].to(target.half)[None]
    assert passes(trial)


@each_kernel
def test_limit(target, shape):
    trial = target.trial(CASES, shape)
    trial.arguments["x"] *= 8
    unclamped = trial.golden("forward")["y"]
    trial.arguments["limit"] = 7.0
    assert not passes(trial, unclamped)
    assert passes(trial)


@each_kernel
@pytest.mark.parametrize("limit", [None, 7.0])
def test_zero_nan_and_infinite_rows_leave_the_others_alone(target, shape, limit):
    trial = target.trial(CASES, shape)
    before = trial.forward(trial.ours(limit=limit))["y"]
    x = trial.arguments["x"]
    x[1], x[2, 5], x[3, -1] = 0, torch.nan, -torch.inf
    after = trial.forward(trial.ours(limit=limit))["y"]
    assert not after[1].any() and not after[2:4].isfinite().any()
    assert torch.equal(before[0], after[0]) and torch.equal(before[4:], after[4:])


@each_kernel
@pytest.mark.parametrize(
    ("x_row", "up_scale"), [(TIES, [1] * 8), ([127] + [1] * 7, [1, *TIES[1:]])], ids=["x", "hidden"]
)
def test_both_quantisers_round_ties_to_even(target, shape, x_row, up_scale):
    """Every gate is 127, whose SiLU is 127, and up and w2 are identities. So y is 127 times the quantised row."""
    m, h, i = shape.values()
    x, w13_scale = torch.zeros(m, h), torch.ones(2 * i)
    x[:, :8], w13_scale[i : i + 8] = torch.tensor(x_row), torch.tensor(up_scale)
    w13 = torch.cat([torch.zeros(i, h), torch.eye(i, h)]).to(torch.int8).T
    w13[0, :i] = 1
    operands = x, w13, w13_scale, torch.eye(h, i, dtype=torch.int8).T, torch.ones(h)
    y = swiglu_ffn_w8a8(*(t.to(target.device) for t in operands), backend=target.backend)
    assert y[:, :8].tolist() == [[127 * q for q in ROUNDED]] * m and not y[:, 8:].any()


def test_from_floats_to_the_unquantised_result():
    generator = torch.Generator().manual_seed(0)
    x, w13, w2 = (torch.randn(shape, generator=generator) for shape in [(2, 3, 64), (64, 96), (48, 64)])
    y = swiglu_ffn_w8a8(x / 4, *quantize_int8(w13, 0), *quantize_int8(w2, 0))
    want = (torch.nn.functional.silu(x / 4 @ w13[:, :48]) * (x / 4 @ w13[:, 48:])) @ w2
    assert y.shape == x.shape and (y - want).norm() < 0.03 * want.norm()


def test_the_golden_product_is_exact_at_the_greatest_depth():
    a, b = torch.full((1, MAX_DEPTH), 127, dtype=torch.int8), torch.full((MAX_DEPTH, 1), -128, dtype=torch.int8)
    b[0] = 1
    assert int_matmul(a, b).item() == 127 - 127 * 128 * (MAX_DEPTH - 1)


def int8(*shape):
    return torch.zeros(1, dtype=torch.int8).expand(shape)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": int8(7, 192)}, TypeError, "x is torch.int8"),
        ({"w13": torch.zeros(192, 160)}, TypeError, "w13 is torch.float32"),
        ({"w13": int8(160, 192)}, ValueError, "w13 is .*weight.T"),
        ({"w13": int8(192, 161)}, ValueError, "w13 is .* even"),
        ({"w2": int8(192, 80)}, ValueError, r"w2 is .* must be \[80, 192\].*weight.T"),
        ({"w13": int8(192, 2 * MAX_DEPTH + 2), "w2": int8(MAX_DEPTH + 1, 192)}, ValueError, "w2 has .* INT32"),
        ({"w13_scale": torch.ones(80)}, ValueError, r"w13_scale is \[80\]; it must be \[160\]"),
        ({"w2_scale": int8(192)}, TypeError, "w2_scale is torch.int8"),
        ({"w2_scale": torch.ones(192, device="meta")}, ValueError, "w2_scale is on meta"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        swiglu_ffn_w8a8(**Trial(CASES, FEW, "torch", torch.device("cpu")).arguments | change)
