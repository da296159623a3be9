"""The `tierstore` attribute of a module or a pipeline whose weights are streamed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from ... import Model, Store, UnsupportedError
from .guards import Override
from .streamer import Streamer


class Handle(Override):
    """A module's place in its store, or that of all a pipeline's modules. As a context manager, it closes on exit."""

    def __init__(self, store: Store, streamers: Sequence[Streamer], owns_store: bool) -> None:
        self._store, self._streamers, self._owns_store = store, streamers, owns_store

    @property
    def store(self) -> Store:
        return self._store

    @property
    def model(self) -> Model:
        """The weights as the store has them. Do not keep it: loading again replaces it."""
        if len(self._streamers) != 1:
            raise UnsupportedError("a pipeline has several models: ask a component, as in pipe.vae.tierstore.model")
        return self._streamers[0].lender.model

    def stats(self) -> dict[str, Any]:
        """Return the figures of the whole store."""
        return self.store.stats()

    def sleep(self, to: Literal["ram", "nvme"] = "ram") -> None:
        """Move the weights down to "ram" or "nvme", once any call in progress has ended."""
        for streamer in self._streamers:
            streamer.alone(streamer.sleep, to)

    def wake(self) -> None:
        """Bring back as much as fits, ahead of the next call."""
        room = self.store._top_budget() if len(self._streamers) > 1 else 0
        for number, streamer in enumerate(self._streamers):
            if (room := room - streamer.nbytes) < 0 and number:  # it would push out those that run before it
                break
            streamer.alone(streamer.wake)

    def close(self) -> None:
        """Free the weights, and the store too if it was opened for them alone."""
        for streamer in self._streamers:
            streamer.alone(streamer.close)
            streamer.alone(streamer.lender.close)
        if self._owns_store:
            self.store.close()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        """Close, at once or when the last view that was kept from a call has gone."""
        for streamer in self._streamers:
            streamer.alone(streamer.close)
            streamer.alone(streamer.lender.abandon)
        if self._owns_store:
            self.store.__exit__()
