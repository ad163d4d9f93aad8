"""Language models: loading one, scoring it, letting it write, and storing it packed or as GGUF."""

from course_utils.language.evaluation import Evaluator, Scores, continue_text, perplexity, window_losses
from course_utils.language.model import load_language_model
from course_utils.language.packed import load_packed, save_packed
from shrinker.loading.language.text import load_text
from shrinker.runtimes.llama_cpp.export import save_gguf
from shrinker.runtimes.llama_cpp.session import GgufModel

__all__ = [
    "Evaluator",
    "GgufModel",
    "Scores",
    "continue_text",
    "load_language_model",
    "load_packed",
    "load_text",
    "perplexity",
    "save_gguf",
    "save_packed",
    "window_losses",
]
