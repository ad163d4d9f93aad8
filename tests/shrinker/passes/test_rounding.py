import gguf
import pytest
import torch

from shrinker.layers.grids import GRIDS, EncodedTensor, stored_bytes
from shrinker.loading.language import parts
from shrinker.passes.rounding import awq, calibration
from shrinker.passes.rounding.gptq import HessianFactor, round_by_gptq, round_to_nearest
from shrinker.passes.rounding.sensitivity import predict_divergences
from tests import tiny_llamas


def correlated(tokens=400, width=96):
    return (torch.randn(tokens, 12) @ torch.randn(12, width) + 0.3 * torch.randn(tokens, width)) * torch.rand(width)


@pytest.mark.parametrize("format", GRIDS)
def test_the_gguf_package_decodes_our_bytes_to_level_times_scale(format):
    grid = GRIDS[format]
    levels = torch.tensor(grid.levels)[torch.randint(len(grid.levels), (5, 64))]
    scales = torch.randn(5, 2).half()
    stored = EncodedTensor(format, grid.pack(levels, scales))
    assert torch.equal(stored.decode(), levels * scales.float().repeat_interleave(32, dim=1))
    assert 0 <= stored_bytes((5, 64), format) - stored.data.numel() < 32


@pytest.mark.parametrize("format", GRIDS)
def test_the_table_finds_the_nearest_level(format):
    levels = torch.tensor(GRIDS[format].levels).float()
    values = 0.7 * levels[0] * torch.randn(2000)
    assert torch.equal(GRIDS[format].nearest(values), levels[(values[:, None] - levels).abs().argmin(dim=1)])


@pytest.mark.parametrize("format", ["Q4_0", "Q5_0", "Q8_0"])
def test_plain_rounding_errs_as_the_gguf_package_does(format):
    weight = torch.randn(16, 96)
    kind = gguf.GGMLQuantizationType[format]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert 0.99 < (round_to_nearest(weight, format).decode() - weight).norm() / (theirs - weight).norm() < 1.01


@pytest.mark.parametrize("format", ["Q4_0", "IQ4_NL", "Q5_0"])
def test_gptq_halves_the_error_on_unseen_inputs(format):
    weight = torch.randn(40, 96)
    seen, unseen = correlated(800).chunk(2)
    ours = round_by_gptq(weight, HessianFactor.of(seen.T @ seen), format)
    plain = round_to_nearest(weight, format)
    assert (unseen @ (ours.decode() - weight).T).norm() < 0.5 * (unseen @ (plain.decode() - weight).T).norm()


def test_the_updates_are_those_of_the_papers_algorithm():
    weight = torch.randn(6, 96)
    inputs = correlated()
    factor = HessianFactor.of(inputs.T @ inputs)
    stored = round_by_gptq(weight, factor, "Q4_0")
    scales = stored.data.view(6, 3, 18)[..., :2].contiguous().view(torch.float16)[..., 0].double()
    upper = factor.upper.double()
    inverse = torch.linalg.cholesky((upper @ upper.T).inverse(), upper=True)
    left = weight[:, factor.order].double()
    theirs = torch.zeros(6, 96)
    for place, column in enumerate(factor.order):
        scale = scales[:, column // 32]
        theirs[:, column] = rounded = (left[:, place] / scale).round().clamp(-8, 7) * scale
        left[:, place:] -= torch.outer(left[:, place] - rounded, inverse[place, place:] / inverse[place, place])
    assert torch.equal(stored.decode(), theirs)


def test_zero_weights_and_dead_inputs_stay_finite():
    weight = torch.randn(4, 64)
    weight[0] = 0
    inputs = torch.randn(3, 64)
    inputs[:, :40] = 0
    for hessian in (inputs.T @ inputs, torch.zeros(64, 64)):
        values = round_by_gptq(weight, HessianFactor.of(hessian), "IQ4_NL").decode()
        assert values[0].abs().max() < 1e-6 and (values - weight).norm() < 0.2 * weight.norm()


@pytest.mark.parametrize("changes", [{}, {"attention_bias": True, "mlp_bias": True}])
def test_rescaling_changes_a_blocks_weights_and_not_its_function(changes):
    model = parts.from_network(tiny_llamas.model(**changes).network)
    block = model.load_module(parts.block_path(0))
    before = block.self_attn.q_proj.weight.clone()
    inputs = torch.randn(2, 30, 64)
    outputs = inputs.clone()
    hessians = calibration.collect_hessians(model, block, outputs)
    awq.apply_scales(block, awq.awq_scales(model, block, hessians))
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
