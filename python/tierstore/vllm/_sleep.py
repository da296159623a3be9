"""vLLM's sleep and wake, for weights that the store holds. vLLM imports this when it first sleeps."""

from __future__ import annotations

from typing import Any

from . import _compat, _loader


class Backend(_compat.get("CuMemBackend")):  # type: ignore[misc]
    """Nothing is copied back from the GPU, and a wake needs no reload at either level."""

    def suspend(self, *how: Any) -> None:
        # vLLM 0.26 gives the level, and later ones what level 2 may discard. What little it has of the weights is kept.
        deeply = bool(how and how[0] and how[0] != 1)
        for placement in _loader.placements:
            placement.sleep("nvme" if deeply else "ram")
        super().suspend()

    def resume(self, tags: list[str] | None = None) -> None:
        if tags is None or "weights" in tags:
            for placement in _loader.placements:
                placement.wake()
        super().resume(tags)
