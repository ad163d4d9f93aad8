"""Folders as people's training runs leave them, and the comparison of the export with transformers."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from course_utils import CourseError, shrink
from course_utils.language import GgufModel
from shrinker.runtimes.llama_cpp import file
from shrinker.tasks.language import original
from shrinker.tasks.language.inputs import ADDED_KEYS, open_job
from tests import tiny_llamas

TOKENS = torch.arange(3, 40)[None]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes), encoding="utf-8")


def is_close(logits, expected):
    return (logits - expected).norm() < 0.05 * expected.norm()


@torch.no_grad()
def test_every_output_is_the_model_that_transformers_loads(given, tmp_path, monkeypatch, capsys):
    folder = tiny_llamas.folder(tmp_path / "merged", tie_word_embeddings=False)
    edit(folder / "config.json", tie_word_embeddings=True)
    edit(folder / "generation_config.json", eos_token_id=[2, 0], temperature=0.6)  # transformers would not save this
    tokenizer = copy.deepcopy(tiny_llamas.tokenizer())
    tokenizer.chat_template = {"default": tiny_llamas.TEMPLATE, "tool_use": "Tools"}
    tokenizer.save_pretrained(folder)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits

    done = shrink(folder, given[1], size="200kB", out=tmp_path / "out")
    saved = transformers.AutoModelForCausalLM.from_pretrained(done.folder / "checkpoint")
    with GgufModel(done.folder / "model.gguf") as result:
        assert is_close(result(TOKENS), expected) and result.stop_tokens() == {0, 2}
    assert is_close(done.model(TOKENS), expected) and is_close(saved(TOKENS).logits, expected)
    for network in (saved, done.model.network):
        assert not network.config.tie_word_embeddings
        assert (network.generation_config.eos_token_id, network.generation_config.temperature) == ([2, 0], 0.6)
    assert (
        transformers.AutoTokenizer.from_pretrained(done.folder / "checkpoint").chat_template == tokenizer.chat_template
    )

    assert "near chance" in done.report["answer"].partition(". ")[0]
    monkeypatch.chdir(done.folder)
    capsys.readouterr()
    exec(done.report["usage"])
    assert capsys.readouterr().out.strip()


def test_of_two_tied_weights_either_may_be_stored_and_a_missing_head_is_refused(given, tmp_path):
    path = shutil.copytree(given[0], tmp_path / "model") / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in weights.items()}, path)
    job = open_job(str(path.parent), given[1], 0)
    original.export_checked(job, tmp_path / "original.gguf")
    assert job.fingerprints == open_job(str(given[0]), given[1], 0).fingerprints
    save_file(weights, path)
    edit(path.with_name("config.json"), tie_word_embeddings=False)
    with pytest.raises(CourseError, match=r"lm_head\.weight is missing"):
        shrink(path.parent, given[1])


def test_a_wrong_export_is_refused_before_the_search_and_leaves_no_folder(given, tmp_path, monkeypatch):
    monkeypatch.setattr(file, "permute_for_rope", lambda rows, _: rows)
    with pytest.raises(CourseError, match=r"other logits in llama\.cpp than in transformers"):
        shrink(*given, out=tmp_path / "out")
    assert not list(tmp_path.glob("*out*")) + list(tmp_path.glob("*.draft"))


def test_a_model_of_real_size_that_is_near_chance_is_refused(given, tmp_path, monkeypatch):
    monkeypatch.setattr(original, "MOST_TOY_WEIGHTS", 1000)
    with pytest.raises(CourseError, match=r"guessing gives 512.*\n.*the tokenizer is the model's own"):
        shrink(*given, out=tmp_path / "out")


@torch.no_grad()
def test_an_adapter_beside_the_weights_counts_once_or_is_refused(given, tmp_path):
    folder = tiny_llamas.folder(tmp_path / "model")
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(tiny_llamas.model().network, settings)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    with pytest.raises(CourseError, match="do not seem to contain it"):
        shrink(folder, given[1])
    merged = tuned.merge_and_unload()
    merged.save_pretrained(folder)
    done = shrink(folder, given[1], size="150kB", out=tmp_path / "out")
    assert is_close(done.model(TOKENS), merged(TOKENS).logits)
    assert not list((done.folder / "checkpoint").glob("adapter*"))


@pytest.mark.parametrize("kept", [[], ["tokenizer_config.json"]])
def test_a_folder_without_its_tokenizer_says_so(kept, given, tmp_path):
    folder = tiny_llamas.folder(tmp_path / "model", "Qwen2")
    for name in {"tokenizer.json", "tokenizer_config.json"} - set(kept):
        (folder / name).unlink()
    with pytest.raises(CourseError, match="has no tokenizer"):
        shrink(folder, given[1])


def test_a_short_sliding_window_is_kept_to(given, tmp_path, monkeypatch):
    monkeypatch.undo()  # the real timing must fit into the window too
    folder = tiny_llamas.folder(tmp_path / "model", "Mistral", sliding_window=32)
    done = shrink(folder, given[1], size="150kB", out=tmp_path / "out", home=tmp_path)
    assert done.met and done.report["chosen"]["number"] == 1


def test_of_a_long_text_only_excerpts_from_all_its_parts_are_tokenized(given, tmp_path, monkeypatch):
    monkeypatch.setattr("shrinker.tasks.language.inputs.EXCERPT_LENGTH", 64)
    (tmp_path / "long.txt").write_text(tiny_llamas.prose() * 20 + "zq " * 40_000, encoding="utf-8")
    job = open_job(str(given[0]), tmp_path / "long.txt", 0)
    assert job.text.calibration.tokens.numel() < 256 * 64
    assert "zq zq" in job.vocabulary.tokenizer.decode(job.text.test.tokens[0])


def test_the_identity_covers_all_that_goes_into_the_file(given, tmp_path):
    folder = tiny_llamas.folder(tmp_path / "model", tie_word_embeddings=False)
    edit(folder / "config.json", tie_word_embeddings=True)
    latest = open_job(str(folder), given[1], 0).fingerprints

    def changed_keys():
        before = dict(latest)
        latest.update(open_job(str(folder), given[1], 0).fingerprints)
        return [key for key in ADDED_KEYS if latest[key] != before[key]]

    (folder / "chat_template.jinja").write_text(f"Hello. {tiny_llamas.TEMPLATE}")
    assert changed_keys() == ["chat templates"]
    edit(folder / "generation_config.json", eos_token_id=[2, 0])
    assert changed_keys() == ["generation config"]
    edit(folder / "tokenizer_config.json", eos_token="<unk>")
    assert changed_keys() == ["tokenizer"]
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"lm_head.weight": -weights["lm_head.weight"]}, folder / "model.safetensors")
    assert changed_keys() == ["own head"]
