"""What waits or blocks. Its twin is `_async/runtime.py`."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext as shielded
from time import sleep
from typing import TypeVar

__all__ = ["call_blocking", "iterate_blocking", "shielded", "sleep"]

T = TypeVar("T")


def call_blocking(function: Callable[[], T]) -> T:
    return function()


def iterate_blocking(chunks: Iterator[bytes]) -> Iterator[bytes]:
    return chunks
