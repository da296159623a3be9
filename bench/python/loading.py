"""Loading a checkpoint from the page cache into tensors on the GPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from harness import Comparison, Link, free_memory, timed

import tierstore

Loader = Callable[[str], dict[str, torch.Tensor]]


def compare(folder: Path, rounds: int) -> list[Comparison]:
    files = sorted(folder.glob("*.safetensors"))
    size = sum(file.stat().st_size for file in files)
    loaders: dict[str, Loader] = {
        "safetensors": partial(safetensors.torch.load_file, device="cuda"),
        "tierstore": partial(tierstore.load_file, device="cuda"),
    }

    def load(loader: Loader) -> dict[str, torch.Tensor]:
        return {name: tensor for file in files for name, tensor in loader(str(file)).items()}

    def speed(loader: Loader) -> float:
        free_memory()  # so that each pays for its allocations
        return size / 1e9 / timed(lambda: load(loader))

    _check(*(load(loader) for loader in loaders.values()))  # this also fills the page cache
    result = Comparison("warm load", "GB/s")
    result.measure({"link": Link().speed} | {n: partial(speed, loader) for n, loader in loaders.items()}, rounds)
    return [result]


def _check(want: dict[str, torch.Tensor], *others: dict[str, torch.Tensor]) -> None:
    for got in others:
        if got.keys() != want.keys() or not all(torch.equal(got[name], want[name]) for name in want):
            raise SystemExit("the loaders disagree")
