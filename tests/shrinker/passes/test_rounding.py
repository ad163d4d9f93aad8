import gguf
import pytest
import torch

from shrinker.layers.grids import GRIDS, Stored, stored_bytes
from shrinker.loading.language import parts
from shrinker.passes.rounding import calibration
from shrinker.passes.rounding.gptq import Feedback, by_gptq, to_nearest
from shrinker.passes.rounding.sensitivity import predicted_costs
from tests import tiny_llamas


def correlated(tokens=400, width=96):
    return (torch.randn(tokens, 12) @ torch.randn(12, width) + 0.3 * torch.randn(tokens, width)) * torch.rand(width)


@pytest.mark.parametrize("format", GRIDS)
def test_the_gguf_package_decodes_our_bytes_to_level_times_scale(format):
    grid = GRIDS[format]
    levels, scales = torch.tensor(grid.levels)[torch.randint(len(grid.levels), (5, 64))], torch.randn(5, 2).half()
    stored = Stored(format, grid.pack(levels, scales))
    assert torch.equal(stored.values(), levels * scales.float().repeat_interleave(32, dim=1))
    assert 0 <= stored_bytes((5, 64), format) - stored.data.numel() < 32


@pytest.mark.parametrize("format", GRIDS)
def test_the_table_finds_the_nearest_level(format):
    levels = torch.tensor(GRIDS[format].levels).float()
    values = 0.7 * levels[0] * torch.randn(2000)
    assert torch.equal(GRIDS[format].nearest(values), levels[(values[:, None] - levels).abs().argmin(dim=1)])


@pytest.mark.parametrize("format", ["Q4_0", "Q5_0", "Q8_0"])
def test_plain_rounding_errs_as_the_gguf_package_does(format):
    weight, kind = torch.randn(16, 96), gguf.GGMLQuantizationType[format]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert 0.99 < (to_nearest(weight, format).values() - weight).norm() / (theirs - weight).norm() < 1.01


@pytest.mark.parametrize("format", ["Q4_0", "IQ4_NL", "Q5_0"])
def test_gptq_halves_the_error_on_unseen_inputs(format):
    weight, (seen, unseen) = torch.randn(40, 96), correlated(800).chunk(2)
    ours, plain = by_gptq(weight, Feedback.of(seen.T @ seen), format), to_nearest(weight, format)
    assert (unseen @ (ours.values() - weight).T).norm() < 0.5 * (unseen @ (plain.values() - weight).T).norm()


def test_the_updates_are_those_of_the_papers_algorithm():
    weight, inputs = torch.randn(6, 96), correlated()
    feedback = Feedback.of(inputs.T @ inputs)
    stored = by_gptq(weight, feedback, "Q4_0")
    scales = stored.data.view(6, 3, 18)[..., :2].contiguous().view(torch.float16)[..., 0].double()
    factor = feedback.factor.double()
    inverse = torch.linalg.cholesky((factor @ factor.T).inverse(), upper=True)
    left, theirs = weight[:, feedback.order].double(), torch.zeros(6, 96)
    for place, column in enumerate(feedback.order):
        scale = scales[:, column // 32]
        theirs[:, column] = rounded = (left[:, place] / scale).round().clamp(-8, 7) * scale
        left[:, place:] -= torch.outer(left[:, place] - rounded, inverse[place, place:] / inverse[place, place])
    assert torch.equal(stored.values(), theirs)


def test_zero_weights_and_dead_inputs_stay_finite():
    weight, inputs = torch.randn(4, 64), torch.randn(3, 64)
    weight[0], inputs[:, :40] = 0, 0
    for hessian in (inputs.T @ inputs, torch.zeros(64, 64)):
        values = by_gptq(weight, Feedback.of(hessian), "IQ4_NL").values()
        assert values[0].abs().max() < 1e-6 and (values - weight).norm() < 0.2 * weight.norm()


@pytest.mark.parametrize("changes", [{}, {"attention_bias": True, "mlp_bias": True}])
def test_rescaling_changes_a_blocks_weights_and_not_its_function(changes):
    model = parts.from_network(tiny_llamas.model(**changes).network)
    block, inputs = model.part(parts.block_path(0)), torch.randn(2, 30, 64)
    outputs, before = inputs.clone(), block.self_attn.q_proj.weight.clone()
    calibration.rescale(block, calibration.balancing_scales(model, block, calibration.advance(model, block, outputs)))
    torch.testing.assert_close(model.through(block, inputs), outputs, atol=1e-4, rtol=1e-4)
    assert (block.self_attn.q_proj.weight / before)[0, ::21].min() > 1.1  # the outliers' columns


def test_predicted_costs_are_near_the_measured_divergences():
    whole, tokens = tiny_llamas.model(tie_word_embeddings=False), torch.randint(512, (12, 64))
    model = parts.from_network(whole.network)

    def versions(name):
        return {"Q4_0": to_nearest(model.read(name), "Q4_0")}

    costs = predicted_costs(model, tokens, lambda index: model.part(parts.block_path(index)), versions, seed=0)
    with torch.no_grad():
        logs = whole(tokens).log_softmax(dim=-1)
        for name in ("lm_head.weight", "model.layers.0.mlp.down_proj.weight", "model.layers.1.self_attn.q_proj.weight"):
            rounded = {f"network.{name}": versions(name)["Q4_0"].values()}
            after = torch.func.functional_call(whole, rounded, (tokens,)).log_softmax(dim=-1)
            assert 0.7 < costs[name]["Q4_0"] / (logs.exp() * (logs - after)).sum(dim=-1).mean() < 1.4
