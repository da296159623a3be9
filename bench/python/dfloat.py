"""A model that fits VRAM only packed, beside DFloat11 in as much VRAM.

DFloat11 compresses about two million weights a second on a core, so this part has a smaller model of its own.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from decoder import Decoder, GraphDecoder, check, plain_model
from harness import Comparison, Setup
from models import write_small
from tables import PACKED, RESIDENT
from worker import run_apart, start_all

import tierstore

_TIMEOUT = 900
_MATRICES = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
_BLOCKS = {r"model\.embed_tokens": [], "lm_head": [], r"model\.layers\.\d+": _MATRICES}


def _compress(source: Path, folder: Path, blocks: list[int]) -> Iterator[None]:
    from dfloat11 import compress_model

    torch.set_num_threads(1)
    # As a plain module, it is saved by DFloat11's own code, whatever the version of transformers.
    model = torch.nn.ModuleDict(transformers.AutoModelForCausalLM.from_pretrained(source).named_children())
    with open(os.devnull, "w") as quiet, redirect_stdout(quiet), redirect_stderr(quiet):
        compress_model(model, _BLOCKS, str(folder), blocks, save_single_file=False, check_correctness=False)
    yield


def _compressed(setup: Setup, folder: Path) -> Any:
    import cupy
    from dfloat11 import DFloat11Model

    def share_the_stream(*_: object) -> None:  # or a graph would not capture its kernel
        cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream).use()

    model = transformers.AutoModelForCausalLM.from_pretrained(setup.folder)
    model = DFloat11Model.from_pretrained(str(folder), device=setup.device, bfloat16_model=model)
    model.register_forward_pre_hook(share_the_stream)
    return model


def compare(setup: Setup) -> Iterator[dict[str, Any]]:
    if not setup.on_gpu:
        raise RuntimeError("DFloat11 needs a GPU")
    setup, folder = replace(setup, folder=setup.scratch / "dense"), setup.scratch / "dfloat11"
    run_apart(partial(write_small, setup.folder, setup.device, 512 if setup.quick else 2048), _TIMEOUT)
    setup.pack()
    blocks = 2 + transformers.AutoConfig.from_pretrained(setup.folder).num_hidden_layers
    with ExitStack() as workers:
        scripts = {n: partial(_compress, setup.folder, folder, [n, n + 1]) for n in range(blocks)}
        for _, done in start_all(workers, scripts, _TIMEOUT).values():
            done.result()

    theirs, sizes = _compressed(setup, folder), {"tokens": 32, "warm_up": 2}
    decoding = max(block.sign_mantissa.numel() for block in theirs.model.layers) * torch.bfloat16.itemsize
    budget = decoding + sum(tensor.nbytes for tensor in theirs.state_dict().values())
    title = f"Decoding a {setup.size / 1e9:.1f} GB model in the {budget / 1e9:.1f} GB that DFloat11 takes"
    result, eager = Comparison("dfloat11", title, "tokens/s"), {"DFloat11": Decoder(setup, theirs, **sizes)}
    ours = tierstore.from_pretrained(setup.folder, pack=True, graphs=True, **setup.vram_options(budget))
    with ours.tierstore:
        plain = GraphDecoder(setup, plain_model(setup), **sizes)
        graphs = {
            "DFloat11, in a graph": GraphDecoder(setup, theirs, **sizes),
            PACKED: GraphDecoder(setup, ours, **sizes),
        }
        result.contenders = {name: decoder.speed for name, decoder in ({RESIDENT: plain} | eager | graphs).items()}
        result.measure(setup.rounds)
        check(result, graphs, plain)
    check(result, eager, Decoder(setup, plain.model, **sizes))
    yield result.summary()
