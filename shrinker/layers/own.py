"""The wrapper that gives a user's classifier a standard input and output."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor, fx, nn

from shrinker.layers.normalize import Normalize

# The weights of the three colours in a grey image (ITU-R BT.601), as in Pillow and torchvision.
_RED_WEIGHT = 0.299
_GREEN_WEIGHT = 0.587
_BLUE_WEIGHT = 0.114


class OwnNetwork(nn.Module):
    """A user's `network` behind its normalisation. It takes RGB images in [0, 1], and returns one tensor of logits.

    `source` names the factory that builds `network`. A `grey` network gets one channel. An `auxiliary` one has
    further outputs in training mode, which are kept switched off.
    """

    FAMILY = "own"

    def __init__(
        self,
        network: nn.Module,
        source: str,
        classes: int,
        mean: Sequence[float],
        std: Sequence[float],
        grey: bool = False,
        auxiliary: bool = False,
    ) -> None:
        super().__init__()
        self.source = source
        self.classes = classes
        self.grey = grey
        self.auxiliary = auxiliary
        self.normalize = Normalize(mean, std)
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        x = self.normalize(images)
        if self.grey:
            x = _RED_WEIGHT * x[:, :1] + _GREEN_WEIGHT * x[:, 1:2] + _BLUE_WEIGHT * x[:, 2:]
        return logits_of(self.network(x))

    def train(self, mode: bool = True) -> Self:
        """Set the mode of all layers. With auxiliary outputs, only the network's own flag stays off."""
        super().train(mode)
        self.network.training = mode and not self.auxiliary
        return self

    def architecture(self) -> dict[str, Any]:
        """Return the arguments that a checkpoint stores. Those with their default value are left out."""
        arguments = {"source": self.source, "classes": self.classes}
        if self.grey:
            arguments["grey"] = True
        if self.auxiliary:
            arguments["auxiliary"] = True
        return arguments


def logits_of(output: Any) -> Any:
    """Return the logits in a network's output: the entry "logits" of a dictionary, or the first of several values."""
    if isinstance(output, fx.Proxy) and output.node.target == "network":
        # torch.fx could not trace into the network, so the type of its output is known only when the graph runs.
        return output.tracer.create_proxy("call_function", logits_of, (output,), {})
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    if isinstance(output, tuple | list) and output:
        return output[0]
    return output
