"""Reads and writes the hub's files: configurations, tensors and tokenizers."""
