"""llama.cpp on this machine's CPU, as a runtime of the search."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from shrinker import tuning
from shrinker.core.allocator import release_freed_memory
from shrinker.layers.grids import EncodedTensor, stored_bytes
from shrinker.layers.grids.k_types import K_TYPES, SUPER_BLOCK
from shrinker.loading.language.parts import Llama
from shrinker.passes.rounding.gptq import round_to_nearest
from shrinker.runtimes.base import PrecisionPlan
from shrinker.runtimes.language import RoundedWeights
from shrinker.runtimes.llama_cpp.file import write_gguf
from shrinker.runtimes.llama_cpp.session import GgufModel
from shrinker.runtimes.llama_cpp.vocabulary import Vocabulary

ORIGINAL_FORMAT = "F16"
LONGEST_WINDOW = 256
"""The most tokens that a file is scored on at a time."""
_K_FORMATS = (*(grid.name for grid in K_TYPES), "Q8_0")
_NARROW_FORMATS = ("IQ4_NL", "Q5_0", "Q8_0")  # for rows that are no whole number of super-blocks
# With a K type, 256 of a layer's inputs share one int8 scale. The head's input has outliers, so that can cost more than
# rounding its weights does. These two have the sizes of Q4_K and Q5_K, and a scale for each 32 inputs.
_HEAD_FORMATS = tuple({"Q4_K": "IQ4_NL", "Q5_K": "Q5_0"}.get(format, format) for format in _K_FORMATS)


class ScoringSession(GgufModel):
    """A file that is opened for scoring. `read_head()` returns its head, also after the session is closed.

    The head is not read from the file, because gguf's reader first parses the whole vocabulary into Python objects.
    """

    def __init__(self, path: Path, read_head: Callable[[], EncodedTensor]) -> None:
        super().__init__(path, context=LONGEST_WINDOW + 1)
        self.read_head = read_head


class LlamaCppRuntime:
    """Builds, opens and times GGUF files of one model. A file that it has not built is the original."""

    suffix = ".gguf"
    precisions: Sequence[str] = (ORIGINAL_FORMAT, *dict.fromkeys(_K_FORMATS + _NARROW_FORMATS))
    latency_unit = "ms a token"
    packages: Sequence[str] = ("gguf", "xllamacpp")
    takes_turns = False  # two large files would not fit in memory together

    def __init__(self, model: Llama, vocabulary: Vocabulary, threads: int) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._threads = threads
        self._head_readers: dict[Path, Callable[[], EncodedTensor]] = {}

    def formats_of(self, name: str) -> Sequence[str]:
        if self._model.shapes[name][1] % SUPER_BLOCK:
            return _NARROW_FORMATS
        return _HEAD_FORMATS if name == self._model.head else _K_FORMATS

    def fused_matrices(self) -> Sequence[Sequence[str]]:
        return ()

    def matrix_bytes(self, name: str, format: str) -> int:
        return stored_bytes(self._model.shapes[name], format)

    def build(self, source: RoundedWeights, plan: PrecisionPlan, path: Path) -> None:
        formats = {name: plan.layers.get(name, plan.default) for name in self._model.matrices}
        write_gguf(path, self._model, self._vocabulary, formats, source)
        self._head_readers[path] = partial(self._read_head, source, formats[self._model.head])

    def open(self, path: Path) -> ScoringSession:
        release_freed_memory()
        read_original_head = partial(self._read_head, lambda _: None, ORIGINAL_FORMAT)
        return ScoringSession(path, self._head_readers.get(path, read_original_head))

    def benchmark(self, paths: Sequence[Path], seconds: float) -> list[float]:
        return [self._ms_per_token(path, tuning.GENERATION_TIMING_FACTOR * seconds) for path in paths]

    def _read_head(self, source: RoundedWeights, format: str) -> EncodedTensor:
        name = self._model.head
        return source(name) or round_to_nearest(self._model.read(name), format)

    def _ms_per_token(self, path: Path, seconds: float) -> float:
        """Return the best of several generations, since a busy moment can only slow one down."""
        release_freed_memory()
        with GgufModel(path, self._threads) as model:

            def tokens_per_second(tokens: int) -> float:
                return model.speed(prompt=tuning.TIMED_PROMPT_TOKENS, tokens=tokens, repeats=1).decoding

            affordable_tokens = seconds * tokens_per_second(tuning.FEWEST_TIMED_TOKENS)
            free_context = self._model.context - tuning.TIMED_PROMPT_TOKENS - tuning.FEWEST_TIMED_TOKENS
            tokens = min(tuning.MOST_TIMED_TOKENS, round(affordable_tokens / tuning.FEWEST_TURNS), free_context)
            tokens = max(tuning.FEWEST_TIMED_TOKENS, tokens)
            generations = max(tuning.FEWEST_TURNS, min(tuning.MOST_GENERATIONS, round(affordable_tokens / tokens)))
            return 1000 / max(tokens_per_second(tokens) for _ in range(generations))
