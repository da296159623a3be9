"""Timing in alternation, and the report."""

from __future__ import annotations

import gc
import statistics
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Comparison:
    """Figures of several contenders, one from each in every round."""

    name: str
    unit: str
    samples: dict[str, list[float]] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)

    def measure(self, contenders: Mapping[str, Callable[[], float]], rounds: int) -> None:
        """Run the contenders in turn, so that all see the same weather."""
        for _ in range(rounds):
            for name, run in contenders.items():
                self.samples.setdefault(name, []).append(run())
        for name, values in self.samples.items():
            print(f"{self.name}: {name}: {statistics.median(values):.2f} {self.unit}", file=sys.stderr, flush=True)

    def summary(self) -> dict[str, Any]:
        figures = {n: {"median": statistics.median(v), "low": min(v), "high": max(v)} for n, v in self.samples.items()}
        return {"name": self.name, "unit": self.unit, "figures": figures, "notes": self.notes}


def timed(work: Callable[[], object]) -> float:
    """Return the seconds until the GPU has finished the work. Dropping its result is not counted."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    del result
    return seconds


def free_memory() -> None:
    for thread in threading.enumerate():  # let a loader finish cleaning up, so that the next does not pay for it
        if thread.name == "tierstore-close":
            thread.join()
    gc.collect()
    torch.cuda.empty_cache()


class Link:
    """The limit of every upload: one large copy from pinned memory."""

    def __init__(self) -> None:
        self._host = torch.ones(1 << 30, dtype=torch.uint8).pin_memory()
        self._device = self._host.cuda()

    def speed(self) -> float:
        """Return GB/s."""
        time.sleep(0.03)  # for what a store fetches ahead
        return self._host.numel() / 1e9 / timed(lambda: self._device.copy_(self._host, non_blocking=True))
