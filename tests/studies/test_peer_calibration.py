"""A peer gets the calibration text that `shrink` had."""

import pytest
import torch

from course_utils import CourseError, shrink
from shrinker.search.mixed_precision import strategy
from shrinker.tasks.language.inputs import open_job
from studies.text import windows_of_shrink
from tests import tiny_llamas


@pytest.mark.slow
def test_a_peer_gets_the_windows_of_the_refit_with_the_generated_ones(tmp_path, monkeypatch):
    model, text = tiny_llamas.folder(tmp_path / "model"), tmp_path / "text.txt"
    text.write_text(tiny_llamas.prose()[:14_000], encoding="utf-8")
    used = []
    round_again = strategy.round_again

    def recording(files, tokens, refit, *rest):
        used.append(tokens[: refit.windows])
        round_again(files, tokens, refit, *rest)

    monkeypatch.setattr(strategy, "round_again", recording)
    shrink(model, text, size="85kB", seed=0, out=tmp_path / "out")
    job = open_job(str(model), text, seed=0)
    windows = windows_of_shrink(job, tmp_path / "out")
    assert torch.equal(windows, used[0])
    assert not torch.equal(windows, job.text.calibration.tokens[: len(windows)])


def test_a_search_that_never_calibrated_has_no_windows_for_a_peer(tmp_path):
    model, text = tiny_llamas.folder(tmp_path / "model"), tmp_path / "text.txt"
    text.write_text(tiny_llamas.prose()[:14_000], encoding="utf-8")
    shrink(model, text, size="10MB", seed=0, out=tmp_path / "out")
    with pytest.raises(CourseError, match="ended before it calibrated"):
        windows_of_shrink(open_job(str(model), text, seed=0), tmp_path / "out")
