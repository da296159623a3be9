"""Loading a checkpoint into tensors on the GPU, from the page cache and from the disk.

Every contender has a worker. This process drives them, and keeps clear of CUDA so that it can fork more.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import pagecache
import torch
from harness import Comparison, Link, Setup, free_memory, say, timed
from loaders import LOADERS, Load, Setting
from worker import Worker, reason

import tierstore

Checksums = dict[str, tuple[str, tuple[int, ...], int]]
_DIRECT_READS = [{"threads": 4, "block": 16 << 20}, {"threads": 16, "block": 4 << 20}]


@dataclass
class Sample:
    speed: float
    checksums: Checksums | None = None
    uploaded: int = 0


def checksum(tensor: torch.Tensor) -> tuple[str, tuple[int, ...], int]:
    """Sum the 64-bit words, each times an odd number of its own, so that a changed or misplaced word shows."""
    data = tensor.reshape(-1).view(torch.uint8)
    words = torch.zeros(-(-len(data) // 8), dtype=torch.int64, device=data.device)
    words.view(torch.uint8)[: len(data)] = data
    words *= torch.arange(1, 2 * len(words) + 1, 2, device=data.device)
    return str(tensor.dtype), tuple(tensor.shape), int(words.sum())


class _Uploads:
    """Counts what stores upload. A loader keeps its store to itself, so each is noted as it opens."""

    def __init__(self) -> None:
        self._stores: list[tierstore.Store] = []
        self._closed = self._counted = 0
        open_store, close_store = tierstore.Store.__init__, tierstore.Store.close

        def opened(store: tierstore.Store, *arguments: Any, **options: Any) -> None:
            open_store(store, *arguments, **options)
            self._stores.append(store)

        def closed(store: tierstore.Store) -> None:
            self._closed += store.stats()["bytes_uploaded"]
            self._stores.remove(store)
            close_store(store)

        tierstore.Store.__init__, tierstore.Store.close = opened, closed

    def since_last_asked(self) -> int:
        before = self._counted
        self._counted = self._closed + sum(store.stats()["bytes_uploaded"] for store in self._stores)
        return self._counted - before


def _loads(setup: Setup, prepare: Callable[..., Load], setting: Setting) -> Iterator[Sample]:
    os.environ.update({name: str(value) for name, value in setting.items() if name.isupper()})
    device = torch.zeros(1, device=setup.device).device  # starts the driver
    uploads = _Uploads()
    load = prepare(setup, **{name: value for name, value in setting.items() if not name.isupper()})
    while True:
        with ExitStack() as teardown:
            seconds, tensors = timed(partial(load, teardown))
        if any(tensor.device != device for tensor in tensors.values()):
            raise RuntimeError(f"a tensor is not on {device}")
        checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
        del tensors
        free_memory()  # so that each load pays for its allocations
        yield Sample(setup.size / 1e9 / seconds, checksums, uploads.since_last_asked())


def _copies(setup: Setup, _: Setting) -> Iterator[Sample]:
    link = Link(setup)
    while True:
        yield Sample(link.speed())


def _direct_reads(setup: Setup, setting: Setting) -> Iterator[Sample]:
    while True:
        yield Sample(setup.size / 1e9 / timed(lambda: pagecache.read(setup.files, direct=True, **setting))[0])


class _Race:
    def __init__(self, setup: Setup, result: Comparison, *, cold: bool) -> None:
        self._setup, self._result, self._cold = setup, result, cold
        self._want: Checksums | None = None

    def enter(self, name: str, samples: Callable[[Setting], Iterator[Sample]], settings: list[Setting]) -> None:
        """Try each setting, and keep the worker of the fastest."""
        best: tuple[float, str, Worker] | None = None
        trials: dict[str, float | str] = {}
        for setting in settings:
            label = ", ".join(f"{key}={value}" for key, value in setting.items()) or "defaults"
            worker = Worker(partial(samples, setting), timeout=30 + self._setup.size / 250e6)
            try:
                # A first load pays for start-up, which would decide a warm trial.
                speed = trials[label] = max(self._sample(name, worker) for _ in range(1 if self._cold else 2))
            except Exception as error:
                trials[label] = reason(error)
                continue
            finally:
                say(f"  trial of {name}, {label}: {trials.get(label)!s:.100}")
            if best is None or speed > best[0]:
                best, loser = (speed, label, worker), best and best[2]
            else:
                loser = worker
            if loser:
                loser.close()
        self._result.note(name, trials=trials)
        if best is None:
            self._result.failed[name] = "; ".join(dict.fromkeys(map(str, trials.values())))
            return
        self._result.note(name, setting=best[1])
        self._result.contenders[name] = partial(self._sample, name, best[2])

    def _sample(self, name: str, worker: Worker) -> float:
        try:
            self._set_page_cache()
            sample: Sample = next(worker)
            if self._cold:
                self._set_page_cache()  # so that a mapping left behind is the fault of its owner
            if sample.checksums is not None:
                self._check(name, sample.checksums)
        except Exception:
            worker.close()
            raise
        if sample.uploaded:
            self._result.note(name, uploaded_share=sample.uploaded / self._setup.size)
        return sample.speed

    def _set_page_cache(self) -> None:
        files = self._setup.files + [path for path in self._setup.cache.rglob("*") if path.is_file()]
        (pagecache.make_cold if self._cold else pagecache.make_warm)(files)

    def _check(self, name: str, got: Checksums) -> None:
        if self._want is None and name == "safetensors":
            self._want = got
        if self._want is None:
            raise RuntimeError("safetensors loaded nothing to check against")
        # transformers adds tied weights, and renames or fuses those of some models.
        names = self._want.keys() & got.keys() if name == "transformers" else self._want.keys() | got.keys()
        if wrong := sorted(n for n in names if got.get(n) != self._want.get(n)):
            raise RuntimeError(f"{len(wrong)} tensors differ from safetensors', such as {wrong[0]}")
        self._result.note(name, tensors_checked=len(names))


def _compare(setup: Setup, result: Comparison, *, cold: bool) -> dict[str, Any]:
    with result.attempt("tierstore, packed"):
        setup.pack()
    race = _Race(setup, result, cold=cold)
    if cold:
        race.enter("the disk", partial(_direct_reads, setup), _DIRECT_READS)
    else:
        race.enter("the link", partial(_copies, setup), [{}])
    for name, (prepare, warm_settings, cold_settings) in LOADERS.items():
        if name not in result.failed:
            race.enter(name, partial(_loads, setup, prepare), cold_settings if cold else warm_settings)
    result.measure(setup.rounds)
    with result.attempt("tierstore, packed"):
        if setup.on_gpu and result.details.get("tierstore, packed", {}).get("uploaded_share", 0) > 0.95:
            raise RuntimeError("the weights moved raw")
    return result.summary()


def warm(setup: Setup) -> Iterator[dict[str, Any]]:
    yield _compare(setup, Comparison("warm", "Loading from the page cache", "GB/s"), cold=False)


def cold(setup: Setup) -> Iterator[dict[str, Any]]:
    yield _compare(setup, Comparison("cold", "Loading from the disk", "GB/s"), cold=True)
