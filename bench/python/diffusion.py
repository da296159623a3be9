"""A Flux-shaped pipeline at 1024 x 1024: the time of a step, and of a new process's first image.

Each contender has a process of its own. They run one after another, so that the device shows the VRAM of each.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pagecache
import torch
from harness import Comparison, Setup, run_tierctl, timed
from loading import checksum
from tables import PACKED, RAW, RESIDENT
from worker import Worker, WorkerError, run_apart, start_all

import tierstore

_NO_TEXT = dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
_STEPS = 4
# FlexTensor profiles its first eleven steps.
_WARM_IMAGES = 3
_TIMEOUT = 300


def _write(setup: Setup, folder: Path) -> None:
    import diffusers

    torch.manual_seed(0)
    small = {"num_attention_heads": 2, "num_layers": 2, "num_single_layers": 4} if setup.quick else {}
    widths = (32,) * 4 if setup.quick else (128, 256, 512, 512)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    with torch.device(setup.device):
        transformer = diffusers.FluxTransformer2DModel(**{"num_layers": 6, "num_single_layers": 12} | small)
        vae = diffusers.AutoencoderKL(**blocks, block_out_channels=widths, latent_channels=16, shift_factor=0.1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler=scheduler, vae=vae, transformer=transformer, **_NO_TEXT)
    pipe.to(dtype=torch.bfloat16).save_pretrained(folder)


def _plain(folder: Path) -> Any:
    import diffusers

    return diffusers.FluxPipeline.from_pretrained(folder, dtype=torch.bfloat16, **_NO_TEXT)


def _resident(setup: Setup, folder: Path) -> Any:
    return _plain(folder).to(setup.device)


def _ours(budget: int, pack: bool, setup: Setup, folder: Path) -> Any:
    return tierstore.from_pretrained(folder, dtype=torch.bfloat16, pack=pack, **setup.vram_options(budget), **_NO_TEXT)


def _groups(options: dict[str, Any], setup: Setup, folder: Path) -> Any:
    pipe = _plain(folder)
    streams = dict.fromkeys(["use_stream", "record_stream", "non_blocking"], setup.on_gpu)
    pipe.transformer.enable_group_offload(torch.device(setup.device), **streams, **options)
    pipe.vae.to(setup.device)
    return pipe


def _flextensor(budget: int, setup: Setup, folder: Path) -> Any:
    import flextensor

    pipe, share = _plain(folder), budget / torch.cuda.get_device_properties(0).total_memory
    blocks = ["*_embedder", "time_text_embed", "transformer_blocks.*", "single_transformer_blocks.*", "*_out"]
    config = flextensor.OffloadConfig(include_patterns=blocks, max_gpu_mem_fraction=share, min_blocks=2)
    pipe.transformer = flextensor.offload(pipe.transformer, config=config)
    pipe.vae.to(setup.device)
    return pipe


def _mmgp(budget: int, setup: Setup, folder: Path) -> Any:
    from mmgp import offload

    pipe = _plain(folder)
    offload.all(
        pipe, pinnedMemory=True, quantizeTransformer=False, budgets={"transformer": budget >> 20}, verboseLevel=0
    )
    return pipe


@dataclass
class _Run:
    first_image_ms: float
    step_ms: list[float]
    vram_bytes: int  # weights and activations, while it denoises
    latents: object


def _paint(setup: Setup, pipe: Any, output: str) -> torch.Tensor:
    side, tokens = (64, 8) if setup.quick else (1024, 512)
    random = torch.Generator().manual_seed(0)
    text = torch.randn(1, tokens, 4096, generator=random, device="cpu").to(setup.device, torch.bfloat16)
    pipe.set_progress_bar_config(disable=True)
    options = {"height": side, "width": side, "num_inference_steps": _STEPS, "generator": random, "output_type": output}
    return pipe(prompt_embeds=text, pooled_prompt_embeds=text[:, 0, :768], **options).images


def _free_vram(setup: Setup) -> int:
    return torch.cuda.mem_get_info()[0] if setup.on_gpu else 0


def _run(setup: Setup, folder: Path, load: Callable[[Setup, Path], Any]) -> Iterator[_Run | None]:
    from diffusers import FluxPipeline  # noqa: F401  # no contender pays for the import

    torch.zeros(1, device=setup.device)
    yield None
    free, pipes = _free_vram(setup), []
    first, _ = timed(lambda: pipes.append(load(setup, folder)) or _paint(setup, pipes[0], "pt"))
    if setup.on_gpu:
        torch.cuda.empty_cache()
    denoise = partial(_paint, setup, pipes[0], "latent")
    for _ in range(1 if setup.quick else _WARM_IMAGES):
        denoise()
    runs = [timed(denoise) for _ in range(setup.rounds)]
    yield _Run(1e3 * first, [1e3 * s / _STEPS for s, _ in runs], free - _free_vram(setup), checksum(runs[-1][1]))


def _contenders(size: int, percent: int) -> dict[str, Callable[[Setup, Path], Any]]:
    budget = size * percent // 100
    return {
        RAW: partial(_ours, budget, False),
        PACKED: partial(_ours, budget, True),
        "FlexTensor": partial(_flextensor, budget),
        "mmgp": partial(_mmgp, budget),
    }


def _outcome(worker: Worker, ready: Future[None]) -> _Run | WorkerError:
    with closing(worker):
        try:
            ready.result()
            return next(worker)
        except WorkerError as error:
            return error


def _summaries(percent: int, runs: dict[str, _Run | WorkerError]) -> Iterator[dict[str, Any]]:
    step = Comparison(f"diffusion-{percent}", f"A denoising step, with {percent}% of the model in VRAM", "ms")
    first = Comparison(f"first-image-{percent}", f"The first image of {_STEPS} steps, with the same", "ms")
    if isinstance(resident := runs[RESIDENT], WorkerError):
        raise resident
    for name, run in runs.items():
        with step.attempt(name):
            if isinstance(run, WorkerError):
                raise run
            if run.latents != resident.latents:
                raise RuntimeError("the latents differ from the resident model's")
            step.samples[name], first.samples[name] = run.step_ms, [run.first_image_ms]
            step.note(name, total_vram_bytes=run.vram_bytes)
    first.failed = step.failed
    yield from (step.summary(), first.summary())


def compare(setup: Setup) -> Iterator[dict[str, Any]]:
    folder = setup.scratch / "flux"
    run_apart(partial(_write, setup, folder), _TIMEOUT)
    files = sorted(folder.rglob("*.safetensors"))
    size = sum(file.stat().st_size for file in files if file.parent.name == "transformer")
    run_tierctl("pack", folder, "--cache-dir", setup.cache, "--cache-size", 2 * (setup.size + size) + (1 << 30))
    pagecache.make_warm(files)
    unbudgeted = {
        RESIDENT: _resident,
        "diffusers, leaf offload": partial(_groups, {"offload_type": "leaf_level"}),
        "diffusers, block offload": partial(_groups, {"offload_type": "block_level", "num_blocks_per_group": 1}),
    }
    percents = (50,) if setup.quick else (50, 25, 10)
    loads = {(name, 0): load for name, load in unbudgeted.items()}
    loads |= {(name, percent): load for percent in percents for name, load in _contenders(size, percent).items()}
    with ExitStack() as workers:
        started = start_all(workers, {key: partial(_run, setup, folder, load) for key, load in loads.items()}, _TIMEOUT)
        runs: dict[tuple[str, int], _Run | WorkerError] = {}
        for percent in percents:
            keys = [key for key in loads if key[1] in (0, percent)]
            runs |= {key: _outcome(*started[key]) for key in keys if key not in runs}
            yield from _summaries(percent, {key[0]: runs[key] for key in keys})
