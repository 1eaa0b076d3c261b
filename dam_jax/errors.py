"""The failures that a command reports in one line, without a traceback."""

__all__ = ["Diverged", "InputError"]


class InputError(ValueError):
    """A mistake in the arguments, the settings or the files. The command line exits with 2."""


class Diverged(FloatingPointError):
    """Training met a loss or gradient that is not finite. The command line exits with 1."""
