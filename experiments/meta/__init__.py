"""Measures the scripts in examples/: where exact meta-gradients pay, and where they do not."""
