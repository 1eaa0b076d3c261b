"""A fast way that fails gives way to a plainer one. If the mistake is the user's, the plainest raises it again."""

import contextlib
import logging
from collections.abc import Iterator

from dam_kernels.refusals import Refused

_log = logging.getLogger("dam_jax.meta")  # the name that users know


@contextlib.contextmanager
def attempt(what: str, failures: list[str] | None = None) -> Iterator[None]:
    """Swallows any error but a refusal. It is logged at level INFO, and added to `failures` as one line."""
    try:
        yield
    except Refused:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        _log.info("%s cannot be traced: %s", what, cause, exc_info=True)
        if failures is not None:
            failures.append(f"{what} cannot be traced: {cause}")
