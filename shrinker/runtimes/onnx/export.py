"""Exporting a network as one self-contained ONNX file."""

import copy
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from shrinker.core import CourseError
from shrinker.core.batches import Arguments, call, tensors_in, with_tensors
from shrinker.core.errors import raise_if_out_of_resources, resource_failures_explained
from shrinker.core.modules import sharing_tensors
from shrinker.core.notices import hide_known_notices
from shrinker.layers import low_bit
from shrinker.layers.encoder import Encoder
from shrinker.runtimes.base import Signature
from shrinker.runtimes.onnx.attention_masks import remove_empty_masks
from shrinker.runtimes.onnx.encoder_graph import encoder_graph
from shrinker.runtimes.onnx.graphs import shorten_names
from shrinker.runtimes.onnx.parity import noise_images, require_same_logits, require_same_outputs
from shrinker.runtimes.onnx.session import OnnxModel

if TYPE_CHECKING:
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
    traced = to_integers(model) if to_integers else model
    free_axes = ({0: torch.export.Dim("N")},)
    graph = _trace(traced, (images[:_TRACED_EXAMPLES],), [INPUT_NAME], [OUTPUT_NAME], free_axes)
    content = _finished(graph, classes)
    del graph  # it holds all the weights
    require_same_logits(model, OnnxModel(content), images, in_int8=bool(to_integers))
    return content


@resource_failures_explained()
def export_module(model: nn.Module, signature: Signature, fused: bool = True) -> bytes:
    """Return any network as the content of an ONNX file, after checking that both give the same outputs.

    With `fused`, a text encoder gets operators that only ONNX Runtime has.
    """
    hide_known_notices()
    _refuse_unsupported_formats(model)
    _refuse_oversized(model)
    model = sharing_tensors(model).cpu().eval()
    if isinstance(model, Encoder):
        graph = encoder_graph(model, list(signature.inputs), signature.outputs[0], fused)
    else:
        # The exporter swaps in its own recurrent kernels, but leaves those of an earlier export in the cache. They
        # would fix the length.
        for operator in (torch.ops.aten.gru.input, torch.ops.aten.lstm.input):
            operator._dispatch_cache.clear()
        example = signature.examples[0]
        free_axes = (tuple(map(dict, signature.inputs.values())),)
        tensors = tuple(tensor.clone() for tensor in tensors_in(example))
        graph = _trace(_Flat(model, example).eval(), tensors, list(signature.inputs), signature.outputs, free_axes)
    content = _finished(graph, signature.classes)
    del graph
    require_same_outputs(model, OnnxModel(content), signature.examples)
    return content


class _Flat(nn.Module):
    """A network that takes and gives plain lists of tensors, as an ONNX file does."""

    def __init__(self, network: nn.Module, form: Arguments) -> None:
        super().__init__()
        self.network = network
        self._form = form

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        with _KeepingFreeAxes():
            return tensors_in(call(self.network, with_tensors(self._form, tensors)))


class _KeepingFreeAxes(TorchFunctionMode):
    """Tells a bare `squeeze()` which axes to remove. Otherwise the file would lose its batch axis for one example."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.squeeze, Tensor.squeeze) and len(args) == 1 and not kwargs:
            axes = [axis for axis, length in enumerate(args[0].shape) if isinstance(length, int) and length == 1]
            return args[0].squeeze(axes) if axes else args[0]
        return function(*args, **(kwargs or {}))


def _finished(graph: onnx.ModelProto, classes: Sequence[str]) -> bytes:
    shorten_names(graph)
    if classes:
        graph.metadata_props.add(key="classes", value=json.dumps(list(classes)))
    content: bytes = graph.SerializeToString()
    return content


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


def _trace(
    model: nn.Module, examples: tuple[Tensor, ...], inputs: Sequence[str], outputs: Sequence[str], free_axes: Any
) -> onnx.ModelProto:
    """Return the graph that PyTorch's exporter makes of `model`, with a free batch size and no metadata."""
    try:
        # With a bias, as in Swin and BEiT, the fused attention kernel returns a layout that the exporter cannot handle.
        with sdpa_kernel(SDPBackend.MATH):
            program = torch.onnx.export(
                model,
                examples,
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=free_axes,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise_if_out_of_resources(error)
        details = str(error.__cause__ or error).strip()
        if "tracing inferred a static shape" in details:
            raise CourseError(
                "The model cannot be exported for inputs of several sizes: one of its steps fixes a size. A Python "
                "loop over an axis does that, and so does a GRU or an LSTM in an older PyTorch.\n"
                "Pad all inputs to one size, rewrite that step, or upgrade PyTorch."
            ) from error
        cause = details.partition("\n")[0]
        raise CourseError(f"The model cannot be exported: {cause}\nRewrite that step with standard layers.") from error
    assert program is not None
    remove_empty_masks(program.model)
    _clear_metadata(program.model)
    _free_names(program.model)
    graph = program.model_proto
    batch_dimension = graph.graph.input[0].type.tensor_type.shape.dim[0]
    if batch_dimension.HasField("dim_value"):
        raise CourseError("The model's forward pass fixes the batch size.\nWrite x.shape[0] in place of len(x).")
    return graph


def _free_names(model: "onnx_ir.Model") -> None:
    """Rename any inner tensor that has the name of an input or an output, such as `embedding` or `sigmoid`."""
    outer = [*model.graph.inputs, *model.graph.outputs]
    names = {value.name for value in outer}
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.name in names and value not in outer:
                value.name = f"{value.name}.inner"


def _clear_metadata(model: "onnx_ir.Model") -> None:
    """Remove the exporter's annotations. Its stack traces enlarge the file, and reveal paths on this computer."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(model)
    for value in (*model.graph.inputs, *model.graph.outputs):  # the pass clears only nodes and graphs
        value.metadata_props.clear()
