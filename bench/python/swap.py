"""Four models through room for one: the time from a request for the next model to its first logits."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import pagecache
import torch
from decoder import PROMPT, plain_model
from harness import Comparison, Setup, timed

import tierstore

MODELS = 4


@torch.inference_mode()
def _logits(setup: Setup, model: Any) -> torch.Tensor:
    return model(torch.tensor(PROMPT, device=setup.device)).logits.cpu()


def _pinned(setup: Setup, model: Any) -> Callable[[], torch.Tensor]:
    """One pinned copy stands for all four, since each request moves all of it anew. Nothing is copied back."""
    hosts = [
        (p, torch.empty(p.shape, dtype=p.dtype, pin_memory=setup.on_gpu).copy_(p.data)) for p in model.parameters()
    ]

    def request() -> torch.Tensor:
        for parameter, _ in hosts:
            parameter.data = parameter.new_empty(0)
        for parameter, host in hosts:
            parameter.data = host.to(setup.device, non_blocking=True, copy=True)
        return _logits(setup, model)

    return request


def _copy(setup: Setup, folder: Path) -> Path:
    """A link would be the same file to a store, which could then share its bytes."""
    folder.mkdir()
    for file in [*setup.files, *setup.folder.glob("*.json")]:
        shutil.copyfile(file, folder / file.name)
    return folder


def _swap(setup: Setup, folders: list[Path]) -> dict[str, Any]:
    result = Comparison("swap", "The first logits of the next of four models, with room for one", "ms")
    plain = plain_model(setup)
    want = _logits(setup, plain)

    def mean_time(requests: list[Callable[[], torch.Tensor]]) -> float:
        seconds, answers = timed(lambda: [request() for request in requests])
        if not all(torch.equal(answer, want) for answer in answers):
            raise RuntimeError("the logits differ from plain transformers'")
        return 1e3 * seconds / len(requests)

    result.contenders["from_pretrained"] = partial(mean_time, [lambda: _logits(setup, plain_model(setup))])
    with result.attempt(name := "pinned copies, .to()"):
        result.contenders[name] = partial(mean_time, [_pinned(setup, plain)] * MODELS)
        result.contenders[name]()

    budget = setup.size * 21 // 20 + (16 << 20 if setup.on_gpu else 0)  # blocks are rounded up
    with tierstore.Store(**{"ram": budget * (MODELS + 1)} | setup.store_options(budget)) as store:

        def cycle() -> float:
            before = store.stats()["bytes_uploaded"]
            milliseconds = mean_time(requests)
            share = (store.stats()["bytes_uploaded"] - before) / MODELS / setup.size
            result.note("tierstore", uploaded_share=share, vram_bytes=budget)
            return milliseconds

        with result.attempt("tierstore"):
            requests = [partial(_logits, setup, tierstore.from_pretrained(folder, store=store)) for folder in folders]
            for _ in range(setup.tokens(3)):  # until the RAM tier has them all
                cycle()
            result.contenders["tierstore"] = cycle
        result.measure(setup.rounds)
    return result.summary()


def compare(setup: Setup) -> Iterator[dict[str, Any]]:
    pagecache.make_warm(setup.files)
    with tempfile.TemporaryDirectory(dir=setup.scratch) as root, ThreadPoolExecutor() as pool:
        copies = pool.map(partial(_copy, setup), [Path(root, f"copy-{i}") for i in range(1, MODELS)])
        yield _swap(setup, [setup.folder, *copies])
