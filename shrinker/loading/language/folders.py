"""The small files in a language model's folder: its tokenizer and its settings for generation."""

from pathlib import Path
from typing import Any

from shrinker.core import CourseError

SMALL_FILES = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "vocab.txt", "spiece.model"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def load_tokenizer(transformers: Any, folder: Path, name: str) -> Any:
    """Open the tokenizer in `folder`. Without its files, transformers would make one that knows no words."""
    missing = CourseError(
        f"{name} has no tokenizer: its tokenizer.json is missing.\n"
        "Save the tokenizer that the model was trained with into that folder, with tokenizer.save_pretrained."
    )
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        if any((folder / file).exists() for file in _VOCABULARY_FILES):
            raise
        raise missing from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise missing
    return tokenizer
