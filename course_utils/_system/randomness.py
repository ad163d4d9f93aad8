"""Random draws that repeat, and that leave the caller's own draws as they would have been."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int = 0, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the CPU's generator inside the block. It is put back afterwards, and so is that of `device`."""
    with torch.random.fork_rng([device] if device and device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        yield
