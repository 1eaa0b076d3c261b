"""Falls back from a fast path that fails to a simpler one. If the mistake is the user's, the last raises it again."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from dam_kernels.refusals import Refused

_log = logging.getLogger("dam_jax.meta")  # the name that users know
_pending: ContextVar[list[str] | None] = ContextVar("pending_fallbacks", default=None)


class FallbackWarning(UserWarning):
    """A fast path could not be traced. A fallback gave the same gradient, but may need more time or memory.

    Python shows each such message once. To get an error instead:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", FallbackWarning)
    """


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Defers the warnings of the attempts inside until a fallback has succeeded, so a user's own error gives none."""
    if _pending.get() is not None:
        yield
        return
    token = _pending.set(failures := list[str]())
    try:
        yield
    finally:
        _pending.reset(token)
    for failure in failures[:1]:
        _warn(failure)


@contextlib.contextmanager
def attempt(what: str, failures: list[str] | None = None) -> Iterator[None]:
    """Suppresses any error except `Refused`. It logs the traceback at level INFO, and adds a line to `failures`."""
    try:
        yield
    except (Refused, FallbackWarning):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        _log.info("%s cannot be traced: %s", what, cause, exc_info=True)
        failure = f"{what} cannot be traced: {cause}"
        if failures is not None:
            failures.append(failure)
        if (pending := _pending.get()) is None:
            _warn(failure)
        else:
            pending.append(failure)


def _warn(failure: str) -> None:
    warnings.warn(f"{failure.rstrip('.')}. A slower fallback gives the same gradient", FallbackWarning, stacklevel=1)
