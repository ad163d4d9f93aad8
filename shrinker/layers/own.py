"""The user's own network, behind its normalisation."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor, fx, nn

from shrinker.layers.normalize import Normalize


class OwnNetwork(nn.Module):
    """Takes RGB images in [0, 1], like the course's networks. `source` says which factory makes `network`.

    A `grey` network gets one channel. An `auxiliary` one has further outputs in training mode, which stay off.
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
        self.source, self.classes, self.grey, self.auxiliary = source, classes, grey, auxiliary
        self.normalize = Normalize(mean, std)
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        x = self.normalize(images)
        if self.grey:
            x = 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]  # as Pillow and torchvision do
        return logits_of(self.network(x))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.training = mode and not self.auxiliary  # its layers still train
        return self

    def architecture(self) -> dict[str, Any]:
        unusual = {name: True for name in ("grey", "auxiliary") if getattr(self, name)}
        return {"source": self.source, "classes": self.classes, **unusual}


def logits_of(output: Any) -> Any:
    """The entry "logits" of a dictionary, or the first of several outputs."""
    if isinstance(output, fx.Proxy) and output.node.target == "network":  # it could not be traced, so ask when it runs
        return output.tracer.create_proxy("call_function", logits_of, (output,), {})
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    return output[0] if isinstance(output, tuple | list) and output else output
