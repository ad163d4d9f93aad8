"""Language models from transformers, and their text."""
