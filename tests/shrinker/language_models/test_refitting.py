import json

import gguf
import pytest
import torch

from course_utils import CourseError, language, shrink
from shrinker import tuning
from shrinker.passes.rounding.sequential import SequentialRounding
from shrinker.runtimes.llama_cpp.session import GgufModel
from shrinker.search.mixed_precision.generated_text import calibration_windows
from shrinker.tasks.language.inputs import open_job
from tests import tiny_llamas
from tests.fakes import FakeClock
from tests.shrinker.language_models.searching import MINUTES, shrink_on_clock


def test_a_refit_is_nearer_to_the_original_than_the_same_mix_before(given, tmp_path):
    report = shrink_on_clock(*given, "75kB", tmp_path, FakeClock(), max_drop=100).report
    *_, before, refit = report["candidates"]
    assert (before["bytes"], before["steps"][-1]) == (refit["bytes"], refit["steps"][-1])
    assert refit["kl_divergence"] < 0.9 * before["kl_divergence"]
    assert refit["steps"][1]["detail"].startswith("2 blocks refitted on")


def test_an_interrupted_refit_goes_on_after_its_last_block_and_ends_as_well(given, tmp_path, monkeypatch):
    shrink(*given, size="80kB", out=tmp_path / "whole")
    real = SequentialRounding.round_block
    done = []

    def stopping(rounding, index):
        done.append(index)
        if done == [0, 1]:
            raise KeyboardInterrupt
        return real(rounding, index)

    monkeypatch.setattr(SequentialRounding, "round_block", stopping)
    with pytest.raises(KeyboardInterrupt):
        shrink(*given, size="80kB", out=tmp_path / "resumed")
    shrink(*given, size="80kB", out=tmp_path / "resumed")
    assert done == [0, 1, 1]
    whole, resumed = (json.loads((tmp_path / name / "report.json").read_text()) for name in ("whole", "resumed"))
    assert whole["candidates"][-1]["kl_divergence"] == pytest.approx(resumed["candidates"][-1]["kl_divergence"], 0.05)


def test_blocks_that_a_refit_has_no_time_for_keep_their_first_rounding(given, tmp_path, monkeypatch):
    clock = FakeClock()
    real = SequentialRounding.round_block

    def slow(rounding, index):
        clock.time = 60 * MINUTES + 1
        return real(rounding, index)

    monkeypatch.setattr(SequentialRounding, "round_block", slow)
    *_, before, refit = shrink_on_clock(*given, "75kB", tmp_path, clock, max_drop=100).report["candidates"]
    assert refit["steps"][1]["detail"].startswith("1 block refitted on")
    assert refit["kl_divergence"] < 1.1 * before["kl_divergence"]


def test_half_of_the_first_calibration_windows_are_generated(given, tmp_path):
    shrink(*given, size="80kB", out=tmp_path)
    job = open_job(str(given[0]), given[1], seed=0)
    windows = calibration_windows(job, tmp_path / "candidates")
    is_given = (windows[:, None] == job.text.calibration.tokens).all(dim=2).any(dim=1)
    assert is_given[:10].tolist() == [True, False] * 5
    assert is_given.sum() == len(job.text.calibration) == (~is_given).sum()
    assert len(windows[~is_given].unique()) > 300  # of the 512 tokens


def test_rows_of_256_reach_three_bits_in_llama_cpp(given, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_CALIBRATION_WINDOWS", 16)
    model = tiny_llamas.folder(tmp_path / "model", **tiny_llamas.WIDE)
    done = shrink(model, given[1], size="195kB", max_drop=100, out=tmp_path / "out")
    matrices = [tensor for tensor in gguf.GGUFReader(done.folder / "model.gguf").tensors if len(tensor.shape) == 2]
    assert done.met and {"Q2_K", "Q3_K"} <= {tensor.tensor_type.name for tensor in matrices}
    assert 8 * sum(tensor.n_bytes for tensor in matrices) < 3.2 * sum(tensor.n_elements for tensor in matrices)
    tokens = torch.randint(500, (1, 40))
    with GgufModel(done.folder / "model.gguf") as file, torch.no_grad():
        expected = done.model(tokens)
        assert (file(tokens) - expected).norm() < 0.05 * expected.norm()


def test_a_head_whose_input_has_an_outlier_gets_a_format_with_small_groups(given, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_CALIBRATION_WINDOWS", 16)
    network = tiny_llamas.model(**tiny_llamas.WIDE).network
    network.model.norm.weight.data[0] = 300
    network.model.embed_tokens.weight.data[:, 0] = 0  # so the outlier does nothing but coarsen its neighbours
    network.save_pretrained(tmp_path / "model")
    tiny_llamas.tokenizer().save_pretrained(tmp_path / "model")
    report = shrink(tmp_path / "model", given[1], size="270kB", max_drop=100, out=tmp_path / "out").report
    assert report["chosen"]["formats"]["model.embed_tokens.weight"] in ("IQ4_NL", "Q5_0")


def test_save_gguf_writes_a_k_type_or_names_the_row_that_is_too_short(tmp_path):
    path = language.save_gguf(
        tiny_llamas.model(**tiny_llamas.WIDE), tiny_llamas.tokenizer(), tmp_path / "a.gguf", "q4_k"
    )
    assert gguf.GGUFReader(path).fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_S
    with pytest.raises(CourseError, match=r"Q4_K needs rows in multiples of 256, and those of .* have 64"):
        language.save_gguf(tiny_llamas.model(), tiny_llamas.tokenizer(), tmp_path / "b.gguf", "Q4_K")
