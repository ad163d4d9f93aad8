"""`shrink --runtime vllm`, from the flags to the folder."""

import json
import sys

import pytest
import torch
import transformers

from course_kit.cli import main
from course_utils import CourseError, language, shrink
from shrinker import language_api
from shrinker.passes.rounding.sequential import SequentialRounding
from shrinker.search.evaluator import Evaluator, size_on_disk
from shrinker.search.mixed_precision import calibrating
from shrinker.tasks.language import inputs, vllm_original
from shrinker.tasks.language.usage import usage_lines
from tests import tiny_families, tiny_llamas


def block_formats(report):
    return {format for name, format in report["chosen"]["formats"].items() if ".layers." in name}


@pytest.mark.slow
def test_a_size_is_met_by_a_mix_and_the_report_tells_the_truth(given, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    model, text = given
    flags = ["--runtime", "vllm", "--format", "nvfp4", "--size", "295kB", "--max-drop", "50", "--out", str(tmp_path)]
    assert main(["shrink", "--model", str(model), "--data", str(text), *flags]) == 0
    printed = capsys.readouterr()
    assert "vllm serve ./model/" in printed.out and "Compressing model" not in printed.err
    report = json.loads((tmp_path / "report.json").read_text())
    assert 280_000 < report["chosen"]["bytes"] == size_on_disk(tmp_path / "model") <= 295_000
    assert block_formats(report) >= {"NVFP4", "FP8"} and report["chosen"]["latency_ms"] is None
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("vllm serve", "vllm chat", "Blackwell", "does not run vLLM"))
    assert report["checkpoint"] == "model" and not (tmp_path / "checkpoint").exists()

    assert str(model) not in (tmp_path / "model" / "config.json").read_text()
    assert (tmp_path / "model" / "generation_config.json").exists()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer.chat_template == tiny_llamas.TEMPLATE
    test = language.load_text(tokenizer, text).test
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    with torch.no_grad():
        perplexity = test.losses([network(test.tokens).logits.float()]).mean().exp().item()
    # In 16 bits, other activations cross the four-bit thresholds. On 512 tokens, that is a few percent.
    assert perplexity == pytest.approx(report["chosen"]["test_perplexity"], rel=0.08)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "smallest"), [("fp8", {"FP8"}), (None, {"INT4_G128", "INT4_G32"})])
def test_without_a_target_the_smallest_formats_win_with_their_best_rounding(format, smallest, given, tmp_path):
    done = shrink(*given, runtime="vllm", format=format, max_drop=90, out=tmp_path)
    chosen = done.report["chosen"]
    assert done.met and block_formats(done.report) == smallest
    assert chosen["bytes"] == min(candidate["bytes"] for candidate in done.report["candidates"])
    rivals = [
        candidate["kl_divergence"] for candidate in done.report["candidates"] if candidate["bytes"] == chosen["bytes"]
    ]
    assert len(rivals) > 1 and chosen["kl_divergence"] == min(rivals)
    test = language.load_text(tiny_llamas.tokenizer(), given[1]).test
    assert {weight.dtype for weight in done.model.parameters() if weight.is_floating_point()} == {torch.bfloat16}
    # The report's scores are computed in float32. In 16 bits, other activations would cross FP8's thresholds.
    with torch.no_grad():
        perplexity = test.losses([done.model.float()(test.tokens)]).mean().exp().item()
    assert perplexity == pytest.approx(chosen["test_perplexity"], rel=0.002)


@pytest.mark.slow
def test_an_interrupted_search_resumes_and_a_changed_result_is_kept(given, tmp_path, monkeypatch):
    def search(**changes):
        return shrink(*given, **{"runtime": "vllm", "format": "nvfp4", "max_drop": 90, "out": tmp_path} | changes)

    round_block = SequentialRounding.round_block

    def interrupted(rounding, index):
        if index:
            raise KeyboardInterrupt
        return round_block(rounding, index)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SequentialRounding, "round_block", interrupted)
        search()
    monkeypatch.setattr(calibrating, "round_block", None)
    done = search()
    assert any("2 blocks refitted" in step["detail"] for step in done.report["candidates"][-1]["steps"])
    monkeypatch.setattr(Evaluator, "add", None)
    assert search().report["chosen"] == done.report["chosen"]

    with pytest.raises(CourseError, match="format was nvfp4 and is now fp8"):
        search(format="fp8")
    (tmp_path / "model" / "README.md").write_text("mine")
    with pytest.raises(CourseError, match="model was changed"):
        search()
    assert (tmp_path / "model" / "README.md").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Qwen3", "Gemma 3 with images", "Phi-4-mini"])
def test_other_architectures_are_calibrated_too(family, given, tmp_path):
    model = tiny_families.folder(tmp_path / "given", family, torch.bfloat16)
    done = shrink(model, given[1], runtime="vllm", format="nvfp4", max_drop=90, out=tmp_path / "out")
    assert block_formats(done.report) == {"NVFP4"} and done.report["chosen"]["kl_divergence"] < 0.2


def test_a_tokenizer_that_gguf_cannot_hold_is_taken(given, tmp_path, monkeypatch):
    model = tiny_llamas.folder(tmp_path / "given")
    described = json.loads((model / "tokenizer.json").read_text(encoding="utf-8"))
    described["pre_tokenizer"]["pretokenizers"][0] = {"type": "Punctuation", "behavior": "Isolated"}
    (model / "tokenizer.json").write_text(json.dumps(described), encoding="utf-8")
    with pytest.raises(CourseError, match="cannot write as GGUF"):
        inputs.open_job(str(model), given[1], 0)
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    done = shrink(model, given[1], runtime="vllm", format="fp8", size="180kB", max_drop=50, out=tmp_path / "out")
    assert done.met and block_formats(done.report) == {"FP8"}


def test_a_users_own_model_folder_is_not_replaced(given):
    with pytest.raises(CourseError, match="would overwrite its model"):
        shrink(*given, runtime="vllm", out=given[0].parent)


def test_a_large_model_near_chance_is_refused_and_claims_no_folder(given, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_original, "MOST_TOY_WEIGHTS", 0)
    with pytest.raises(CourseError, match="hardly better than guessing"):
        shrink(*given, runtime="vllm", out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_speed_or_a_missing_library_is_refused_before_any_work(given, tmp_path, monkeypatch):
    monkeypatch.setattr(language_api, "open_job", None)
    with pytest.raises(CourseError, match=r"--speedup cannot be judged.*does not run vLLM"):
        shrink(*given, runtime="vllm", speedup=2, out=tmp_path)
    monkeypatch.setitem(sys.modules, "compressed_tensors.compressors", None)
    with pytest.raises(CourseError, match=r"pip install .compressed-tensors"):
        shrink(*given, runtime="vllm", out=tmp_path)


@pytest.mark.parametrize(("runtime", "chat"), [("vllm", ["vllm chat"]), ("llama.cpp", [".chat(", "--single-turn"])])
def test_the_usage_lines_chat_with_a_chat_model(runtime, chat):
    for has_template in (True, False):
        lines = usage_lines(runtime, has_template)
        assert all((words in lines) == has_template for words in chat) and ("Once upon" in lines) != has_template
