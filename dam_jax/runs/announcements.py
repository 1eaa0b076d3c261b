"""Lets the command line name the devices when a run starts to use them."""

from collections.abc import Callable

# Callbacks for when work starts on the devices. The command line adds one; the library itself prints nothing.
ANNOUNCERS: set[Callable[[], None]] = set()


def announce() -> None:
    """Call this after the input has been validated, so that an input error is still the only line printed."""
    for announcer in ANNOUNCERS:
        announcer()
