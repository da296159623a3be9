"""Decoding a dense model in CUDA graphs, all in VRAM and through a schedule."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import pagecache
import torch
from decoder import PROMPT, Decoder, GraphDecoder, check, plain_model
from harness import Comparison, Link, Setup, free_memory, timed
from tables import LIMIT, PACKED, RAW, RESIDENT

import tierstore


def _scheduled(setup: Setup, percent: int, plain: Decoder, link: Link) -> dict[str, Any]:
    budget = setup.size * percent // 100
    result = Comparison(f"graphs-{percent}", f"Decoding in a graph, with {percent}% of the model in VRAM", "tokens/s")
    result.contenders[LIMIT] = lambda: link.speed() * 1e9 / (setup.size - budget)
    result.note(LIMIT, uploaded_bytes_a_token=setup.size - budget, vram_bytes=budget)
    result.contenders[RESIDENT] = plain.speed
    decoders: dict[str, Decoder] = {}
    with ExitStack() as stores:
        for name, pack in ((RAW, False), (PACKED, True)):
            with result.attempt(name):
                model = tierstore.from_pretrained(setup.folder, pack=pack, graphs=True, **setup.vram_options(budget))
                stores.enter_context(model.tierstore)
                decoders[name] = GraphDecoder(setup, model, tokens=8, warm_up=2)
                result.contenders[name] = decoders[name].streaming_speed
        result.measure(setup.rounds)
        check(result, decoders, plain)
    return result.summary()


def _making(setup: Setup) -> dict[str, Any]:
    """Each round opens a store, so the schedule's pinned memory is new every time."""
    result = Comparison("making", "From the page cache to weights in place", "ms")

    def fill(share: float, pack: bool, scheduled: bool) -> float:
        with tierstore.Store(pack=pack, **setup.vram_options(int(setup.size * share))) as store:
            model = store.load(setup.folder)
            matrices = [tierstore.Group(name, [name]) for name in model.info.tensors]
            seconds, made = timed((lambda: model.schedule(groups=matrices)) if scheduled else model.pin)
            if made:
                made.close()
        return 1e3 * seconds

    result.contenders = {
        "a plain load of all of it": lambda: fill(1.25, pack=False, scheduled=False),
        "tierstore, a schedule with half in VRAM": lambda: fill(0.5, pack=False, scheduled=True),
        "tierstore, the same packed": lambda: fill(0.5, pack=True, scheduled=True),
    }
    result.measure(setup.rounds)
    return result.summary()


def compare(setup: Setup) -> Iterator[dict[str, Any]]:
    pagecache.make_warm(setup.files)
    setup.pack()
    yield _making(setup)
    plain, link = GraphDecoder(setup, plain_model(setup), tokens=8, warm_up=2), Link(setup)
    for percent in (50,) if setup.quick else (25, 50, 75):
        yield _scheduled(setup, percent, plain, link)
        free_memory()


def compiled(setup: Setup) -> Iterator[dict[str, Any]]:
    """transformers' best is a static cache, with which it compiles its steps and replays them as graphs."""
    result = Comparison("compiled", "`generate()` with graphs, all resident", "tokens/s")
    prompt, count = torch.tensor(PROMPT, device=setup.device), setup.tokens(64)
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    options |= {"attention_mask": torch.ones_like(prompt), "cache_implementation": "static"}
    ours = tierstore.from_pretrained(setup.folder, graphs=True, **setup.vram_options(setup.size * 5 // 4))
    with ours.tierstore:
        sequences = []
        for name, model in (("transformers", plain_model(setup)), (RAW, ours)):
            sequences += [model.generate(prompt, **options).tolist() for _ in range(2)]
            result.contenders[name] = lambda model=model: count / timed(lambda: model.generate(prompt, **options))[0]
        result.measure(setup.rounds)
    with result.attempt(RAW):
        if sequences[1] != sequences[3]:
            raise RuntimeError("the tokens differ from plain transformers'")
    yield result.summary()
