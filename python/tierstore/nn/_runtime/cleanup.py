"""Cleaning up in spite of Ctrl-C."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def ensure(work: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Do the work and then the cleanup, which must bear being cut short and run again.

    Ctrl-C can strike in a `finally` block or an `__exit__` as anywhere else, so neither is enough.
    """
    try:
        try:
            return work()
        finally:
            cleanup()
    except BaseException:
        cleanup()
        raise
