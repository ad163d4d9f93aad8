"""The model and the text. Whatever can be refused is refused before the weights are downloaded."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shrinker.core import CourseError
from shrinker.core.errors import cause_of, raise_if_out_of_resources
from shrinker.core.tensor_files import digest
from shrinker.loading.classifiers.factories import names_pretrained
from shrinker.loading.classifiers.pretrained import HUB, place_of, read_config
from shrinker.loading.language.folders import SAFETENSORS_WEIGHTS, load_tokenizer, model_folder
from shrinker.loading.language.model import import_transformers
from shrinker.loading.language.parts import HEAD, Llama, from_files, require_family
from shrinker.loading.language.reading import read_text
from shrinker.loading.language.text import TextData, TextSplit, excerpts, named_text, split_text
from shrinker.loading.language.weights import check_adapter, weight_files
from shrinker.runtimes.llama_cpp.file import require_storable
from shrinker.runtimes.llama_cpp.token_checks import check_vocabulary
from shrinker.runtimes.llama_cpp.vocabulary import Vocabulary

WINDOW, SHORTEST_WINDOW = 256, 16
GENERATION = "generation_config.json"
ADDED_KEYS = ("excerpts", "own head", "tokenizer", "chat templates", "generation config")
"""The fingerprints that the folders of release 2 lack."""
# A search reads at most 85,000 tokens. A text of over 2 million characters is cut down to these excerpts.
_EXCERPTS, _EXCERPT_LENGTH = 256, 8192
_CHECKED_EXCERPTS = 16


@dataclass(frozen=True)
class LanguageJob:
    name: str
    folder: Path
    """Where the model's own files are."""
    files: list[Path]
    """Those with the weights."""
    config: Any
    """As the folder has it. The model's differs if a head that is called tied has values of its own."""
    generation: Any
    model: Llama
    vocabulary: Vocabulary
    text: TextData
    """Each part's windows are shuffled, so that the first few are a fair sample."""
    fingerprints: dict[str, Any]
    notes: list[str]


def is_language_model(model: object) -> bool:
    name = str(model) if isinstance(model, Path) else model
    return names_pretrained(name) and _architecture(str(name)).endswith(("ForCausalLM", "LMHeadModel"))


def _architecture(name: str) -> str:
    return str((read_config(name).get("architectures") or [""])[0])


def open_job(name: str, data: object, seed: int, whole_text: bool = False) -> LanguageJob:
    """Read and check a model and a text. Of a long text only excerpts are tokenized, unless `whole_text` is set."""
    require_family(_architecture(name), name)
    if not (data is None or isinstance(data, str | Path)):
        raise CourseError(
            f"The data is a {type(data).__name__}.\nGive the path of a text file, or of a folder of them."
        )
    is_on_hub, place = name.startswith(HUB), place_of(name)
    if is_on_hub and data is not None:
        read_text(data)  # a wrong path should not have to wait for a download
    transformers, folder = import_transformers(), model_folder(name)
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        generation = _generation_config(transformers, folder, config)
        tokenizer = load_tokenizer(transformers, folder, name)
        window = _window(Llama(config, lambda _: torch.zeros(0)))  # which refuses what llama.cpp computes otherwise
    vocabulary = Vocabulary.of(tokenizer, config, generation)

    text_name, content = named_text(tokenizer, data)
    passages = [content] if whole_text else excerpts(content, _EXCERPTS, _EXCERPT_LENGTH)
    text = _prepared(split_text(tokenizer, text_name, "\n\n".join(passages), window), vocabulary, seed)
    notes = check_vocabulary(vocabulary, excerpts(content, _CHECKED_EXCERPTS, _EXCERPT_LENGTH))

    if is_on_hub:
        folder = model_folder(name, SAFETENSORS_WEIGHTS)
    with _loading(name):
        files = weight_files(folder, name)
        model = from_files(config, files)
        notes += [] if is_on_hub else check_adapter(folder, model)
    fingerprints = _weight_fingerprints(model, config, name) | _vocabulary_fingerprints(vocabulary, generation)
    tokens = digest({part: getattr(text, part).tokens for part in ("calibration", "validation", "test")})
    fingerprints |= {"text": tokens[:16], "excerpts": len(passages) > 1}
    shown_name = name if is_on_hub else folder.resolve().name
    return LanguageJob(shown_name, folder, files, config, generation, model, vocabulary, text, fingerprints, notes)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except CourseError:
        raise
    except Exception as error:  # transformers' errors and its libraries' share no narrower class
        raise_if_out_of_resources(error)
        raise CourseError(
            f"{name} could not be loaded ({cause_of(error)}).\n"
            "Check that its files are whole, or save it again with save_pretrained."
        ) from error


