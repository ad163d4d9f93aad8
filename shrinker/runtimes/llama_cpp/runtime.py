"""llama.cpp on this machine's CPU, as a runtime of the search."""

from collections.abc import Callable, Sequence
from pathlib import Path

from shrinker import tuning
from shrinker.core.allocator import release_freed_memory
from shrinker.layers.grids import Stored
from shrinker.loading.language.parts import Llama
from shrinker.passes.rounding.store import FORMATS
from shrinker.runtimes.base import PrecisionPlan
from shrinker.runtimes.llama_cpp.file import write
from shrinker.runtimes.llama_cpp.session import GgufModel
from shrinker.runtimes.llama_cpp.vocabulary import Vocabulary

RoundedWeights = Callable[[str], Stored | None]
"""Returns a weight by its name, or None to have it rounded to the nearest level."""

ORIGINAL_FORMAT = "F16"


class LlamaCppRuntime:
    suffix = ".gguf"
    precisions: Sequence[str] = (ORIGINAL_FORMAT, *FORMATS)
    latency_unit = "ms a token"
    packages: Sequence[str] = ("gguf", "xllamacpp")
    takes_turns = False  # two large files would not fit in memory together

    def __init__(self, model: Llama, vocabulary: Vocabulary, threads: int) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._threads = threads

    def build(self, source: RoundedWeights, plan: PrecisionPlan, path: Path) -> None:
        formats = {name: plan.layers.get(name, plan.default) for name in self._model.matrices}
        write(path, self._model, self._vocabulary, formats, source)

    def open(self, path: Path) -> GgufModel:
        release_freed_memory()
        return GgufModel(path)

    def benchmark(self, paths: Sequence[Path], seconds: float) -> list[float]:
        return [self._ms_per_token(path, tuning.GENERATION_TIMING_FACTOR * seconds) for path in paths]

    def _ms_per_token(self, path: Path, seconds: float) -> float:
        """Return the best of several generations, since a busy moment can only slow one down."""
        release_freed_memory()
        with GgufModel(path, self._threads) as model:

            def tokens_per_second(tokens: int) -> float:
                return model.speed(tuning.TIMED_PROMPT_TOKENS, tokens, repeats=1).decoding

            affordable = seconds * tokens_per_second(tuning.FEWEST_TIMED_TOKENS)
            room = self._model.context - tuning.TIMED_PROMPT_TOKENS - tuning.FEWEST_TIMED_TOKENS
            tokens = min(tuning.MOST_TIMED_TOKENS, round(affordable / tuning.FEWEST_TURNS), room)
            tokens = max(tuning.FEWEST_TIMED_TOKENS, tokens)
            generations = max(tuning.FEWEST_TURNS, min(tuning.MOST_GENERATIONS, round(affordable / tokens)))
            return 1000 / max(tokens_per_second(tokens) for _ in range(generations))
