"""Decides whether a failed request is sent again."""

import time

from .errors import ApiError, HotcellError, NoResponse

RETRY_DELAY = 0.25
STABLE_STREAM_SECONDS = 2
"""A stream that lasts this long counts as recovered, so a later loss restarts the timeout."""


class Retries:
    """The time that is left for one request or stream. It starts at the first failure."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadline: float | None = None

    def has_time(self) -> bool:
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + self._timeout
        return now < self._deadline

    def reset(self) -> None:
        self._deadline = None


def may_retry(error: HotcellError, *, idempotent: bool, daemon_was_seen: bool) -> bool:
    if isinstance(error, NoResponse):
        # A daemon that has never answered is not restarting: the address is probably wrong.
        return idempotent if error.was_sent else daemon_was_seen
    if isinstance(error, ApiError):
        return error.code == "rate_limited" or (idempotent and error.code == "unavailable")
    return False
