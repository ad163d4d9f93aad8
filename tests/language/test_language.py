import os
import subprocess
import sys
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from torch.nn import functional as F

from course_utils import CourseError, Recipe, language, measure
from course_utils.compression import criteria, fp4, low_rank, regimes
from course_utils.compression.distillation import distill, distillation_loss
from course_utils.language.model import SMOLLM2
from shrinker.loading.language.text import TextSplit
from tests import tiny_llamas

RECIPE = Recipe(epochs=1, learning_rate=3e-3, batch_size=4, adamw=True, mixed_precision=False)


@pytest.fixture(scope="module")
def tiny():
    model, tokenizer = language.load_language_model("tiny")
    return model, tokenizer, language.load_text(tokenizer, window=32).subset(train=48, validation=4, test=5)


def test_perplexity_is_that_of_transformers_own_loss(tiny):
    model, _, text = tiny
    whole = torch.cat([text.test.tokens, text.test.labels[:, -1:]], dim=1).to(model.network.device)
    expected = model.network(whole, labels=whole).loss.exp().item()
    assert language.perplexity(model, text.test) == pytest.approx(expected, rel=1e-5)


def test_continuing_a_text_is_greedy_generation(tiny):
    model, tokenizer, _ = tiny
    prompt = tokenizer("The", add_special_tokens=False, return_tensors="pt").to(model.network.device)
    expected = model.network.generate(**prompt, max_new_tokens=6, do_sample=False, eos_token_id=None)[0, 3:]
    assert language.continue_text(model, tokenizer, "The", 6) == tokenizer.decode(expected)
    with pytest.raises(CourseError, match="prompt is empty"):
        language.continue_text(model, tokenizer, "")


@pytest.mark.parametrize("format", fp4.FORMATS)
def test_a_packed_file_loads_to_the_same_perplexity_and_holds_the_tied_embedding_once(tiny, tmp_path, format):
    model, _, text = tiny
    packed = fp4.pack(fp4.quantize(model, format))
    language.save_packed(packed, tmp_path / "model")
    loaded = language.load_packed(tmp_path / "model")
    assert language.perplexity(loaded, text.test) == language.perplexity(packed, text.test)
    assert loaded.network.lm_head.stored is loaded.network.model.embed_tokens.stored
    assert measure.count_parameters(loaded) == measure.count_parameters(model)
    assert 0 < (tmp_path / "model").stat().st_size - measure.count_bytes(packed) < 16_000


def test_a_packed_file_keeps_the_techniques_before_it(tiny, tmp_path):
    model, _, text = tiny
    packed = fp4.pack(fp4.quantize(low_rank.factor(model, {"network.model.layers.0.mlp.up_proj": 8})))
    language.save_packed(packed, tmp_path / "model")
    loaded = language.load_packed(tmp_path / "model")
    assert language.perplexity(loaded, text.test) == language.perplexity(packed, text.test)


def test_only_a_packed_model_is_saved(tiny, tmp_path):
    for model in (tiny[0], fp4.quantize(tiny[0])):
        with pytest.raises(CourseError, match="not a packed language model"):
            language.save_packed(model, tmp_path / "model")


def test_distilling_a_packed_model_trains_its_norms_alone_and_ignores_the_labels(tiny):
    model, _, text = tiny
    packed = fp4.pack(fp4.quantize(model))
    other_labels = replace(text, train=replace(text.train, labels=0 * text.train.labels))
    first, second = (
        distill(packed, model, data, RECIPE, temperature=1, label_weight=0) for data in (text, other_labels)
    )
    before = packed.state_dict()
    after = first.model.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "norm" in name}
    assert first.history == second.history


@pytest.mark.parametrize("criterion", [criteria.magnitude, criteria.taylor])
def test_the_pruning_regimes_work_on_text(tiny, criterion):
    model, _, text = tiny
    result = regimes.prune(model, text, 0.5, RECIPE, rounds=2, criterion=criterion, skip="network.lm_head")
    assert result.sparsity == 0.5 and result.model.network.lm_head.weight.all()
    assert all(not result.model.get_submodule(name).weight[~mask].any() for name, mask in result.masks.items())
    assert result.validation_accuracy == pytest.approx(100 / language.perplexity(result.model, text.validation))
    assert language.perplexity(result.model, text.test) < language.perplexity(model, text.test)


def test_a_model_loads_from_a_folder(tiny, tmp_path):
    model, tokenizer, text = tiny
    model.network.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    loaded, _ = language.load_language_model(tmp_path)
    assert language.perplexity(loaded, text.test) == pytest.approx(language.perplexity(model, text.test))


def test_a_model_that_cannot_be_downloaded_says_what_to_do(tmp_path, serving):
    class Missing(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404)

        do_GET = do_HEAD

    with serving(HTTPServer(("127.0.0.1", 0), Missing)) as address:
        hub = {"HF_ENDPOINT": address.rstrip("/"), "HF_HUB_CACHE": str(tmp_path)}
        program = "from course_utils.language import *; load_language_model('nobody/nothing')"
        done = subprocess.run([sys.executable, "-c", program], env=os.environ | hub, capture_output=True, text=True)
    assert "CourseError: nobody/nothing on the hub has no" in done.stderr
    assert '"tiny" needs no download' in done.stderr


def test_a_folder_without_its_tokenizer_or_without_a_weight_is_refused(tmp_path):
    network = tiny_llamas.model(tie_word_embeddings=False).network
    network.save_pretrained(tmp_path)
    with pytest.raises(CourseError, match="has no tokenizer"):
        language.load_language_model(tmp_path)
    network.model.save_pretrained(tmp_path)
    tiny_llamas.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(CourseError, match=r"lacks the weight lm_head\.weight"):
        language.load_language_model(tmp_path)


def test_the_real_model_packs_three_times_smaller_and_still_reads(tmp_path):
    try:
        model, tokenizer = language.load_language_model(SMOLLM2)
    except CourseError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        pytest.skip(f"offline: {error}")
    test = language.load_text(tokenizer).test.head(2)
    formats = {name: "int8" if "embed" in name else "nvfp4" for name in fp4.layers(model)}
    packed = fp4.pack(fp4.quantize(model, formats))
    language.save_packed(packed, tmp_path / "model")
    original = language.perplexity(model, test)
    after = language.perplexity(packed, test)
    assert original < after < 1.4 * original < 60
    assert language.perplexity(language.load_packed(tmp_path / "model"), test) == after
    assert 2 * measure.count_parameters(model) / (tmp_path / "model").stat().st_size > 3


def test_the_evaluator_scores_perplexity_divergence_and_repeated_words():
    model = tiny_llamas.model()
    tokenizer = tiny_llamas.tokenizer()
    words = [tokenizer.convert_tokens_to_ids(word) for word in ("Ġobject", "Ġthe", "Ġvalue")]
    window = torch.tensor([[*words, *words, words[0]]])
    split = TextSplit(window[:, :-1], window[:, 1:])
    evaluate = language.Evaluator(model, tokenizer, split)
    same = evaluate(model)
    logits = model(split.tokens).detach()
    assert same.perplexity == pytest.approx(language.perplexity(model, split)) and abs(same.divergence) < 1e-6
    model.network.lm_head.weight.data.zero_()
    always_object = F.one_hot(torch.full((1, 6), words[0]), 512).float()
    other = evaluate(lambda _: always_object)
    assert (other.blanks, other.cloze) == (3, pytest.approx(200 / 3))  # "the" is short, and the first "value" is new
    assert other.divergence == pytest.approx(distillation_loss(always_object, logits, temperature=1).item(), rel=1e-4)
