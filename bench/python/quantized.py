"""Decoding the model in four bits, through transformers and bitsandbytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import transformers
from decoder import Decoder, check, plain_model
from harness import Comparison, Link, Setup, free_memory
from tables import LIMIT, RAW, RESIDENT

import tierstore


def four_bits(setup: Setup) -> Iterator[dict[str, Any]]:
    folder = setup.scratch / "nf4"
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"
    )
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(setup.folder, quantization_config=settings, device_map=setup.device).save_pretrained(folder)
    free_memory()
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    budget, link = size // 2, Link(setup)
    result = Comparison("four-bits", "Decoding in four bits, with 50% of the model in VRAM", "tokens/s")
    result.contenders[LIMIT] = lambda: link.speed() * 1e9 / (size - budget)
    result.note(LIMIT, uploaded_bytes_a_token=size - budget, vram_bytes=budget)
    plain = Decoder(setup, plain_model(setup, folder), tokens=16, warm_up=4)
    model = tierstore.from_pretrained(folder, **setup.vram_options(budget))
    with model.tierstore:
        ours = Decoder(setup, model, tokens=16, warm_up=4)
        result.contenders |= {RESIDENT: plain.speed, RAW: ours.streaming_speed}
        result.measure(setup.rounds)
        check(result, {RAW: ours}, plain)
    yield result.summary()
