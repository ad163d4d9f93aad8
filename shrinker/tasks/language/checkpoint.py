"""Saving the chosen file's values as a model that transformers opens and trains."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shrinker.core.allocator import release_freed_memory
from shrinker.layers.grids import CHUNK_ROWS, EncodedTensor
from shrinker.loading.language.folders import GENERATION_CONFIG
from shrinker.loading.language.model import import_transformers
from shrinker.tasks.language.inputs import LanguageJob
from shrinker.tasks.language.original import load_network

_SHARD_SIZE = "100MB"  # saving copies one shard in memory


@torch.no_grad()
def write_checkpoint(job: LanguageJob, read_weight: Callable[[str], EncodedTensor], folder: Path) -> Any:
    """Save the network with its tokenizer and generation config, and return it."""
    release_freed_memory()
    network = load_network(job, job.model.config, {name: job.model.read(name).clone() for name in job.model.shapes})
    for name, parameter in network.named_parameters():
        encoded = read_weight(name)
        for start in range(0, len(parameter), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            parameter[rows] = encoded.decode(rows)
    release_freed_memory()
    # transformers refuses to save some generation configs that it loads, such as a temperature without sampling.
    network.generation_config = import_transformers().GenerationConfig()
    network.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
    job.generation.to_json_file(folder / GENERATION_CONFIG)
    network.generation_config = job.generation
    job.vocabulary.tokenizer.save_pretrained(folder)
    return network