def _generation_config(transformers: Any, folder: Path, config: Any) -> Any:
    if (folder / GENERATION).exists():
        return transformers.GenerationConfig.from_pretrained(folder)
    return transformers.GenerationConfig.from_model_config(config)


def _window(model: Llama) -> int:
    window = min(WINDOW, model.context, model.config.max_position_embeddings)
    if window < SHORTEST_WINDOW:
        raise CourseError(
            f"This model's sliding window or context has {window} tokens, and a GGUF file cannot read beyond it.\n"
            f"Name a model with at least {SHORTEST_WINDOW}."
        )
    return int(window)


def _prepared(text: TextData, vocabulary: Vocabulary, seed: int) -> TextData:
    """Nothing is trained, so the training part calibrates too. Each window opens as the model's texts do."""
    generator, opening = torch.Generator().manual_seed(seed), vocabulary.opening

    def shuffled(*splits: TextSplit) -> TextSplit:
        tokens = torch.cat([split.tokens for split in splits])
        labels = torch.cat([split.labels for split in splits])
        if (largest := int(max(tokens.max(), labels.max()))) >= vocabulary.size:
            raise CourseError(
                f"{text.name} holds the token {vocabulary.pieces[largest]!r}, for which the embedding has no row.\n"
                "Remove it from the text, or call resize_token_embeddings."
            )
        if opening is not None:
            tokens[:, 0] = opening
        order = torch.randperm(len(tokens), generator=generator)
        return TextSplit(tokens[order], labels[order])

    calibration = shuffled(text.train, text.calibration)
    return TextData(text.name, calibration, calibration, shuffled(text.validation), shuffled(text.test))


def _weight_fingerprints(model: Llama, config: Any, name: str) -> dict[str, Any]:
    """Hash the config and the weights. A head that the config calls tied has its own key, so older folders match."""
    weights, own_head = hashlib.sha256(json.dumps(read_config(name), sort_keys=True).encode()), None
    for weight_name in model.shapes:
        weight = model.read(weight_name)
        require_storable(weight, weight_name)
        if weight_name == HEAD and config.tie_word_embeddings:
            own_head = digest({HEAD: weight})[:16]
        else:
            weights.update(digest({weight_name: weight}).encode())
    return {"weights": weights.hexdigest()[:16], "own head": own_head}


def _vocabulary_fingerprints(vocabulary: Vocabulary, generation: Any) -> dict[str, Any]:
    """Hash values and not files, so that saving the same model with a newer transformers changes nothing."""
    tokenizer = vocabulary.tokenizer
    special = sorted(number for number, token in tokenizer.added_tokens_decoder.items() if token.special)
    roles = [getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "unk", "pad")]
    rules = [vocabulary.splitting, vocabulary.opening, vocabulary.appends_eos, vocabulary.adds_space]
    settings = {
        key: value
        for key, value in generation.to_diff_dict().items()
        if not key.startswith("_") and key != "transformers_version"
    }
    described = {
        "tokenizer": [vocabulary.pieces, vocabulary.merges, list(vocabulary.added), special, roles, rules],
        "chat templates": vocabulary.templates,
        "generation config": settings,
    }
    return {
        key: hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
        for key, value in described.items()
    }
