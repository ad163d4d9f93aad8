"""The user's own network, behind its normalisation."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from course_utils.models.resnet import Normalize


class OwnNetwork(nn.Module):
    """Takes images in [0, 1], like the course's networks. `source` says which factory makes `network`."""

    FAMILY = "own"

    def __init__(
        self, network: nn.Module, source: str, classes: int, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__()
        self.source, self.classes = source, classes
        self.normalize = Normalize(mean, std)
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.network(self.normalize(images))
        return logits

    def architecture(self) -> dict[str, Any]:
        return {"source": self.source, "classes": self.classes}
