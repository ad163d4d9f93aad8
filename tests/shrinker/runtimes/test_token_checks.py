import copy

import gguf
import pytest
import torch
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from course_utils import CourseError
from course_utils.language import GgufModel, save_gguf
from shrinker.runtimes.llama_cpp.token_checks import check_vocabulary
from shrinker.runtimes.llama_cpp.vocabulary import Vocabulary
from tests import tiny_llamas

PLAIN = "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}\n{% endfor %}"


def changed(kind="gpt-2", added=(), template=None, **rules):
    tokenizer = copy.deepcopy(tiny_llamas.tokenizer(kind))
    tokenizer.chat_template = template
    tokenizer.add_tokens(list(added))
    for name, rule in rules.items():
        setattr(tokenizer.backend_tokenizer, name, rule)
    return tokenizer


def checked(tokenizer, passages=()):
    network = tiny_llamas.model().network
    return check_vocabulary(Vocabulary.of(tokenizer, network.config, network.generation_config), passages)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"normalizer": normalizers.Lowercase()}, "rule for upper case"),
        ({"normalizer": normalizers.NFKC()}, "rule for ligatures"),
        ({"normalizer": normalizers.Strip()}, "rule for spaces"),
        ({"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)}, "rule for plain words"),
        ({"added": [AddedToken("<|a|>", rstrip=True, special=True)]}, "around special tokens"),
        ({"kind": "sentencepiece", "added": [AddedToken("<|a|>", lstrip=True, special=True)]}, "around special tokens"),
        ({"post_processor": processors.TemplateProcessing("<unk> $A", special_tokens=[("<unk>", 0)])}, "the start"),
        ({"added": [f"word{number}" for number in range(13)]}, "embedding only 512 rows, so 'word12' has none"),
        ({"template": {"chat": PLAIN, "rag": PLAIN}}, "none is the default"),
        ({"template": "{{ messages[0]['content'] | wordwrap(4) }}"}, "chat template"),
        ({"template": "{% for message in messages %}"}, "chat template fails in transformers"),
    ],
)
def test_what_llama_cpp_would_read_otherwise_is_refused(changes, cause, tmp_path):
    with pytest.raises(CourseError, match=cause):
        save_gguf(tiny_llamas.model(), changed(**changes), tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())


def test_a_rule_that_only_the_users_text_meets_is_refused():
    tokenizer = changed(normalizer=normalizers.Replace("colour", "color"))
    assert checked(tokenizer, ["the color of the object"]) == []
    with pytest.raises(CourseError, match="rule for your text"):
        checked(tokenizer, ["the colour of the object"])


def test_the_differences_of_whole_families_are_accepted_and_named():
    assert "NFC" in checked(changed("qwen2", normalizer=normalizers.NFC()), ["cafe\u0301"])[0]
    assert "after each special token" in checked(changed("sentencepiece"), [" a<s>b"])[0]


def test_a_template_without_system_messages_or_with_a_switch_for_thinking_is_accepted():
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}{{ '?' if enable_thinking }}"
    assert checked(changed(template=template)) == []


def test_named_templates_stop_tokens_and_an_appended_end_are_in_the_file(tmp_path):
    ends = [AddedToken(f"<|end {number}|>", special=True) for number in range(6)]
    tokenizer = changed(added=ends, template={"default": PLAIN, "tool_use": f"Tools\n{PLAIN}"})
    model = tiny_llamas.model(eos_token_id=[40, 500])  # 40 is an ordinary token, which `generate` does not stop at
    model.network.generation_config.eos_token_id = [501, 502, 503, 504]
    path = save_gguf(model, tokenizer, tmp_path / "model.gguf")
    with GgufModel(path) as file:
        assert file.stop_tokens() == {2, 500, 501, 502, 503, 504}
    assert gguf.GGUFReader(path).fields["tokenizer.chat_template.tool_use"].contents() == f"Tools\n{PLAIN}"

    model.network.generation_config.eos_token_id.append(505)
    with pytest.raises(CourseError, match="would not stop at"):
        save_gguf(model, tokenizer, tmp_path / "other.gguf")

    closing = changed(post_processor=processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)]))
    with GgufModel(save_gguf(tiny_llamas.model(), closing, tmp_path / "closing.gguf")) as file:
        assert file.prompt_tokens("the value") == closing("the value")["input_ids"]


def test_a_head_of_its_own_is_written_although_the_config_says_tied(tmp_path):
    model = tiny_llamas.model(tie_word_embeddings=False)
    tokens = torch.arange(20)[None]
    model.network.config.tie_word_embeddings = True
    with GgufModel(save_gguf(model, changed(), tmp_path / "model.gguf", "F16")) as file:
        assert (file(tokens) - model(tokens)).norm() < 0.005 * model(tokens).norm()
