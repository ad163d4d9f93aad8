"""One self-contained ONNX file, checked against the model that it came from."""

import copy
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from shrinker.core import CourseError
from shrinker.core.errors import raise_if_out_of_resources, resource_failures_explained
from shrinker.core.notices import hide_known_notices
from shrinker.layers import low_bit
from shrinker.runtimes.onnx.session import OnnxModel

if TYPE_CHECKING:
    import onnx

_MAX_BYTES = 2**31 - 1  # of a protocol buffer


@resource_failures_explained()
def export_graph(
    model: nn.Module,
    classes: Sequence[str],
    image_shape: tuple[int, ...],
    to_integers: Callable[[Any], nn.Module] | None = None,
) -> bytes:
    """Return `model` as the content of an ONNX file, with the input `images` and the output `logits`.

    For a model that simulates int8, `to_integers` returns the form that is traced, with real integers.
    """
    hide_known_notices()
    if any(hasattr(layer, "input_quantizer") for layer in model.modules()):
        raise CourseError(
            "The model holds Model Optimizer's quantizers, which only simulate integers.\n"
            "Export quantization.to_int8(model, batches), which keeps their ranges."
        )
    for name, layer in low_bit.describe(model).items():
        if layer["format"] != "int8":
            raise CourseError(
                f"The weights of {name} are in {layer['format']}, and the course exports only floats and int8.\n"
                "Store this model with save_checkpoint, or export quantization.to_int8 of the float one."
            )
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if size > _MAX_BYTES and not to_integers:
        raise CourseError(
            f"The model's weights take {size / 2**30:.1f} GiB, and one ONNX file holds at most 2 GiB.\n"
            "Start from a smaller model."
        )
    model = copy.deepcopy(model).cpu().eval()
    images = torch.rand(16, *image_shape, generator=torch.Generator().manual_seed(0))
    try:
        # With a bias, as in Swin and BEiT, the fused attention kernel returns a layout that the exporter trips over.
        with sdpa_kernel(SDPBackend.MATH):
            program = torch.onnx.export(
                to_integers(model) if to_integers else model,
                (images[:2],),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: torch.export.Dim("N")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise_if_out_of_resources(error)
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CourseError(f"The model cannot be exported: {cause}\nRewrite that step with standard layers.") from error
    assert program is not None
    graph = program.model_proto
    if graph.graph.input[0].type.tensor_type.shape.dim[0].HasField("dim_value"):
        raise CourseError("The model's forward pass fixes the batch size.\nWrite x.shape[0] in place of len(x).")
    _drop_debugging_notes(graph)
    shorten_names(graph)
    if classes:
        graph.metadata_props.add(key="classes", value=json.dumps(list(classes)))
    content: bytes = graph.SerializeToString()
    del program, graph  # each holds all the weights
    _require_agreement(model, OnnxModel(content), images, in_int8=bool(to_integers))
    return content


def _drop_debugging_notes(model: "onnx.ModelProto") -> None:
    """The exporter's stack traces make the file larger, and give away the paths on its maker's computer."""
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")


def shorten_names(model: "onnx.ModelProto") -> None:
    """Names, and shapes that a runtime infers anyway, only add bytes to a small int8 file."""
    graph = model.graph
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # a branch or a loop uses the outer graph's names
    short = {name: name for name in ("", "images", "logits")}
    for tensor in graph.initializer:
        tensor.name = short.setdefault(tensor.name, f"t{len(short)}")
    for node in graph.node:
        node.ClearField("name")
        for names in (node.input, node.output):
            names[:] = [short.setdefault(name, f"t{len(short)}") for name in names]
    graph.ClearField("value_info")


@torch.no_grad()
def _require_agreement(model: nn.Module, run: Callable[[Tensor], Tensor], noise: Tensor, in_int8: bool) -> None:
    """Refuse a file whose logits differ from the model's by more than rounding explains."""
    images = noise if in_int8 else _half_as_patches(noise)
    expected = model(images)
    if not isinstance(expected, Tensor):
        raise CourseError(f"The model returns a {type(expected).__name__}.\nHave it return one tensor of logits.")
    # The tolerance is relative, since logits may be tiny. An offset that they all share does not widen it.
    largest = expected.abs().max().item()
    scale = min(largest, (expected.max() - expected.min()).item())
    tolerance = (0.02 if in_int8 else 1e-3) * scale + 4 * torch.finfo(expected.dtype).eps * largest
    # Runtimes round differently, and some networks magnify that: in int8, one tipped tie changes every later layer.
    # Nudging the pixels by a rounding error's worth shows how far that alone moves this model.
    if torch.equal(model(images), expected):  # a forward pass that is random earns no allowance
        step = 1 / 255 if in_int8 else 1e-5
        nudge = torch.rand(images.shape, generator=torch.Generator().manual_seed(1)) - 0.5
        tolerance += 3 * (model(images + step * nudge) - expected).abs().max().item()
    exported = run(images)
    gap = (exported - expected).abs().max().item() if exported.shape == expected.shape else float("inf")
    if not gap <= tolerance:
        raise CourseError(
            f"The exported model's logits differ from PyTorch's by up to {gap:.3g}, so nothing was written.\n"
            "Look for NaN weights, or for a forward pass that is random or depends on Python state."
        )


def _half_as_patches(noise: Tensor) -> Tensor:
    """Turn half of the images into large patches of colour. A network gives nearly the same logits for any noise."""
    if noise.ndim != 4:
        return noise
    kept, changed = noise.chunk(2)
    return torch.cat([kept, F.interpolate(changed[:, :, :3, :3], noise.shape[2:])])
