"""GGUF files as models of `transformers`."""
