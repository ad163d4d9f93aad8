"""Every matrix in every format, on disk, so that building any mix of them only copies bytes."""

from pathlib import Path

from torch import Tensor, nn

from shrinker.core.tensor_files import read_tensors, write_tensors
from shrinker.layers.grids import EncodedTensor
from shrinker.loading.language.parts import LAST_NORM, Llama, block_path, is_in_block
from shrinker.passes.rounding.awq import apply_scales
from shrinker.passes.rounding.calibration import Encodings

FORMATS = ("IQ4_NL", "Q5_0", "Q8_0")
"""Those that a search mixes, from the smallest up."""
EMBEDDING_AND_HEAD = "ends"
"""That part's name in file names."""

_FILE_KIND = "rounded part"
_FILE_VERSION = 1
_SCALES = "scales"


class WeightStore:
    """The rounded weights of `model`, in parts. A part is a block, by its path, or EMBEDDING_AND_HEAD.

    Each part has a file for each format, one for its vectors in F32, and one for its AWQ scales.
    """

    def __init__(self, folder: Path, model: Llama) -> None:
        self.model = model
        self._folder = folder
        self._latest_block: dict[str, dict[str, Tensor]] = {}  # by format, the tensors of the block that was read last

    def has(self, part: str) -> bool:
        """Return whether a part has been written completely."""
        return self._path(part, _SCALES).exists()

    def put(self, part: str, encodings: Encodings, scales: dict[str, Tensor]) -> None:
        """Write a part. Tensors are removed from `encodings` as they are written, to free their memory."""
        for format in (*FORMATS, "F32"):
            names = [name for name in encodings if format in encodings[name]]
            self._write(part, format, {name: encodings[name].pop(format).data for name in names})
        self._write(part, _SCALES, scales)  # last, since it marks the part as complete

    def get(self, name: str, format: str) -> EncodedTensor | None:
        """Return a tensor in one format, or None for the last norm, which rounding does not change."""
        if name == LAST_NORM:
            return None
        if not is_in_block(name):  # too large to keep in memory
            return EncodedTensor(format, self._read(EMBEDDING_AND_HEAD, format)[name])
        if name not in self._latest_block.get(format, {}):
            index = int(name.split(".")[2])  # of "model.layers.7.mlp.up_proj.weight"
            self._latest_block[format] = self._read(block_path(index), format)
        return EncodedTensor(format, self._latest_block[format][name])

    def encodings(self, name: str) -> dict[str, EncodedTensor]:
        """Return a matrix in every format."""
        return {format: encoded for format in FORMATS if (encoded := self.get(name, format))}

    def float_block(self, index: int) -> nn.Module:
        """Return a block as it was just before rounding, with its AWQ scales applied."""
        block: nn.Module = self.model.load_module(block_path(index))
        apply_scales(block, self._read(block_path(index), _SCALES))
        return block

    def _write(self, part: str, content: str, tensors: dict[str, Tensor]) -> None:
        write_tensors(self._path(part, content), tensors, _FILE_KIND, _FILE_VERSION, {})

    def _read(self, part: str, content: str) -> dict[str, Tensor]:
        tensors, _ = read_tensors(self._path(part, content), _FILE_KIND, _FILE_VERSION)
        return tensors

    def _path(self, part: str, content: str) -> Path:
        return self._folder / f"{part}.{content}.safetensors"
