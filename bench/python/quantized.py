"""Decoding the model in four bits, through transformers and bitsandbytes."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from decoder import Decoder, GraphDecoder, check, plain_model
from harness import Comparison, Link, Setup, free_memory
from tables import LIMIT, RAW, RESIDENT

import tierstore


def _decoding(setup: Setup, folder: Path, graphs: bool) -> dict[str, Any]:
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    budget, link, decoder = size // 2, Link(setup), GraphDecoder if graphs else Decoder
    key, how = ("four-bits-graph", " in a graph") if graphs else ("four-bits", "")
    result = Comparison(key, f"Decoding in four bits{how}, with 50% of the model in VRAM", "tokens/s")
    result.contenders[LIMIT] = lambda: link.speed() * 1e9 / (size - budget)
    result.note(LIMIT, uploaded_bytes_a_token=size - budget, vram_bytes=budget)
    plain = decoder(setup, plain_model(setup, folder), tokens=16, warm_up=4)
    model = tierstore.from_pretrained(folder, graphs=graphs, **setup.vram_options(budget))
    with model.tierstore:
        ours = decoder(setup, model, tokens=16, warm_up=4)
        result.contenders |= {RESIDENT: plain.speed, RAW: ours.streaming_speed}
        result.measure(setup.rounds)
        check(result, {RAW: ours}, plain)
    return result.summary()


def four_bits(setup: Setup) -> Iterator[dict[str, Any]]:
    folder = setup.scratch / "nf4"
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"
    )
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(setup.folder, quantization_config=settings, device_map=setup.device).save_pretrained(folder)
    for graphs in (False, True):
        free_memory()
        yield _decoding(setup, folder, graphs)
