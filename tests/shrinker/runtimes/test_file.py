import subprocess
import sys

import gguf
import pytest
import torch

from course_utils import CourseError, language
from course_utils.language import Evaluator, GgufModel, save_gguf
from tests import tiny_llamas

ROPE_SCALING = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "tied": ("Llama", {}),
    "own head, biases": ("Llama", {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True}),
    "Llama 3's positions": (
        "Llama",
        {"rope_parameters": ROPE_SCALING | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "Mistral, wide heads": ("Mistral", {"head_dim": 32}),
    "Qwen2": ("Qwen2", {}),
}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(tiny_llamas.prose(), encoding="utf-8")
    return language.load_text(tiny_llamas.tokenizer(), tmp_path / "text.txt", window=64).subset(test=3)


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_computes_pytorchs_logits(family, text, tmp_path):
    architecture, changes = FAMILIES[family]
    model = tiny_llamas.model(architecture, **changes)
    tokens = text.test.tokens
    with GgufModel(save_gguf(model, tiny_llamas.tokenizer(), tmp_path / "model.gguf", "f16")) as theirs:
        assert (theirs(tokens) - model(tokens)).norm() < 0.005 * model(tokens).norm()


def test_more_bits_and_calibration_each_bring_the_file_nearer(text, tmp_path):
    model = tiny_llamas.model()
    tokenizer = tiny_llamas.tokenizer()
    evaluate = Evaluator(model, tokenizer, text.test)
    before = model(text.test.tokens)

    def divergence(format, **options):
        with GgufModel(save_gguf(model, tokenizer, tmp_path / "model.gguf", format, **options)) as file:
            return evaluate(file).divergence

    plain = [divergence(format) for format in ("Q4_0", "Q5_0", "Q8_0")]
    assert plain[0] > 2 * plain[1] > 8 * plain[2] > 0
    assert divergence("IQ4_NL", calibration=text.train) < 0.85 * divergence("IQ4_NL")
    assert torch.equal(model(text.test.tokens), before)


@pytest.mark.parametrize("kind", ["smollm", "gpt-2", "llama-bpe", "qwen2", "sentencepiece"])
def test_llama_cpp_reads_text_as_the_tokenizer_does(kind, tmp_path):
    tokenizer = tiny_llamas.tokenizer(kind)
    sample = "The object's value is 1234, naïve 日本.\nA class statement"
    path = save_gguf(tiny_llamas.model(), tokenizer, tmp_path / "ünï code.gguf")
    with GgufModel(path) as model:
        assert model.tokenize(sample) == tokenizer(sample, add_special_tokens=False)["input_ids"]
    fields = gguf.GGUFReader(path).fields
    assert fields["tokenizer.chat_template"].contents() == tiny_llamas.TEMPLATE
    assert fields["tokenizer.ggml.add_bos_token"].contents() == (kind in ("llama-bpe", "sentencepiece"))


def test_the_file_writes_what_pytorch_writes(tmp_path):
    model, tokenizer = language.load_language_model("tiny")
    with GgufModel(save_gguf(model, tokenizer, tmp_path / "model.gguf", "F16"), context=256) as file:
        assert file.generate("The", 5) == language.continue_text(model, tokenizer, "The", 5)
        assert min(vars(file.speed(prompt=4, tokens=2, repeats=1)).values()) > 0
        with pytest.raises(CourseError, match="larger `context`"):
            file.generate("x" * 600)
        with pytest.raises(CourseError, match="prompt is empty"):
            file.generate("")


@pytest.mark.parametrize(
    ("family", "changes", "format", "cause"),
    [
        ("Llama", {}, "Q1_K", "no format 'Q1_K'"),
        ("Llama", {}, "Q3_K", "rows in multiples of 256"),
        ("Llama", {"intermediate_size": 100}, "Q8_0", "not multiples of 32"),
        ("Llama", {"hidden_act": "gelu"}, "Q8_0", "activation gelu"),
        ("Gemma", {}, "Q8_0", "GemmaForCausalLM"),
    ],
)
def test_what_cannot_be_written_is_refused_and_leaves_the_old_file(family, changes, format, cause, tmp_path):
    path = tmp_path / "model.gguf"
    path.write_text("old")
    with pytest.raises(CourseError, match=cause):
        save_gguf(tiny_llamas.model(family, **changes), tiny_llamas.tokenizer(), path, format)
    assert path.read_text() == "old"


def test_a_model_that_its_config_does_not_describe_or_with_nan_is_refused(tmp_path):
    shorter = tiny_llamas.model()
    del shorter.network.model.layers[1]
    broken = tiny_llamas.model()
    broken.network.model.norm.weight.data[3] = torch.nan
    for model, cause in ((shorter, "set its config's depth"), (broken, "holds NaN")):
        with pytest.raises(CourseError, match=cause):
            save_gguf(model, tiny_llamas.tokenizer(), tmp_path / "model.gguf")


def test_a_file_that_is_missing_foreign_or_cut_short_is_named(tmp_path):
    path = tmp_path / "model.gguf"
    with pytest.raises(CourseError, match="Cannot read"):
        GgufModel(path)
    whole = save_gguf(tiny_llamas.model(), tiny_llamas.tokenizer(), path).read_bytes()
    for content, cause in ((b"text", "not a GGUF file"), (whole[: len(whole) // 2], "cut short")):
        path.write_bytes(content)
        with pytest.raises(CourseError, match=cause):
            GgufModel(path).generate("a")


def test_a_server_that_is_closed_at_once_does_not_hang(tmp_path):
    path = save_gguf(tiny_llamas.model(), tiny_llamas.tokenizer("smollm"), tmp_path / "model.gguf")
    program = """if True:
        import os, sys
        from shrinker.runtimes.llama_cpp.server import Server
        if hasattr(os, "sched_setaffinity"):  # on one core, the server's thread often starts late
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        for _ in range(40):
            Server(sys.argv[1], threads=1, context=512, embeddings=False).close()
    """
    assert subprocess.run([sys.executable, "-c", program, path], timeout=300).returncode == 0


@pytest.mark.parametrize("format", ["Q6_K", "Q8_0"])
def test_the_logits_are_llama_cpps_own_although_it_rounds_the_input_of_the_head(format, tmp_path):
    model = tiny_llamas.model(**tiny_llamas.WIDE)
    model.network.model.norm.weight.data[0] = 100  # an outlier, which makes the other inputs round coarsely
    path = save_gguf(model, tiny_llamas.tokenizer(), tmp_path / "model.gguf", "F16", embedding=format)
    tokens = torch.arange(10, 18)
    with GgufModel(path) as file:
        reply = file._ask("completion", prompt=tokens.tolist(), n_predict=1, n_probs=20, temperature=0)
        ours = file(tokens[None])[0, -1].log_softmax(dim=0)
        unrounded = (file._head.decode() @ file.hidden(tokens)[-1]).log_softmax(dim=0)
    theirs = {entry["id"]: entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]}
    expected = torch.tensor(list(theirs.values()))
    assert (ours[list(theirs)] - expected).norm() < 0.1 * (unrounded[list(theirs)] - expected).norm()
