import json
import shutil
from dataclasses import replace

import gguf
import huggingface_hub.constants
import pytest
import torch

from course_kit.cli import main
from course_utils import CourseError, language, shrink
from shrinker import tuning
from shrinker.runtimes.llama_cpp.session import GgufModel
from shrinker.search.evaluator import Evaluator
from shrinker.search.mixed_precision import calibrating
from shrinker.tasks.base import TEST, VALIDATION
from shrinker.tasks.drops import Drop
from shrinker.tasks.language.task import LanguageTask
from tests import tiny_llamas
from tests.fakes import FakeClock
from tests.shrinker.language_models.searching import MINUTES, shrink_on_clock


def types(path):
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2}


def replace_drops(monkeypatch, split, drop_for):
    """Make a file's drop on `split` exactly `drop_for(its KL divergence)`. A random model's real drop is noise."""
    evaluate = LanguageTask.evaluate

    def replaced(task, candidate, original, evaluated_split):
        scores = evaluate(task, candidate, original, evaluated_split)
        if evaluated_split != split:
            return scores
        points = drop_for(scores.divergence)
        return replace(scores, drop=Drop(points, 0, points, scores.drop.examples))

    monkeypatch.setattr(LanguageTask, "evaluate", replaced)


def test_a_size_is_met_by_a_mix_and_the_report_tells_the_truth(given, tmp_path, capsys):
    model, text = given
    assert main(["shrink", "--model", str(model), "--data", str(text), "--size", "85kB", "--out", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    size = (tmp_path / "model.gguf").stat().st_size
    assert report["met"] and 83_000 < report["chosen"]["bytes"] == size <= 85_000
    assert report["targets"]["max_drop"] == 10 and report["answer"] in capsys.readouterr().out
    assert len(types(tmp_path / "model.gguf")) > 1 and types(tmp_path / "original.gguf") == {"F16"}
    assert "<h1>Shrinking model for R&amp;D" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (report["model"], report["checkpoint"], report["missed"]) == ("model", "checkpoint", [])

    trainable, tokenizer = language.load_language_model(tmp_path / "checkpoint")
    test = language.load_text(tokenizer, text).test
    assert language.perplexity(trainable, test) == pytest.approx(report["chosen"]["test_perplexity"], rel=2e-3)
    with GgufModel(tmp_path / "model.gguf") as file:
        scores = language.Evaluator(trainable, tokenizer, test)(file)
    assert scores.perplexity == pytest.approx(report["chosen"]["test_perplexity"], rel=1e-3)
    assert scores.divergence < report["chosen"]["kl_divergence"] / 3


def test_other_targets_reuse_the_rounding(given, tmp_path, monkeypatch):
    replace_drops(monkeypatch, VALIDATION, lambda divergence: divergence)
    fastest = shrink(*given, out=tmp_path)
    assert fastest.met and types(tmp_path / "model.gguf") == {"IQ4_NL"}
    monkeypatch.setattr(calibrating, "round_block", None)
    done = shrink(*given, speedup=2.3, out=tmp_path)
    assert done.met and 2.3 <= done.report["original"]["latency_ms"] / done.report["chosen"]["latency_ms"] < 2.4
    assert done.report["chosen"]["kl_divergence"] < fastest.report["chosen"]["kl_divergence"]
    monkeypatch.setattr(Evaluator, "add", None)
    assert shrink(*given, speedup=2.3, out=tmp_path).report["chosen"] == done.report["chosen"]
    assert not shrink(*given, size="10kB", out=tmp_path).met and types(tmp_path / "model.gguf") == {"IQ4_NL"}


def test_an_easy_target_needs_no_calibration(given, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrating, "round_block", None)
    for size, format in (("1MB", "F16"), ("150kB", "Q8_0")):
        assert shrink(*given, size=size, out=tmp_path).met and types(tmp_path / "model.gguf") == {format}


def test_the_limit_outranks_the_size(given, tmp_path, monkeypatch):
    replace_drops(monkeypatch, VALIDATION, lambda divergence: 100 * divergence)
    replace_drops(monkeypatch, TEST, lambda _: 0)
    flags = ["--model", given[0], "--data", given[1], "--size", "70kB", "--max-drop", "0.3", "--out", tmp_path]
    assert main(["shrink", *map(str, flags)]) == 3
    report = json.loads((tmp_path / "report.json").read_text())
    assert 0.0015 < report["chosen"]["kl_divergence"] <= 0.003 and report["advice"][0].startswith("With --max-drop")
    assert "at least" not in report["advice"][0] and "--size allows 70,000" in report["answer"].partition(". ")[0]


def test_an_interrupted_search_ends_in_the_same_file(given, tmp_path, monkeypatch):
    whole = shrink(*given, size="80kB", out=tmp_path / "whole")
    real = calibrating.round_block
    done = []

    def stopping(model, index, *rest):
        done.append(index)
        if done == [0, 1]:
            raise KeyboardInterrupt
        return real(model, index, *rest)

    monkeypatch.setattr(calibrating, "round_block", stopping)
    with pytest.raises(KeyboardInterrupt):
        shrink(*given, size="80kB", out=tmp_path / "resumed")
    resumed = shrink(*given, size="80kB", out=tmp_path / "resumed")
    assert done == [0, 1, 1]
    assert (resumed.folder / "model.gguf").read_bytes() == (whole.folder / "model.gguf").read_bytes()


def test_with_no_time_the_original_is_the_answer_and_more_time_starts_afresh(given, tmp_path):
    hurried = shrink(*given, size="80kB", minutes=1e-6, out=tmp_path)
    assert not hurried.met and "is the original" in repr(hurried) and "--minutes" in repr(hurried)
    assert float(hurried.report["advice"][0].split()[-1].rstrip(".")) >= 1
    assert "--minutes" not in repr(shrink(*given, size="10kB", minutes=1e-6, out=tmp_path))  # no time would reach it
    assert shrink(*given, size="80kB", out=tmp_path).met


def test_a_test_loss_over_the_limit_is_the_first_sentence(given, tmp_path, monkeypatch):
    replace_drops(monkeypatch, TEST, lambda _: 12.0)
    done = shrink(*given, size="150kB", out=tmp_path)
    assert not done.met and done.report["missed"] == ["max_drop"]
    assert repr(done).startswith("Targets not met: the test loss, 12.00% in perplexity, is over the limit of 10%.")


def test_with_little_time_the_rounding_is_plain_and_the_report_says_so(given, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "FILES_BEYOND_TIMING", 1e9)  # for which all the time is kept back
    monkeypatch.setattr(tuning, "REFIT_TIME_FRACTION", 0)
    done = shrink_on_clock(*given, "80kB", tmp_path, FakeClock())
    assert done.met and [step["technique"] for step in done.report["chosen"]["steps"]] == ["mixed precision"]


@pytest.mark.parametrize(("budget_fraction", "is_met"), [(1.02, True), (1.2, False)])
def test_rounding_that_ends_only_a_little_late_still_gets_its_file(
    budget_fraction, is_met, given, tmp_path, monkeypatch
):
    clock = FakeClock()
    real = calibrating.predict_divergences

    def slow(*arguments):
        clock.time = budget_fraction * 60 * MINUTES
        return real(*arguments)

    monkeypatch.setattr(calibrating, "predict_divergences", slow)
    assert shrink_on_clock(*given, "80kB", tmp_path, clock).met == is_met


def test_shards_in_bfloat16_with_a_head_of_their_own_and_a_folder_of_text(tmp_path):
    network = tiny_llamas.model("Qwen2", tie_word_embeddings=False).network.bfloat16()
    network.save_pretrained(tmp_path / "model", max_shard_size="90kB")
    tiny_llamas.tokenizer("qwen2").save_pretrained(tmp_path / "model")
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "A.TXT").write_text(tiny_llamas.prose()[:9000], encoding="utf-16", newline="\r\n")
    done = shrink(tmp_path / "model", tmp_path / "text", size="105kB")
    assert done.met and abs(done.report["chosen"]["estimated_drop"]) < 3
    assert done.model(torch.ones(1, 4, dtype=torch.int64)).isfinite().all()


@pytest.mark.parametrize(
    ("architecture", "text", "cause"),
    [
        ("GPT2LMHeadModel", b"", "is a GPT2LMHeadModel.*\n.*LlamaForCausalLM"),
        ("BertForMaskedLM", b"", "BertForMaskedLM"),
        ("LlamaForCausalLM", b"Too short.", "at least 2,570 are needed"),
        ("LlamaForCausalLM", "café ".encode("cp1252") * 9000, "not text in UTF-8"),
    ],
    ids=["GPT-2", "BERT", "short", "cp1252"],
)
def test_refusals_come_before_the_weights(architecture, text, cause, given, tmp_path):
    folder = shutil.copytree(given[0], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text()) | {"architectures": [architecture]}
    (folder / "config.json").write_text(json.dumps(config))
    (tmp_path / "text.txt").write_bytes(text)
    with pytest.raises(CourseError, match=cause):
        shrink(folder, None if "Bert" in architecture else tmp_path / "text.txt", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_another_architecture_on_the_hub_costs_only_its_config(tmp_path, monkeypatch):
    config = tmp_path / "config.json"
    config.write_text('{"architectures": ["MambaForCausalLM"]}')
    asked = set()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: asked.add(name) or config)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    with pytest.raises(CourseError, match="hf:some/model is a MambaForCausalLM"):
        shrink("hf:some/model")
    assert asked == {"config.json"}


@pytest.mark.parametrize("flag", [{"batch": 4}, {"image_size": 32}, {"weights": "w.pth"}])
def test_flags_for_images_are_refused(flag, given):
    with pytest.raises(CourseError, match="is for image classifiers"):
        shrink(*given, **flag)


def test_weights_that_are_missing_or_cut_short_are_named(given, tmp_path):
    weights = shutil.copytree(given[0], tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:9000])
    with pytest.raises(CourseError, match="Copy or download it again"):
        shrink(weights.parent, given[1])
    weights.unlink()
    with pytest.raises(CourseError, match=r"has no model\.safetensors"):
        shrink(weights.parent, given[1])
