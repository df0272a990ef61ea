"""Waiting for a server that has stopped answering."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kqn_dist.core.errors import KqnError

_log = logging.getLogger(__name__)
_waiting = ContextVar("waiting", default=True)


class OutageError(KqnError):
    """A server did not answer in time. The same command may well succeed later."""


def outage_seconds() -> float:
    """How long to wait for an object store or MLflow server that has stopped answering."""
    return float(os.environ.get("KQN_DIST_OUTAGE_SECONDS", "600"))


@contextmanager
def without_waiting() -> Iterator[None]:
    """In this block and thread, each action is tried once. For work that may be left undone."""
    token = _waiting.set(False)
    try:
        yield
    finally:
        _waiting.reset(token)


def with_retries[T](
    action: Callable[[], T],
    is_outage: Callable[[BaseException], bool],
    server: str,
    seconds: float | None = None,
) -> T:
    """Run `action`, which must be safe to repeat, until `server` answers.

    Errors that are no outage pass through. After `seconds`, by default `outage_seconds`, an outage
    raises `OutageError`.
    """
    import tenacity  # training on local files needs only the numerical libraries

    def report(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome is not None:
            _log.warning("Waiting up to %.0f s for %s: %s", limit, server, state.outcome.exception())

    limit = 0 if not _waiting.get() else outage_seconds() if seconds is None else seconds
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_outage),
        stop=tenacity.stop_after_delay(limit),
        wait=tenacity.wait_random_exponential(multiplier=0.5, max=4),
        before_sleep=report,
    )
    try:
        return retrying(action)
    except tenacity.RetryError as error:
        cause = error.last_attempt.exception()
        raise OutageError(f"{server} does not answer: {str(cause).strip()[:300].rstrip('.')}.") from cause
