import gguf
import pytest
import torch

from shrinker.layers.grids import GGUF_GRIDS, EncodedTensor, stored_bytes
from shrinker.layers.grids.base import Rounded
from shrinker.loading.language import parts
from shrinker.passes.rounding import awq, calibration
from shrinker.passes.rounding.gptq import HessianFactor, round_by_gptq, round_to_nearest
from shrinker.passes.rounding.hessians import Hessian
from shrinker.passes.rounding.sensitivity import predict_divergences
from shrinker.passes.rounding.sequential import SequentialRounding
from tests import tiny_llamas


def correlated(tokens=400, width=96):
    return (torch.randn(tokens, 12) @ torch.randn(12, width) + 0.3 * torch.randn(tokens, width)) * torch.rand(width)


@pytest.mark.parametrize("format", GGUF_GRIDS)
def test_the_gguf_package_decodes_our_bytes_to_level_times_scale_less_offset(format):
    grid = GGUF_GRIDS[format]
    weight = torch.randn(5, 512) * torch.rand(5, 32).repeat_interleave(16, dim=1)
    units = grid.units(weight)
    candidates = grid.candidates(weight.view(-1, grid.group_size).T, units.flatten(0, 1).T)
    chosen = torch.randint(len(candidates[0]), (1, candidates[0].shape[1]))
    scales, offsets = (values.gather(0, chosen).view(5, -1) for values in candidates)
    levels = torch.tensor(grid.levels)[torch.randint(len(grid.levels), (5, 512))].float()
    stored = EncodedTensor(format, grid.pack(Rounded(levels, scales, offsets, units)))
    expected = levels.view(5, -1, grid.group_size) * scales[..., None] - offsets[..., None]
    assert torch.equal(stored.decode(), expected.flatten(1))
    assert 0 <= stored_bytes((5, 512), format) - stored.data.numel() < 32


@pytest.mark.parametrize("format", GGUF_GRIDS)
def test_nearest_finds_the_nearest_level(format):
    levels = torch.tensor(GGUF_GRIDS[format].levels).float()
    values = 0.7 * levels.abs().max() * torch.randn(2000)
    assert torch.equal(GGUF_GRIDS[format].nearest(values), levels[(values[:, None] - levels).abs().argmin(dim=1)])


# The errors of llama.cpp's own quantizer on normal weights, with an importance of 1 for every column.
@pytest.mark.parametrize(
    ("format", "error"),
    [("Q2_K", 0.27), ("Q3_K", 0.151), ("IQ4_XS", 0.0767), ("Q4_K", 0.0713), ("Q5_K", 0.0361), ("Q6_K", 0.0177)],
)
def test_plain_rounding_to_a_k_type_is_about_as_good_as_llama_cpps(format, error):
    weight = torch.randn(64, 1024)
    assert (round_to_nearest(weight, format).decode() - weight).square().mean().sqrt() < 1.04 * error


@pytest.mark.parametrize("format", ["Q4_0", "Q5_0", "Q8_0"])
def test_plain_rounding_errs_as_the_gguf_package_does(format):
    weight = torch.randn(16, 96)
    kind = gguf.GGMLQuantizationType[format]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert 0.99 < (round_to_nearest(weight, format).decode() - weight).norm() / (theirs - weight).norm() < 1.01


@pytest.mark.parametrize("format", ["Q4_0", "Q5_0"])
def test_a_weight_between_two_levels_gets_the_one_that_llama_cpp_takes(format):
    weight = torch.cat([torch.tensor([-16.0]), torch.arange(-15, 16) / 2])[None]
    kind = gguf.GGMLQuantizationType[format]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert torch.equal(round_to_nearest(weight, format).decode(), theirs)


@pytest.mark.parametrize("format", [format for format in GGUF_GRIDS if format != "Q8_0"])
def test_gptq_halves_the_error_on_unseen_inputs(format):
    weight = torch.randn(40, 256)
    seen, unseen = correlated(2400, 256).chunk(2)
    ours = round_by_gptq(weight, HessianFactor.of(seen.T @ seen, GGUF_GRIDS), format)
    plain = round_to_nearest(weight, format)
    assert (unseen @ (ours.decode() - weight).T).norm() < 0.5 * (unseen @ (plain.decode() - weight).T).norm()


