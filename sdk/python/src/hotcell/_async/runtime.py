"""What waits or blocks. Its twin is `_sync/runtime.py`."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

from anyio import CancelScope, sleep, to_thread

__all__ = ["call_blocking", "iterate_blocking", "shielded", "sleep"]

T = TypeVar("T")


def shielded() -> AbstractContextManager[object]:
    """Lets a clean-up wait, even inside a scope that is cancelled."""
    return CancelScope(shield=True)


async def call_blocking(function: Callable[[], T]) -> T:
    return await to_thread.run_sync(function)


async def iterate_blocking(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    while (chunk := await call_blocking(lambda: next(chunks, None))) is not None:
        yield chunk
