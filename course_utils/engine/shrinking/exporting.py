"""From a float network to candidates: its int8 file, with fragile layers left in float if they must be."""

import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from course_utils._system.allocator import release_freed_memory
from course_utils._system.errors import OutOfResources, cause_of, raise_if_out_of_resources
from course_utils.compression.distillation import distillation_loss
from course_utils.engine.shrinking.judging import Judge
from course_utils.engine.shrinking.ledger import Candidate
from course_utils.engine.shrinking.running import answers
from course_utils.engine.shrinking.wording import INT8, step
from course_utils.storage.export import onnx_bytes
from course_utils.storage.onnx_int8 import count_layers, quantized_file

_STRETCHES = 10
_PROBE_IMAGES = 64


def add_files(model: nn.Module, draft: Candidate, judge: Judge, calibration: Sequence[Tensor], deadline: float) -> None:
    """`draft` says how `model` was made. The original's float file is a candidate already."""
    started, ledger, data = time.monotonic(), judge.ledger, judge.data
    is_original = not draft.network
    plain = (
        ledger.file(ledger.candidates[0]).read_bytes()
        if is_original
        else onnx_bytes(model, data.classes, data.image_shape)
    )

    def add(content: bytes, ms: float, detail: str | None) -> bool:
        """Whether it is within the limit. An earlier call may have made the very same file."""
        twins = (each for each in ledger.candidates if (each.network, each.bytes) == (draft.network, len(content)))
        if twin := next(twins, None):
            return judge.standing(twin).accepted
        steps = [*draft.steps, *([step(INT8, detail)] if detail else [])]
        facts: Any = {"bytes": len(content), "int8": bool(detail), "is_dynamic": b"DynamicQuantizeLinear" in content}
        ledger.add(candidate := replace(draft, number=len(ledger.candidates), steps=steps, **facts), content)
        judge.latencies[str(candidate.number)] = ms
        is_accepted = judge.standing(candidate).accepted
        ledger.candidates[-1] = replace(candidate, seconds=time.monotonic() - started)
        return is_accepted

    def quantized(in_float: Collection[int] = ()) -> bytes:
        release_freed_memory()
        return quantized_file(plain, calibration, in_float)

    def is_worth(ms: float) -> bool:
        """An int8 file that is no faster may still be the only one that is small enough."""
        return ms < 0.97 * plain_ms or len(plain) > (judge.targets.bytes or len(plain))

    try:
        content = quantized()
        quantizing = time.monotonic() - started
        plain_ms, ms = (
            (judge.time_original(), *judge.timed([content])) if is_original else judge.timed([plain, content])
        )
        refusal = None if is_worth(ms) else f"It took {ms:.3g} ms here, against {plain_ms:.3g} ms in float."
    except Exception as error:  # the quantizer's and the runtime's errors share no narrower class
        raise_if_not_the_models_fault(error)
        _require_temporary_space(3 * len(plain))
        plain_ms, refusal = judge.timed([plain])[0], f"ONNX Runtime cannot quantize this graph ({cause_of(error)})."
    if refusal:
        ledger.skipped[INT8] = refusal
    else:
        ledger.used = sorted({*ledger.used, INT8})
        if add(content, ms, "weights and activations"):
            return
        images = data.validation.images[:_PROBE_IMAGES]
        exact = answers(plain, images, judge.targets.batch)

        def error_of(file: bytes) -> float:
            return float(distillation_loss(answers(file, images, judge.targets.batch), exact, 4))

        original = judge.logits(ledger.candidates[0])[0, :_PROBE_IMAGES]
        if error_of(content) < 0.3 * float(distillation_loss(exact, original, 4)):
            return  # the loss is the cuts', and not the rounding's
        layers, stretches = count_layers(plain), min(_STRETCHES, int((deadline - time.monotonic()) / quantizing))
        if fragile := _fragile_layers(layers, stretches, lambda some: error_of(quantized(some))):
            (ms,) = judge.timed([content := quantized(fragile)])
            if is_worth(ms) and add(content, ms, f"with {len(fragile)} of {layers} layers left in float"):
                return
    if not is_original:
        add(plain, plain_ms, None)


def raise_if_not_the_models_fault(error: Exception) -> None:
    """Raise a failure of the memory or the disk. What a search records as skipped stays skipped in later calls."""
    raise_if_out_of_resources(error)
    if isinstance(error, OSError) or isinstance(error.__cause__, OSError):
        raise error


def _require_temporary_space(size: int) -> None:
    """The quantizer works through temporary files, and reports one that was cut short as a damaged graph."""
    folder = tempfile.gettempdir()
    if shutil.disk_usage(folder).free < size:
        raise OutOfResources(
            f"The disk of the temporary folder {folder} is full.\nFree some space, or set TMPDIR to another folder."
        )


def _fragile_layers(layers: int, stretches: int, error_of: Callable[[set[int]], float]) -> set[int]:
    """Each stretch of layers is quantized alone. The fewest that account for most of the error stay in float."""
    if min(layers, stretches) < 2:
        return set()
    parts = [part.tolist() for part in np.array_split(np.arange(layers), min(layers, stretches))]
    errors = sorted(((error_of({*range(layers)} - {*part}), part) for part in parts), reverse=True)
    fragile, wanted = set(), 0.9 * sum(error for error, _ in errors)
    for error, part in errors[: (len(parts) + 1) // 2]:
        if wanted > 0:
            fragile.update(part)
            wanted -= error
    return fragile
