"""Libraries' notices that say nothing to a learner. Each is hidden by its text, and nothing else is."""

import logging
import warnings

_WARNINGS = (
    r".*torch\.jit\.(script|trace|script_method)\w*` is (deprecated|not supported)",
    r"Accessing the 'model_fields' attribute on the instance is deprecated",
    r".*isinstance\(treespec, LeafSpec\)",
    r"IProgress not found",  # transformers, which Model Optimizer imports, falls back on text bars
)
_LOG_LINES = {"torch.utils.cpp_extension": "No CUDA runtime is found"}


def _is_news(record: logging.LogRecord) -> bool:
    return _LOG_LINES[record.name] not in record.getMessage()


def hide_known_notices() -> None:
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message=message)
    for name in _LOG_LINES:
        logging.getLogger(name).addFilter(_is_news)
