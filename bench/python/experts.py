"""Decoding a mixture. Its random weights route unlike trained ones, so the hit rate says nothing of a real model's."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from decoder import Decoder, accelerate_model, check, plain_model
from harness import Comparison, Setup
from models import write_mixture

import tierstore


def compare(setup: Setup) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir=setup.scratch) as folder:
        write_mixture(Path(folder), setup.device, small=setup.quick)
        yield _decode(replace(setup, folder=Path(folder)))


def _decode(setup: Setup) -> dict[str, Any]:
    info = tierstore.inspect(setup.folder)
    experts = [group.nbytes for group in info.groups if group.expert]
    budget = info.nbytes - sum(experts) * 3 // 4
    title = f"Decoding a {info.nbytes / 1e9:.1f} GB mixture with a quarter of its experts in VRAM"
    result, decoders = Comparison("experts", title, "tokens/s"), {}
    with result.attempt(name := "accelerate, CPU"):
        decoders[name] = Decoder(setup, accelerate_model(setup, budget, disk=False), tokens=1, warm_up=0)
        result.contenders[name] = decoders[name].speed
    model = tierstore.from_pretrained(setup.folder, **setup.store_options(budget))
    with model.tierstore:
        decoders["tierstore"] = Decoder(setup, model, tokens=20, warm_up=60)
        result.contenders["tierstore"] = decoders["tierstore"].streaming_speed
        result.measure(setup.rounds)
    chosen = model.config.num_hidden_layers * model.config.num_experts_per_tok * experts[0]
    result.note("tierstore", chosen_bytes_a_token=chosen, vram_bytes=budget)
    check(result, decoders, Decoder(setup, plain_model(setup), tokens=1, warm_up=0), tolerance=0.1)
    return result.summary()
