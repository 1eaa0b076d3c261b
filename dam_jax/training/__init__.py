"""The one training loop, the run folder, and the machine that they run on."""

__all__: list[str] = []
