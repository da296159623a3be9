"""The `tierstore` attribute of a module whose weights are streamed."""

from __future__ import annotations

from typing import Any, Literal

from ... import Model, Store
from .guards import Override
from .lender import Lender
from .streamer import Streamer


class Handle(Override):
    """A module's place in its store. As a context manager, it closes on exit."""

    def __init__(self, lender: Lender, streamer: Streamer, owns_store: bool) -> None:
        self._lender, self._streamer, self._owns_store = lender, streamer, owns_store

    @property
    def store(self) -> Store:
        return self._lender.store

    @property
    def model(self) -> Model:
        """The weights as the store has them. Do not keep it: loading again replaces it."""
        return self._lender.model

    def stats(self) -> dict[str, Any]:
        """Return the figures of the whole store."""
        return self.store.stats()

    def sleep(self, to: Literal["ram", "nvme"] = "ram") -> None:
        """Move the weights down to "ram" or "nvme", once any call in progress has ended."""
        self._lender.scoped(self._streamer.sleep, to)

    def wake(self) -> None:
        """Bring back as much as fits, ahead of the next call."""
        self._lender.scoped(self._streamer.wake)

    def close(self) -> None:
        """Free the weights, and the store too if it was opened for this module alone."""
        self._lender.scoped(self._streamer.close)
        self._lender.scoped(self._lender.close)
        if self._owns_store:
            self.store.close()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        """Close, at once or when the last view that was kept from a call has gone."""
        self._lender.scoped(self._streamer.close)
        self._lender.scoped(self._lender.abandon)
        if self._owns_store:
            self.store.__exit__()
