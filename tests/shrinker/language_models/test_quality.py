"""How good the result is on a trained model. A random one shows that the search runs, and not that it helps."""

import copy

import pytest
import torch

from course_utils import CourseError, language
from course_utils.language.model import SMOLLM2
from shrinker import tuning
from shrinker.folders.file_names import WORK_FOLDER
from shrinker.loading.language.parts import from_network
from shrinker.passes.rounding.gptq import round_to_nearest
from shrinker.passes.rounding.store import WeightStore
from tests.fakes import FakeClock
from tests.shrinker.language_models.searching import shrink_on_clock

Q5_0_BYTES = 94_400_000  # the file with every matrix in Q5_0, rounded up


@torch.no_grad()
def plainly_rounded(model, formats):
    rounded = copy.deepcopy(model)
    for name, format in formats.items():
        weight = rounded.network.get_parameter(name)
        weight.copy_(round_to_nearest(weight, format).decode())
    return rounded


def with_awq_scales(model, folder):
    """Return a float copy with the scales that the search in `folder` has chosen."""
    store = WeightStore(folder / WORK_FOLDER, from_network(model.network))
    rescaled = copy.deepcopy(model)
    for index, block in enumerate(rescaled.network.model.layers):
        block.load_state_dict(store.float_block(index).state_dict())
    return rescaled


@pytest.mark.slow
def test_smollm2_stays_much_nearer_to_the_original_than_by_plain_rounding_at_the_same_size(tmp_path, monkeypatch):
    try:
        original, tokenizer = language.load_language_model(SMOLLM2)
    except CourseError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        pytest.skip(f"offline: {error}")
    monkeypatch.setattr(tuning, "MOST_CALIBRATION_WINDOWS", 8)
    monkeypatch.setattr(tuning, "MOST_SENSITIVITY_WINDOWS", 2)
    monkeypatch.setattr(tuning, "MOST_SCORED_WINDOWS", 2)

    done = shrink_on_clock(f"hf:{SMOLLM2}", None, Q5_0_BYTES, tmp_path, FakeClock())
    chosen = done.report["chosen"]
    assert done.met and (tmp_path / "model.gguf").stat().st_size <= Q5_0_BYTES

    # Each technique must gain on its own, since the others would hide the loss of one.
    evaluate = language.Evaluator(original, tokenizer, language.load_text(tokenizer).test.head(4))
    uniform = dict.fromkeys(chosen["formats"], "Q5_0")
    plain = evaluate(plainly_rounded(original, uniform)).divergence
    allocation_alone = evaluate(plainly_rounded(original, chosen["formats"])).divergence
    awq_alone = evaluate(plainly_rounded(with_awq_scales(original, tmp_path), uniform)).divergence
    result = evaluate(done.model.float()).divergence
    assert allocation_alone < 0.85 * plain  # measured: 0.56
    assert awq_alone < 0.8 * plain  # 0.59
    assert result < 0.22 * plain  # 0.15, with GPTQ too
    assert chosen["kl_divergence"] < 0.025  # 0.016, of the file itself in llama.cpp
