"""The chosen file's values as a model that transformers opens and trains."""

from pathlib import Path
from typing import Any

import torch

from course_utils._system.allocator import release_freed_memory
from course_utils.engine.shrinking_text.inputs import GENERATION
from course_utils.engine.shrinking_text.judging import Judge
from course_utils.engine.shrinking_text.ledger import Candidate
from course_utils.engine.shrinking_text.original import load_network
from course_utils.language.model import import_transformers

CHECKPOINT = "checkpoint"
_ROWS = 4096  # at a time, so that no float32 copy of a whole embedding is made


@torch.no_grad()
def write_checkpoint(judge: Judge, best: Candidate, folder: Path) -> Any:
    """Save the network with its tokenizer and generation config, and return it."""
    job = judge.job
    release_freed_memory()
    network = load_network(job, job.model.config, {name: job.model.read(name).clone() for name in job.model.shapes})
    for name, parameter in network.named_parameters():
        stored = judge.stored(best, name)
        for start in range(0, len(parameter), _ROWS):
            parameter[start : start + _ROWS] = stored.values(slice(start, start + _ROWS))
    release_freed_memory()
    # transformers refuses to save some generation configs that it loads, such as a temperature without sampling.
    network.generation_config = import_transformers().GenerationConfig()
    network.save_pretrained(folder, max_shard_size="100MB")
    job.generation.to_json_file(folder / GENERATION)
    network.generation_config = job.generation
    job.vocabulary.tokenizer.save_pretrained(folder)
    return network
