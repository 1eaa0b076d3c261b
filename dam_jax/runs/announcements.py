"""Lets the command line name the devices when a run starts to use them."""

from collections.abc import Callable

# What to call when work starts on the devices. The command line adds one; the library itself probes and prints nothing.
ANNOUNCERS: set[Callable[[], None]] = set()


def announce() -> None:
    """Work calls this once its input has been checked, so that a mistake still gets a single line."""
    for announcer in ANNOUNCERS:
        announcer()
