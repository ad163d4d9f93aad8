"""Exporting a classifier as one self-contained ONNX file."""

import copy
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from shrinker.core import CourseError
from shrinker.core.errors import raise_if_out_of_resources, resource_failures_explained
from shrinker.core.notices import hide_known_notices
from shrinker.layers import low_bit
from shrinker.runtimes.onnx.parity import noise_images, require_same_logits
from shrinker.runtimes.onnx.session import OnnxModel

if TYPE_CHECKING:
    import onnx
    import onnx_ir

INPUT_NAME = "images"
OUTPUT_NAME = "logits"
_MOST_BYTES = 2**31 - 1  # of a protocol buffer
_TRACED_EXAMPLES = 2  # the exporter would take a batch of 1 for a constant size


@resource_failures_explained()
def export_graph(
    model: nn.Module,
    classes: Sequence[str],
    image_shape: tuple[int, ...],
    to_integers: Callable[[Any], nn.Module] | None = None,
) -> bytes:
    """Return `model` as the content of an ONNX file, after checking that both give the same logits.

    The file has the input `images`, with any batch size, and the output `logits`. For a model that simulates int8,
    `to_integers` returns the form that is traced, with real integers.
    """
    hide_known_notices()
    _refuse_unsupported_formats(model)
    if not to_integers:
        _refuse_oversized(model)
    model = copy.deepcopy(model).cpu().eval()
    images = noise_images(image_shape)
    graph = _trace(to_integers(model) if to_integers else model, images[:_TRACED_EXAMPLES])
    shorten_names(graph)
    if classes:
        graph.metadata_props.add(key="classes", value=json.dumps(list(classes)))
    content: bytes = graph.SerializeToString()
    del graph  # it holds all the weights
    require_same_logits(model, OnnxModel(content), images, in_int8=bool(to_integers))
    return content


def shorten_names(model: "onnx.ModelProto") -> None:
    """Give the tensors short names, and remove the nodes' names and the shapes that a runtime infers anyway.

    In a small int8 file, these take a noticeable fraction of the bytes.
    """
    graph = model.graph
    if any(_has_subgraph(node) for node in graph.node):
        return  # a branch or a loop uses the outer graph's names
    short_names = {name: name for name in ("", INPUT_NAME, OUTPUT_NAME)}  # "" is an optional input that is left out

    def shorten(name: str) -> str:
        return short_names.setdefault(name, f"t{len(short_names)}")

    for tensor in graph.initializer:
        tensor.name = shorten(tensor.name)
    for node in graph.node:
        node.ClearField("name")
        node.input[:] = [shorten(name) for name in node.input]
        node.output[:] = [shorten(name) for name in node.output]
    graph.ClearField("value_info")


def _refuse_unsupported_formats(model: nn.Module) -> None:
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


def _refuse_oversized(model: nn.Module) -> None:
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if size > _MOST_BYTES:
        raise CourseError(
            f"The model's weights take {size / 2**30:.1f} GiB, and one ONNX file holds at most 2 GiB.\n"
            "Start from a smaller model."
        )


def _trace(model: nn.Module, images: Tensor) -> "onnx.ModelProto":
    """Return the graph that PyTorch's exporter makes of `model`, with a dynamic batch size and no metadata."""
    try:
        # With a bias, as in Swin and BEiT, the fused attention kernel returns a layout that the exporter cannot handle.
        with sdpa_kernel(SDPBackend.MATH):
            program = torch.onnx.export(
                model,
                (images,),
                input_names=[INPUT_NAME],
                output_names=[OUTPUT_NAME],
                dynamic_shapes=({0: torch.export.Dim("N")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise_if_out_of_resources(error)
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CourseError(f"The model cannot be exported: {cause}\nRewrite that step with standard layers.") from error
    assert program is not None
    _clear_metadata(program.model)
    graph = program.model_proto
    batch_dimension = graph.graph.input[0].type.tensor_type.shape.dim[0]
    if batch_dimension.HasField("dim_value"):
        raise CourseError("The model's forward pass fixes the batch size.\nWrite x.shape[0] in place of len(x).")
    return graph


def _clear_metadata(model: "onnx_ir.Model") -> None:
    """Remove the exporter's annotations. Its stack traces enlarge the file, and reveal paths on this computer."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(model)
    for value in (*model.graph.inputs, *model.graph.outputs):  # the pass clears only nodes and graphs
        value.metadata_props.clear()


def _has_subgraph(node: "onnx.NodeProto") -> bool:
    return any(attribute.HasField("g") for attribute in node.attribute)
