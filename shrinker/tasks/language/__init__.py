"""Causal language models of the Llama family."""
