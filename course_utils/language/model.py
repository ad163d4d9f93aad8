"""Loading a language model, also by the course's own names."""

from pathlib import Path
from typing import Any

from shrinker.core.devices import default_device, seeded
from shrinker.loading.language.model import LanguageModel, import_transformers, load_pretrained

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TINY = "tiny"


def load_language_model(name: str | Path = SMOLLM2) -> tuple[LanguageModel, Any]:
    """Return a model in float32 and its tokenizer, by its name on the Hugging Face Hub or from a folder.

    "tiny" is an untrained model of SmolLM2's architecture that reads bytes. It needs no download.
    """
    advice = f'The model "{TINY}" needs no download.'
    network, tokenizer = _tiny() if name == TINY else load_pretrained(str(name), advice)
    return LanguageModel(network).to(default_device()).eval(), tokenizer


def _tiny() -> tuple[Any, Any]:
    transformers = import_transformers()
    sizes = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True)
    with seeded(0):
        return transformers.LlamaForCausalLM(config), transformers.ByT5Tokenizer(extra_ids=0)
