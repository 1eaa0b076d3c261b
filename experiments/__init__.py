"""Scripts behind BENCHMARKS.md. Run each from the repository root as `python -m experiments.NAME`."""
