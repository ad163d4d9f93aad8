"""Every matrix in every format, on disk, so that any mix of them is only a matter of copying bytes."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from shrinker.core.tensor_files import read_tensors, write_tensors
from shrinker.layers.grids import Stored
from shrinker.loading.language.parts import LAST_NORM, Llama, block_path
from shrinker.passes.rounding.calibration import READERS, Versions, rescale

FORMATS = ("IQ4_NL", "Q5_0", "Q8_0")
ENDS = "ends"
_KIND, _SCALES = "rounded part", "scales"


@dataclass
class Store:
    """A part is a block, by its path, or the ends. It has a file for each format."""

    folder: Path
    model: Llama
    _latest: dict[str, tuple[str, dict[str, Tensor]]] = field(default_factory=dict)

    def has(self, part: str) -> bool:
        return self._path(part, _SCALES).exists()

    def put(self, part: str, versions: Versions, scales: dict[str, Tensor]) -> None:
        for format in (*FORMATS, "F32"):
            tensors = {name: each.pop(format).data for name, each in versions.items() if format in each}
            write_tensors(self._path(part, format), tensors, _KIND, 1, {})
        write_tensors(self._path(part, _SCALES), scales, _KIND, 1, {})  # last, since it marks the part as whole

    def get(self, name: str, format: str) -> Stored | None:
        """None for the last norm, which nothing changes."""
        if name == LAST_NORM:
            return None
        if ".layers." not in name:  # too large to keep at hand
            return Stored(format, self._read(ENDS, format)[name])
        part = block_path(int(name.split(".")[2]))
        if self._latest.get(format, [None])[0] != part:
            self._latest[format] = part, self._read(part, format)
        return Stored(format, self._latest[format][1][name])

    def versions(self, name: str) -> dict[str, Stored]:
        return {format: stored for format in FORMATS if (stored := self.get(name, format))}

    def float_block(self, index: int) -> nn.Module:
        """As it was when it was rounded."""
        block: nn.Module = self.model.part(block_path(index))
        scales = self._read(block_path(index), _SCALES)
        rescale(block, {source: scales[source] for source in READERS if source in scales})
        return block

    def _read(self, part: str, what: str) -> dict[str, Tensor]:
        return read_tensors(self._path(part, what), _KIND, 1)[0]

    def _path(self, part: str, what: str) -> Path:
        return self.folder / f"{part}.{what}.safetensors"
