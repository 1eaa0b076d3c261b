"""Scripts behind every figure in the docs. Run each from the repository root as `python -m experiments.NAME`."""
