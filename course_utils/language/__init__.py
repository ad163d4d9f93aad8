"""Language models: loading one, scoring it, letting it write, and storing it packed."""

from course_utils.language.evaluation import continue_text, perplexity, window_losses
from course_utils.language.model import load_language_model
from course_utils.language.packed import load_packed, save_packed
from course_utils.language.text import load_text

__all__ = [
    "continue_text",
    "load_language_model",
    "load_packed",
    "load_text",
    "perplexity",
    "save_packed",
    "window_losses",
]