def test_the_updates_are_those_of_the_papers_algorithm():
    weight = torch.randn(6, 288)
    inputs = correlated(1200, 288)
    factor = HessianFactor.of(inputs.T @ inputs, ["Q4_0"])
    stored = round_by_gptq(weight, factor, "Q4_0")
    scales = stored.data.view(6, 9, 18)[..., :2].contiguous().view(torch.float16)[..., 0].double()
    upper = factor.upper.double()
    inverse = torch.linalg.cholesky((upper @ upper.T).inverse(), upper=True)
    left = weight[:, factor.order].double()
    theirs = torch.zeros(6, 288)
    for place, column in enumerate(factor.order):
        scale = scales[:, column // 32]
        theirs[:, column] = rounded = (left[:, place] / scale).round().clamp(-8, 7) * scale
        left[:, place:] -= torch.outer(left[:, place] - rounded, inverse[place, place:] / inverse[place, place])
    assert (stored.decode() == theirs).all(dim=1).sum() >= 5  # float32 may break a near tie, which changes its row


@pytest.mark.parametrize("format", ["IQ4_NL", "IQ4_XS", "Q4_K", "Q6_K"])
def test_zero_weights_and_dead_inputs_stay_finite(format):
    weight = torch.randn(4, 256)
    weight[0] = 0
    weight[1] = weight[1].abs()
    inputs = torch.randn(3, 256)
    inputs[:, :40] = 0
    for hessian in (inputs.T @ inputs, torch.zeros(256, 256)):
        values = round_by_gptq(weight, HessianFactor.of(hessian, [format]), format).decode()
        assert values[0].abs().max() < 1e-6 and (values - weight).norm() < 0.3 * weight.norm()


def test_a_hessian_in_stripes_solves_as_the_whole_one_does():
    inputs = torch.randn(1200, 608)
    hessian = Hessian(608, inputs.device)
    for batch in inputs.chunk(2):
        hessian.add(batch)
    whole = inputs.T @ inputs
    damped = whole + torch.diag(608 / 1200 * whole.diagonal() + 1e-3 * whole.diagonal().median())
    rows = torch.randn(3, 608)
    torch.testing.assert_close(hessian.factor(["Q4_0", "Q3_K"]).solve(rows) @ damped, rows, atol=1e-3, rtol=0)


def test_sequential_rounding_ends_nearer_to_the_float_model_than_rounding_each_block_alone():
    model = parts.from_network(tiny_llamas.model(num_hidden_layers=3).network)
    seen, unseen = torch.randint(512, (64, 64)).split(48)
    formats = dict.fromkeys(model.matrices, "Q4_0")
    sequential = SequentialRounding(model, seen, formats)
    float_inputs = model.embed(seen)

    def output(round_block):
        hidden = model.embed(unseen)
        for index in range(model.depth):
            block = model.load_module(parts.block_path(index))
            encodings, _ = round_block(index)
            for name, by_format in encodings.items():
                block.get_parameter(name.split(".", 3)[3]).copy_(next(iter(by_format.values())).decode())
            hidden = model.run_block(block, hidden)
        return hidden

    exact = output(lambda _: ({}, {}))
    alone = output(lambda index: calibration.round_block(model, index, float_inputs, sequential.formats_of))
    assert (output(sequential.round_block) - exact).square().sum() < 0.9 * (alone - exact).square().sum()


@pytest.mark.parametrize("changes", [{}, {"attention_bias": True, "mlp_bias": True}])
def test_rescaling_changes_a_blocks_weights_and_not_its_function(changes):
    model = parts.from_network(tiny_llamas.model(**changes).network)
    block = model.load_module(parts.block_path(0))
    before = block.self_attn.q_proj.weight.clone()
    inputs = torch.randn(2, 30, 64).to(model.device)
    outputs = inputs.clone()
    hessians = calibration.collect_hessians(model, block, outputs)
    squares = {source: hessian.diagonal() for source, hessian in hessians.items()}
    awq.apply_scales(model, block, awq.awq_scales(model, block, squares))
    torch.testing.assert_close(model.run_block(block, inputs), outputs, atol=1e-4, rtol=1e-4)
    assert (block.self_attn.q_proj.weight / before)[0, ::21].min() > 1.1  # the outliers' columns


def test_predicted_divergences_are_near_the_measured_ones():
    whole = tiny_llamas.model(tie_word_embeddings=False)
    tokens = torch.randint(512, (12, 64))
    model = parts.from_network(whole.network)

    def encodings(name):
        return {"Q4_0": round_to_nearest(model.read(name), "Q4_0")}

    costs = predict_divergences(
        model, tokens, lambda index: model.load_module(parts.block_path(index)), encodings, seed=0
    )
    with torch.no_grad():
        logs = whole(tokens).log_softmax(dim=-1)
        for name in ("lm_head.weight", "model.layers.0.mlp.down_proj.weight", "model.layers.1.self_attn.q_proj.weight"):
            rounded = {f"network.{name}": encodings(name)["Q4_0"].decode()}
            after = torch.func.functional_call(whole, rounded, (tokens,)).log_softmax(dim=-1)
            assert 0.7 < costs[name]["Q4_0"] / (logs.exp() * (logs - after)).sum(dim=-1).mean() < 1.4
