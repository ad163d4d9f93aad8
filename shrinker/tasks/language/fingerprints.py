"""Hashes of a model and a text, by which a later call finds its folder. Stored folders depend on every detail."""

import hashlib
import json
from typing import Any

from shrinker.core.tensor_files import digest
from shrinker.loading.language.parts import HEAD, Llama
from shrinker.loading.language.text import TextData
from shrinker.runtimes.llama_cpp.vocabulary import Vocabulary

_HASH_DIGITS = 16


def weight_fingerprints(model: Llama, stored_config: dict[str, Any], is_called_tied: bool) -> dict[str, str | None]:
    """Hash config.json and the weights. A head that the config calls tied has its own key, so older folders match."""
    weights = hashlib.sha256(json.dumps(stored_config, sort_keys=True).encode())
    own_head = None
    for name in model.shapes:
        weight_hash = digest({name: model.read(name)})
        if name == HEAD and is_called_tied:
            own_head = weight_hash[:_HASH_DIGITS]
        else:
            weights.update(weight_hash.encode())
    return {"weights": weights.hexdigest()[:_HASH_DIGITS], "own head": own_head}


def vocabulary_fingerprints(vocabulary: Vocabulary, generation: Any) -> dict[str, str]:
    """Hash values and not files, so that saving the same model with a newer transformers changes nothing."""
    tokenizer = vocabulary.tokenizer
    added = list(vocabulary.added_tokens)
    special = sorted(number for number, token in tokenizer.added_tokens_decoder.items() if token.special)
    roles = [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, tokenizer.pad_token_id]
    rules = [vocabulary.pre_tokenizer, vocabulary.bos_token_id, vocabulary.appends_eos, vocabulary.adds_space]
    generation_settings = {
        key: value
        for key, value in generation.to_diff_dict().items()
        if not key.startswith("_") and key != "transformers_version"
    }
    return {
        "tokenizer": _hash([vocabulary.pieces, vocabulary.merges, added, special, roles, rules]),
        "chat templates": _hash(vocabulary.templates),
        "generation config": _hash(generation_settings),
    }


def text_fingerprint(text: TextData) -> str:
    """Hash the windows, in their order."""
    splits = {"calibration": text.calibration.tokens, "validation": text.validation.tokens, "test": text.test.tokens}
    return digest(splits)[:_HASH_DIGITS]


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:_HASH_DIGITS]
