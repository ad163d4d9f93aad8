"""The strategy for language models: one calibrated rounding, and then a number format for each matrix."""
