"""The interface that training, measuring and compressing need from data. Images and text both provide it.

The loss is the same for both: the cross-entropy of each label, be it an image's class or the next token.
"""

from collections.abc import Iterable, Iterator
from typing import ClassVar, Protocol, Self

import torch
from torch import Tensor

from course_utils.recipes import Recipe


class Examples(Protocol):
    """One split: a dataclass of tensors, with a row in each for every example."""

    layout: ClassVar[torch.memory_format]
    """The memory layout in which PyTorch runs these inputs fastest."""
    gradient_batch: ClassVar[int]
    """How many examples a backward pass can easily hold in memory."""

    def __len__(self) -> int: ...

    def head(self, count: int | None) -> Self:
        """Return the first `count` examples, or all for None."""

    def batches(self, batch_size: int = ...) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield inputs and labels, in order."""

    def training_batch(self, chosen: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
        """Return the inputs and labels at these positions, augmented as the recipe says."""

    def score(self, logits: Iterable[Tensor]) -> float:
        """Return a percentage, where higher is better, from a model's logits for each of `batches()`."""


class Data(Protocol):
    """A data set, as far as training sees it. That leaves out the test split."""

    @property
    def name(self) -> str: ...

    @property
    def classes(self) -> tuple[str, ...]: ...

    @property
    def train(self) -> Examples: ...

    @property
    def validation(self) -> Examples: ...
