"""From a model in memory to a GGUF file."""

from pathlib import Path
from typing import Any

from torch import nn

from shrinker.core import CourseError, progress_bar, user_path
from shrinker.layers.grids import GRIDS, Stored
from shrinker.loading.language.model import LanguageModel
from shrinker.loading.language.parts import from_network
from shrinker.loading.language.text import TextSplit
from shrinker.passes.rounding.calibration import rounded_parts
from shrinker.runtimes.llama_cpp.file import require_storable, write
from shrinker.runtimes.llama_cpp.token_checks import check_vocabulary
from shrinker.runtimes.llama_cpp.vocabulary import Vocabulary

FORMATS = (*GRIDS, "F16")


def save_gguf(
    model: nn.Module,
    tokenizer: Any,
    path: str | Path,
    format: str = "Q8_0",
    *,
    embedding: str | None = None,
    calibration: TextSplit | None = None,
) -> Path:
    """Write a file that llama.cpp opens, with the tokenizer, its stop tokens and its chat templates.

    The formats are Q4_0, IQ4_NL, Q5_0, Q8_0 and F16. `embedding` is that of the embedding and the head, if it differs.
    Weights go to the nearest level. With `calibration` windows, they are rescaled as in AWQ and rounded by GPTQ.
    A tokenizer or a template that would give other tokens in llama.cpp is refused.
    """
    if unknown := [each for each in (format, embedding or format) if str(each).upper() not in FORMATS]:
        raise CourseError(f"There is no format {unknown[0]!r} here.\nChoose from {', '.join(FORMATS)}.")
    network = model.network if isinstance(model, LanguageModel) else model
    parts = from_network(network)
    vocabulary = Vocabulary.of(tokenizer, parts.config, network.generation_config)
    check_vocabulary(vocabulary)
    stored: dict[str, Stored] = {}
    formats = {name: (format if ".layers." in name else embedding or format).upper() for name in parts.matrices}
    for name in parts.shapes:
        require_storable(parts.read(name), name)
    if calibration is not None:
        with progress_bar("rounding", parts.depth + 1, unit="block") as bar:
            for versions in rounded_parts(parts, calibration.tokens, lambda name: (formats[name],)):
                stored |= {name: only for name, each in versions.items() for only in each.values()}
                bar.update()
    write(user_path(path), parts, vocabulary, formats, stored.get)
    return user_path(path)
