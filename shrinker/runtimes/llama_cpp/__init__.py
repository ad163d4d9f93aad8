"""GGUF files, and llama.cpp on the CPU."""
