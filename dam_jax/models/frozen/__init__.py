"""Batched inference with a frozen model over whole texts."""
