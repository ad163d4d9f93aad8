import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from course_utils import CourseError
from course_utils.compression.model_optimizer import require_model_optimizer
from course_utils.measure import count_bytes
from shrinker.layers.number_formats import E2M1, FORMATS, Packed, round_to, stored_bytes

TIES = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]


@pytest.fixture(scope="module")
def oracles():
    """Model Optimizer's own implementations of the formats."""
    require_model_optimizer()
    from modelopt.torch.quantization import qtensor

    return qtensor


def assert_same_bits(x, oracles):
    ours = Packed(x, "nvfp4")
    theirs, scales, tensor_scale = oracles.NVFP4QTensor.quantize(x.clone(), 16)
    assert torch.equal(ours.codes, theirs._quantized_data)
    assert torch.equal(ours.scales, scales.view(torch.uint8))
    assert torch.equal(ours.tensor_scale, tensor_scale)
    if x.shape[-1] % 16 == 0:
        decoded = theirs.dequantize(torch.float32, scale=scales, double_scale=tensor_scale, block_sizes={-1: 16})
        assert torch.equal(ours(), decoded)


@given(st.integers(1, 5), st.integers(1, 70), st.integers(-20, 20), st.sampled_from([1, 1e3, 1e7]), st.integers(0, 99))
def test_nvfp4_has_model_optimizers_bits_for_any_shape_size_and_outlier(oracles, rows, columns, power, outlier, seed):
    x = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)) * 2.0**power
    x[0, 0] *= outlier
    assert_same_bits(x, oracles)


def test_nvfp4_has_model_optimizers_bits_for_ties_and_zero_blocks(oracles):
    ties = torch.tensor([*TIES, 6, *(-tie for tie in TIES), -0.0])
    x = torch.stack([ties, torch.zeros(16), torch.full((16,), 6 * 448.0)])  # the last row makes the tensor's scale 1
    assert_same_bits(x, oracles)
    assert Packed(x, "nvfp4")()[0, :7].tolist() == [0, 1, 1, 2, 2, 4, 4]


def test_nvfp4_has_model_optimizers_bits_for_bfloat16_values(oracles):
    assert_same_bits(torch.randn(64, 576).bfloat16().float(), oracles)


def test_mxfp4_has_model_optimizers_values_away_from_ties(oracles):
    x = torch.randn(8, 64)
    theirs, scales = oracles.MXFP4QTensor.quantize(x.clone(), 32)
    assert torch.equal(Packed(x, "mxfp4").scales.flatten(), scales.flatten())
    assert torch.equal(Packed(x, "mxfp4")(), theirs.dequantize(torch.float32, scale=scales, block_sizes={-1: 32}))


@given(st.sampled_from(FORMATS), st.lists(st.integers(1, 40), min_size=1, max_size=3), st.sampled_from([0, 1e-40, 1]))
def test_packing_keeps_the_rounded_values_in_the_promised_bytes(format, shape, size):
    x = size * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed = Packed(x, format)
    assert torch.equal(packed(), round_to(x, format))
    assert (packed() - x).abs().max() <= x.abs().max() / 3 + 1e-30
    assert count_bytes(packed) == stored_bytes(shape, format)


@pytest.mark.parametrize(("format", "bits"), [("int8", 8.03125), ("int4", 4.5), ("mxfp4", 4.25), ("nvfp4", 4.5)])
def test_bits_for_a_value(format, bits):
    assert 8 * stored_bytes((1024, 1024), format) / 1024**2 == pytest.approx(bits, abs=1e-4)


def test_every_e2m1_value_survives():
    x = torch.tensor([*E2M1, *(-value for value in E2M1)]).repeat(2)
    assert torch.equal(Packed(x, "mxfp4")(), x)


@pytest.mark.parametrize("format", FORMATS)
def test_gradients_pass_straight_through(format):
    x = torch.randn(3, 20, requires_grad=True)
    rounded = round_to(x, format)
    rounded.sum().backward()
    assert torch.equal(rounded, round_to(x.detach(), format))
    assert torch.equal(x.grad, torch.ones(3, 20))


@pytest.mark.parametrize(
    ("x", "format", "message"),
    [
        (torch.tensor([1, torch.nan]), "nvfp4", "NaN or infinite"),
        (torch.tensor([torch.inf]), "int4", "NaN or infinite"),
        (torch.tensor([1e9]), "int4", "too large for int4"),
        (torch.zeros(0, 4), "nvfp4", "no row"),
        (torch.ones(4), "fp4", "Choose one of: int8"),
    ],
)
def test_what_cannot_be_packed_is_refused(x, format, message):
    with pytest.raises(CourseError, match=message):
        Packed(x, format)
