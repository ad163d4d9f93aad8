"""Taking over a classifier's folder from release 2, which recorded neither its computation nor its files' hashes."""

import json
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from shrinker.core import CourseError
from shrinker.core.tensor_files import digest, read_tensors
from shrinker.folders.file_names import ORIGINAL, TRIALS
from shrinker.folders.fingerprint import agrees_with_file
from shrinker.runtimes.base import Signature
from shrinker.runtimes.onnx.session import OnnxModel


def is_same_job(model: nn.Module, signature: Signature, flip: bool, folder: Path) -> bool:
    """Return whether the search in `folder` started from this model. Release 2 always mirrored the images."""
    if not (folder / TRIALS).exists() or not (folder / ORIGINAL).exists():
        return True  # nothing would be reused
    stored_classes = OnnxModel(folder / ORIGINAL).session.get_modelmeta().custom_metadata_map["classes"]
    has_same_classes = json.loads(stored_classes) == list(signature.output_names)
    return flip and has_same_classes and agrees_with_file(model, folder / ORIGINAL, signature.input_shape)


def holds_weights_of(original: nn.Module, checkpoints: Sequence[Path], path: Path) -> bool:
    """Return whether the checkpoint at `path` holds the weights of the original, or of one of `checkpoints`."""
    known = {digest(original.state_dict()), *map(_weights_hash, checkpoints)}
    return _weights_hash(path) in known - {None}


def _weights_hash(path: Path) -> str | None:
    try:
        return str(read_tensors(path, "checkpoint", 2)[1]["sha256"])
    except CourseError:  # the user has saved something else there
        return None
