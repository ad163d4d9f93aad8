"""Small random language models, with real tokenizers of each kind that were trained on a few pages."""

import json
from functools import cache

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from shrinker.loading.language.model import LanguageModel
from shrinker.loading.language.text import python_reference

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}
TEMPLATE = "{% for turn in messages %}<s>{{ turn['role'] }}: {{ turn['content'] }}</s>{% endfor %}"
_UPPER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS_BY_CASE = (
    rf"{_UPPER}*{_LOWER}+{_ENDING}|{_UPPER}+{_LOWER}*{_ENDING}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@cache
def prose():
    return python_reference()[:40_000]


@cache
def tokenizer(kind="smollm"):
    """Train a tokenizer that splits text as llama.cpp's pre-tokenizer `kind` does, or as SentencePiece."""
    backend = Tokenizer(models.BPE())
    special = ["<unk>", "<s>", "</s>"]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind in ("smollm", "gpt-2"))
    first_steps = {
        "smollm": [pre_tokenizers.Digits(individual_digits=True)],
        "llama-bpe": [pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", r"\p{N}{1,3}")), "isolated")],
        "qwen2": [pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", r"\p{N}")), "isolated")],
        "gpt-4o": [pre_tokenizers.Split(Regex(_WORDS_BY_CASE), "removed", invert=True)],
    }
    if kind == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=special + [f"<0x{n:02X}>" for n in range(256)])
    else:
        backend.pre_tokenizer = pre_tokenizers.Sequence([*first_steps.get(kind, []), as_bytes])
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=special, initial_alphabet=as_bytes.alphabet())
    backend.train_from_iterator([prose(), "1234 " * 200], trainer)
    if kind == "sentencepiece":
        described = json.loads(backend.to_str())
        described["model"]["byte_fallback"] = True
        described["added_tokens"] = described["added_tokens"][: len(special)]  # the bytes are ordinary tokens
        backend = Tokenizer.from_str(json.dumps(described))
        backend.decoder = decoders.Metaspace()
    if kind in ("sentencepiece", "llama-bpe"):
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **names)


def model(family="Llama", **changes):
    """Return a random model. Its weights are large enough for attention to matter, and a few channels are outliers."""
    settings = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    settings |= {"initializer_range": 0.1, "max_position_embeddings": 512}
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{family}Config")(**settings | changes)
    )
    for name, parameter in network.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
        if "layernorm" in name:
            parameter.data[::21] *= 4
    return LanguageModel(network).eval()


def folder(path, family="Llama", **changes):
    """Save a model with its tokenizer at `path`, and return that."""
    model(family, **changes).network.save_pretrained(path)
    tokenizer().save_pretrained(path)
    return path
