"""Finding and resuming the run folders of releases 1 and 2. A run's identity is the settings in its run.json."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from course_utils.compression.budgets import flops_budget
from course_utils.measure import layer_macs, weighted_layers
from course_utils.run.inputs import Start
from course_utils.run.steps import STATE_SUFFIX, scores_as_recorded
from course_utils.storage.checkpoints import FORMAT, KIND, SUFFIX, load_checkpoint
from shrinker.core.tensor_files import digest, read_tensors
from shrinker.folders import job_folder
from shrinker.folders.file_names import BASELINE
from shrinker.folders.fingerprint import agrees_with_file

Identity = dict[str, Any]

# Flags that today's runs have in their identity, and those of releases 1 and 2 lack.
REPEATS_RARE_CLASSES = "repeats_rare_classes"
COUNTS_ALL_FLOPS = "counts_all_flops"


def with_stored_budget(
    identity: Identity, folder_of: Callable[[Identity], Path], start: Start, flops: float | str, budget: float
) -> Identity:
    """Return the identity under which an earlier release stored this run, if it did, and else `identity`."""
    old_identity = identity | {"flops": round(_undercounted_budget(start, flops, budget))}
    if old_identity == identity:
        return identity
    del old_identity[COUNTS_ALL_FLOPS]
    stored = _stored_identity(folder_of(old_identity))
    is_old_run = COUNTS_ALL_FLOPS not in stored and stored.get("flops") == old_identity["flops"]
    return old_identity if is_old_run else identity


def _undercounted_budget(start: Start, flops: float | str, budget: float) -> float:
    """Return `budget` as earlier releases stored it. They took a percentage of only `Conv2d`'s and `Linear`'s FLOPs."""
    macs = layer_macs(start.model, start.data.image_shape)
    dense = 2 * sum(macs.values())
    undercounted = 2 * sum(macs[name] for name in weighted_layers(start.model))
    if budget == dense:  # there was nothing to prune
        return undercounted
    is_percentage = str(flops).strip().endswith("%") and budget == flops_budget(flops, dense)
    return flops_budget(flops, undercounted) if is_percentage and undercounted else budget


def was_interrupted_without_repeats(folder: Path) -> bool:
    """Return whether a training was left under way that did not repeat rare classes. It can resume only without."""
    stored = _stored_identity(folder)
    return bool(stored) and REPEATS_RARE_CLASSES not in stored and any(folder.glob(f"*{STATE_SUFFIX}"))


def was_begun_with(start: Start, folder: Path) -> bool:
    """Return whether the folder's baseline has exactly the weights and normalisation of `start`."""
    baseline = folder / f"baseline{SUFFIX}"
    if not ((folder / job_folder.MARKER).exists() and baseline.exists()):
        return False
    tensors, _ = read_tensors(baseline, KIND, FORMAT)
    return digest(tensors) == digest(start.model.state_dict())


def was_made_from(start: Start, folder: Path) -> bool:
    """Return whether today's factory rebuilds the folder's network. Earlier releases stored no fingerprint of it."""
    if not (folder / f"baseline{SUFFIX}").exists():
        return True
    baseline = load_checkpoint(folder / f"baseline{SUFFIX}", factory=start.factory)
    if (folder / BASELINE).exists():
        return agrees_with_file(baseline.model, folder / BASELINE, start.data.image_shape)
    return scores_as_recorded(baseline, start.data)


def _stored_identity(folder: Path) -> Identity:
    return job_folder.stored_settings(folder) if (folder / job_folder.MARKER).exists() else {}
