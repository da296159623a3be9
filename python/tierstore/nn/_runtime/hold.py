"""What keeps some weights in place for a call: a lease, or a turn of a schedule."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from ... import ClosedError, Lease, Model
from .swap import Swap
from .weight import Weight, starts


class Hold(ABC):
    swap: Swap | None = None  # while the modules have its loans

    @abstractmethod
    def addresses(self) -> Iterable[tuple[Weight, int]]:
        """Say where each of its weights lies."""

    @abstractmethod
    def end(self) -> None:
        """Let go. This may be called again."""

    @abstractmethod
    def keeper(self) -> object:
        """Return what keeps the memory mapped for as long as it lives."""

    def mend(self) -> bool:
        """Hear that the memory was written to. Return whether that is seen to, or the model must be loaded again."""
        return False


class LeaseHold(Hold):
    """A lease, and what it takes to get it again."""

    def __init__(self, groups: Sequence[str], lease: Lease, model: Model, members: Mapping[str, list[Weight]]) -> None:
        self.groups, self.lease, self.model, self._members = groups, lease, model, members

    def addresses(self) -> Iterable[tuple[Weight, int]]:
        weights = [weight for group in self.groups for weight in self._members[group]]
        return zip(weights, starts(self.lease.addresses(), [len(w.parts()) for w in weights]), strict=True)

    def end(self) -> None:
        self.lease.release()

    def keeper(self) -> object:
        with contextlib.suppress(ClosedError):  # the call failed while it had let go to wait for room
            return self.lease._share(self.lease._stream)
        return None
