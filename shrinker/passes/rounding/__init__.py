"""Rounding a language model's weights with calibration text, by AWQ and GPTQ."""
