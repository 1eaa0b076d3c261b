"""The demo and the benchmark."""

__all__: list[str] = []
