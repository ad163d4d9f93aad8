"""Taking over a folder of release 2, which recorded neither what the model computes nor the hashes of its files."""

import json
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from course_utils._system import CourseError
from course_utils._system.runtime import OnnxModel
from course_utils._system.tensor_files import digest, read_tensors
from course_utils.engine.fingerprint import agrees_with_file
from course_utils.engine.report_files import ORIGINAL
from course_utils.engine.shrinking.ledger import LEDGER, Ledger
from course_utils.storage import checkpoints


def is_same_job(
    model: nn.Module, classes: Sequence[str], image_shape: tuple[int, ...], flip: bool, folder: Path
) -> bool:
    """Return whether the search in `folder` started from this model. Release 2 always mirrored the images."""
    if not (folder / LEDGER).exists() or not (folder / ORIGINAL).exists():
        return True  # nothing would be reused
    stored_classes = OnnxModel(folder / ORIGINAL).session.get_modelmeta().custom_metadata_map["classes"]
    has_same_classes = json.loads(stored_classes) == list(classes)
    return flip and has_same_classes and agrees_with_file(model, folder / ORIGINAL, image_shape)


def is_untouched_checkpoint(original: nn.Module, ledger: Ledger, path: Path) -> bool:
    """Return whether the checkpoint at `path` holds the weights of the original, or of one of the candidates."""
    networks = {candidate.network for candidate in ledger.candidates} - {0}
    known = {digest(original.state_dict()), *(_weights_hash(ledger.checkpoint(network)) for network in networks)}
    return _weights_hash(path) in known - {None}


def _weights_hash(path: Path) -> str | None:
    try:
        return str(read_tensors(path, checkpoints.KIND, checkpoints.FORMAT)[1]["sha256"])
    except CourseError:  # the user has saved something else there
        return None
