"""The meta-gradient benchmark. See `python -m experiments.speed --help`."""
