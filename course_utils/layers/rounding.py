"""Telling which layers are quantized already. Most techniques need float weights, so quantization comes last."""

from torch import nn

from course_utils._system.errors import CourseError
from course_utils.layers.low_bit import LowBit
from course_utils.layers.quantized import QuantizedWeights


def refuse_rounded(model: nn.Module, action: str) -> None:
    """Raise if any layer is quantized. `action` is a verb, such as "factor"."""
    for name, layer in model.named_modules():
        if isinstance(layer, LowBit | QuantizedWeights):
            format = layer.stored.format if isinstance(layer, LowBit) else "int8"
            raise CourseError(
                f"The weights of {name.removeprefix('steps.') or 'this layer'} are in {format} already, "
                f"so there is no float layer to {action} there.\n"
                "Start from the float model that it was made from, and quantize last."
            )
