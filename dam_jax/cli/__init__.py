"""The `dam` command. This module imports almost nothing, so that Ctrl-C is handled from the start."""

import io
import logging
import os
import signal
import sys
import warnings
from types import FrameType

__all__ = ["main"]

_INTERRUPTED = 128 + signal.SIGINT


def run(arguments: list[str]) -> int:
    """Runs one command and returns its exit status: 2 after a user's mistake, with one line that names it."""
    from dam_jax.cli import commands

    return commands.run(arguments)


def main() -> None:
    log = logging.getLogger("dam_jax")
    log.setLevel(logging.INFO)
    log.propagate = False
    log.handlers = [logging.StreamHandler()]
    # Orbax and huggingface_hub log a traceback for every retry. The final failure is raised, and reported once.
    logging.getLogger("absl").addFilter(lambda record: False)
    os.environ.setdefault("HF_HUB_VERBOSITY", "critical")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal's encoding may lack a letter of the user's text
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.unraisablehook = _on_an_unraisable_error
    status = _unless_interrupted(sys.argv[1:])
    logging.disable()
    warnings.simplefilter("ignore")
    sys.exit(status)


def _unless_interrupted(arguments: list[str]) -> int:
    """An interrupted import may raise any exception, so a flag records whether the cause was Ctrl-C."""
    was_interrupted = False

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # background jobs ignore SIGINT
        signal.signal(signal.SIGINT, interrupt)
    try:
        return run(arguments)
    except BaseException:
        if was_interrupted:
            return _INTERRUPTED
        raise


def _on_an_unraisable_error(error: "sys.UnraisableHookArgs") -> None:
    if isinstance(error.exc_value, KeyboardInterrupt):  # Ctrl-C came during a finaliser, where Python ignores it
        os._exit(_INTERRUPTED)
    # When a checkpoint cannot be written, TensorStore's other writes report to an event loop that Orbax has closed.
    if str(error.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(error)
