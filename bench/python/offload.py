"""Decoding a dense model, all in VRAM and with a part of it there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from typing import Any

import pagecache
import torch
from decoder import Decoder, accelerate_model, check, plain_model
from harness import Comparison, Link, Setup, free_memory, synchronize
from overlap import Overlap, pin_layers
from tables import LIMIT

import tierstore


def _resident(setup: Setup, plain: Decoder) -> Iterator[dict[str, Any]]:
    model = tierstore.from_pretrained(setup.folder, **setup.store_options(setup.size * 5 // 4 + (64 << 20)))
    with model.tierstore:
        decoders = {"transformers": plain, "tierstore": Decoder(setup, model, tokens=40, warm_up=8)}
        for key, title, speed in (
            ("forward", "A loop of forward calls, all resident", "speed"),
            ("generate", "`generate()`, all resident", "generate_speed"),
        ):
            result = Comparison(key, title, "tokens/s")
            result.contenders = {name: getattr(decoder, speed) for name, decoder in decoders.items()}
            result.measure(setup.rounds)
            check(result, {"tierstore": decoders["tierstore"]}, plain)
            yield result.summary()


def _offloaded(
    setup: Setup, percent: int, plain: Decoder, link: Link, pinned: Callable[[], list[torch.Tensor]]
) -> dict[str, Any]:
    budget = setup.size * percent // 100
    result = Comparison(f"offload-{percent}", f"Decoding with {percent}% of the model in VRAM", "tokens/s")
    result.contenders[LIMIT] = lambda: link.speed() * 1e9 / (setup.size - budget)
    result.note(LIMIT, uploaded_bytes_a_token=setup.size - budget, vram_bytes=budget)
    decoders: dict[str, Decoder] = {}
    for name, disk in (("accelerate, CPU", False), ("accelerate, disk", True)):
        with result.attempt(name):
            decoders[name] = Decoder(setup, accelerate_model(setup, budget, disk=disk), tokens=1, warm_up=0)
            result.contenders[name] = decoders[name].speed
    with result.attempt(name := "hand-written overlap"):
        overlap = Overlap(plain.model, pinned(), budget)
        decoders[name] = Decoder(setup, overlap.model, tokens=8, warm_up=1)
        result.contenders[name] = decoders[name].speed
        result.note(name, uploaded_bytes_a_token=overlap.uploaded_a_token, vram_bytes=overlap.vram)
    with ExitStack() as stores:
        for name, pack in (("tierstore", False), ("tierstore, packed", True)):
            with result.attempt(name):
                if pack:
                    setup.pack()
                model = tierstore.from_pretrained(setup.folder, pack=pack, **setup.store_options(budget))
                stores.enter_context(model.tierstore)
                if pack:
                    model.tierstore.model.pack()  # waits for the decoder
                decoders[name] = Decoder(setup, model, tokens=8, warm_up=4)
                result.contenders[name] = decoders[name].streaming_speed
        result.measure(setup.rounds)
        check(result, decoders, plain)
    synchronize()  # the overlap's last copies, before their slots are freed
    return result.summary()


def compare(setup: Setup) -> Iterator[dict[str, Any]]:
    pagecache.make_warm(setup.files)
    plain, link = Decoder(setup, plain_model(setup), tokens=40, warm_up=8), Link(setup)
    yield from _resident(setup, plain)
    pinned = cache(lambda: pin_layers(plain.model))
    for percent in (50,) if setup.quick else (25, 50, 75):
        yield _offloaded(setup, percent, plain, link, pinned)
        free_memory()
