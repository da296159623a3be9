"""Timing in alternation."""

from __future__ import annotations

import gc
import os
import statistics
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from worker import WorkerError, reason

SLOW_SECONDS, SLOW_ROUNDS = 1.3, 3


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def tierctl(*arguments: object) -> list[str]:
    return [os.environ.get("TIERCTL", "tierctl"), *map(str, arguments)]


def run_tierctl(*arguments: object) -> str:
    done = subprocess.run(tierctl(*arguments), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"tierctl {arguments[0]}: {done.stderr.strip()[-250:]}")
    return done.stdout


@dataclass(frozen=True)
class Setup:
    """What every part is given."""

    folder: Path
    scratch: Path
    device: str
    rounds: int
    quick: bool
    mixture: Path  # which may have yet to be written

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def files(self) -> list[Path]:
        return sorted(self.folder.glob("*.safetensors"))

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def cache(self) -> Path:
        return self.scratch / "cache"

    def pack(self) -> None:
        """Pack the checkpoint into the cache folder, unless an earlier part has."""
        run_tierctl("pack", self.folder, "--cache-dir", self.cache, "--cache-size", self.size * 2 + (1 << 30))

    def store_options(self, budget: int) -> dict[str, Any]:
        """Return the options of a store whose top tier has the budget."""
        return {"device": self.device, "vram" if self.on_gpu else "ram": budget}

    def vram_options(self, budget: int) -> dict[str, Any]:
        """Return the options of a store that has VRAM, which a dry run simulates."""
        return {"device": self.device if self.on_gpu else "sim", "vram": budget}

    def tokens(self, count: int) -> int:
        return min(count, 2) if self.quick else count


@dataclass
class Comparison:
    """Figures of several contenders, and why any has none."""

    key: str
    title: str
    unit: str
    samples: dict[str, list[float]] = field(default_factory=dict)
    details: dict[str, dict[str, Any]] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    contenders: dict[str, Callable[[], float]] = field(default_factory=dict)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Record an error as the contender's failure, which voids its figures."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, WorkerError):
                traceback.print_exc()
            self.failed.setdefault(name, reason(error))
            self.contenders.pop(name, None)
            self.samples.pop(name, None)

    def note(self, name: str, **details: Any) -> None:
        self.details.setdefault(name, {}).update(details)

    def measure(self, rounds: int) -> None:
        """Run the contenders in turn, so that all see the same weather. Slow ones sit out the later rounds."""
        seconds: dict[str, list[float]] = {}
        for done in range(rounds):
            for name, run in list(self.contenders.items()):
                if done >= SLOW_ROUNDS and min(seconds[name]) > SLOW_SECONDS:
                    continue
                with self.attempt(name):
                    began = time.perf_counter()
                    self.samples.setdefault(name, []).append(run())
                    seconds.setdefault(name, []).append(time.perf_counter() - began)

    def summary(self) -> dict[str, Any]:
        figures = {
            name: {"median": statistics.median(values), "low": min(values), "high": max(values), "samples": values}
            for name, values in self.samples.items()
        }
        described = {"key": self.key, "title": self.title, "unit": self.unit}
        return described | {"figures": figures, "details": self.details, "failed": self.failed}


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Return the seconds until the GPU has finished the work, and its result."""
    synchronize()
    began = time.perf_counter()
    result = work()
    synchronize()
    return time.perf_counter() - began, result


def free_memory() -> None:
    for thread in threading.enumerate():  # let a loader finish cleaning up, so that the next does not pay for it
        if thread.name == "tierstore-close":
            thread.join()
    gc.collect()
    torch.cuda.empty_cache()


class Link:
    """The limit of every upload: one large copy from pinned memory."""

    def __init__(self, setup: Setup) -> None:
        self._host = torch.ones(min(setup.size, 1 << 30), dtype=torch.uint8, pin_memory=setup.on_gpu)
        self._device = self._host.to(setup.device, copy=True)

    def speed(self) -> float:
        """Return GB/s."""
        if self._device.is_cuda:
            time.sleep(0.03)  # for what a store fetches ahead
        return self._host.numel() / 1e9 / timed(lambda: self._device.copy_(self._host, non_blocking=True))[0]
