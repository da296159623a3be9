"""Inside vLLM, beside its own loaders, offloaders and sleep mode.

Every engine has a worker. This process imports vLLM once, and keeps clear of CUDA so that it can fork them.
"""

from __future__ import annotations

import json
import math
import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pagecache
from harness import SLOW_ROUNDS, Comparison, Setup, run_tierctl, timed
from loading import checksum
from models import write_fp8, write_mixture
from tables import ASLEEP, PACKED, PREFETCH, RAW, RESIDENT, UVA, VLLM, WHOLE
from worker import Started, give, run_apart, start_all

_TIMEOUT = 900
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_QUIET |= {"NCCL_SOCKET_IFNAME": "lo", "AWS_EC2_METADATA_DISABLED": "true", "VLLM_LOGGING_LEVEL": "WARNING"}
# By default these loaders read past the page cache.
_BUFFERED = {
    "fastsafetensors": ("FASTSAFETENSORS_ODIRECT", "0"),
    "instanttensor": ("INSTANTTENSOR_BACKEND", "MMAP"),
    "runai_streamer": ("RUNAI_STREAMER_FS_STRATEGY", "sync_buffered"),
}
_BATCHES = (1, 32)
_FAST = (128, 128)


@dataclass(frozen=True)
class Engine:
    """How to start one."""

    folder: Path
    options: dict[str, Any] = field(default_factory=dict)
    steps: tuple[int, int] = (12, 4)  # in a sample of decoding, at each batch size

    def through(self, **settings: Any) -> Engine:
        return self.having(load_format="tierstore", model_loader_extra_config=settings)

    def having(self, **options: Any) -> Engine:
        return replace(self, options=self.options | options)

    def start(self) -> Any:
        from vllm import LLM

        if "offload_backend" in self.options:  # the other runner ignores the offloaders
            os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
        sizes = {"max_model_len": 512, "max_num_seqs": _BATCHES[-1], "max_num_batched_tokens": 1024}
        # Many engines share the GPU, so none may size its cache by what is free.
        memory = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.02, "enable_prefix_caching": False}
        kernels = {"attention_backend": "FLASH_ATTN", "moe_backend": "triton"}
        graphs = {"compilation_config": {"cudagraph_capture_sizes": list(_BATCHES)}}
        return LLM(str(self.folder), skip_tokenizer_init=True, **sizes | memory | kernels | graphs | self.options)


def _prepare(setup: Setup) -> None:
    if not setup.on_gpu:
        raise RuntimeError("vLLM's offloaders need a GPU")
    os.environ.update(_QUIET | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": str(setup.scratch / "vllm")})
    import vllm.v1.engine.llm_engine  # noqa: F401


def _generate(llm: Any, batch: int, count: int, **how: Any) -> Any:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": [9 * n]} for n in range(batch)]  # each at its own place in a mixture's script
    return llm.generate(
        prompts, SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **how), use_tqdm=False
    )


def _answer(llm: Any) -> list[dict[int, float]]:
    steps = _generate(llm, 1, 8, logprobs=20, detokenize=False)[0].outputs[0].logprobs
    return [{token: entry.logprob for token, entry in step.items()} for step in steps]


def _own_ram() -> int:
    """Return the process's own memory, which leaves out the files that it has mapped."""
    return int(re.findall(r"RssAnon:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def _peak_ram(done: threading.Event) -> int:
    peak = _own_ram()
    while not done.wait(0.02):
        peak = max(peak, _own_ram())
    return peak


def _decoding(engine: Engine) -> Iterator[Any]:
    """Yield an answer, and then for ever the tokens a second at each batch size."""
    with ThreadPoolExecutor(1) as watcher, ExitStack() as starting:
        peak = watcher.submit(_peak_ram, done := threading.Event())
        starting.callback(done.set)
        llm = engine.start()
        for batch in _BATCHES:
            _generate(llm, batch, 3, detokenize=False)
    yield _answer(llm), peak.result(), engine.options.get("model_loader_extra_config", {}).get("ram")
    while True:
        for batch, count in zip(_BATCHES, engine.steps, strict=True):
            short, long = (timed(partial(_generate, llm, batch, n, detokenize=False))[0] for n in (1, 1 + count))
            yield batch * count / (long - short)


def _difference(got: list[dict[int, float]], want: list[dict[int, float]]) -> float:
    if [max(step, key=step.__getitem__) for step in got] != [max(step, key=step.__getitem__) for step in want]:
        raise RuntimeError("its tokens differ from those of vLLM with all in VRAM")
    return max(abs(ours[t] - theirs[t]) for ours, theirs in zip(got, want, strict=True) for t in ours.keys() & theirs)


def _spread(got: list[dict[int, float]], want: list[dict[int, float]]) -> float:
    """Leave out the winner, and what moves all others alike: a scripted winner's logit is huge, and so its last bit."""
    steps = [
        [ours[token] - theirs[token] for token in ours.keys() & theirs if theirs[token] < max(theirs.values())]
        for ours, theirs in zip(got, want, strict=True)
    ]
    return max(max(shifts, default=math.inf) - min(shifts, default=0) for shifts in steps)


def _race(setup: Setup, key: str, title: str, started: dict[str, Started]) -> Iterator[dict[str, Any]]:
    results = [Comparison(f"{key}-{batch}", f"{title}, batch {batch}", "tokens/s") for batch in _BATCHES]
    first, samples = results[0], {name: [] for name in started}

    def sample(name: str) -> float:
        speeds = [next(started[name][0]) for _ in _BATCHES]
        samples[name].append(speeds[1])
        return speeds[0]

    want, resident_ram, _ = started[RESIDENT][1].result()
    for name, (_, outcome) in started.items():
        with first.attempt(name):
            answer, ram, budget = outcome.result()
            first.note(name, largest_logprob_difference=_difference(answer, want))
            if budget:
                first.note(name, peak_ram_beyond_resident_bytes=ram - resident_ram, ram_budget_bytes=budget)
            if (difference := _spread(answer, want)) > 0.2:  # another compilation may sum in another order
                raise RuntimeError(f"its log-probabilities differ by up to {difference:.2g}")
            first.contenders[name] = partial(sample, name)
    first.measure(setup.rounds)
    results[1].samples, results[1].failed = {name: samples[name] for name in first.samples}, first.failed
    yield from (result.summary() for result in results)


def _offloaders(engine: Engine, layers: int, layer_bytes: float, away: float, *names: str) -> dict[str, Engine]:
    """Return vLLM's two offloaders, each keeping so many bytes out of VRAM."""
    wanted = away / layer_bytes + 1  # its buffer takes one layer back
    patterns = [(size, count) for size in range(1, layers + 1) for count in range(1, size + 1)]
    size, count = min(patterns, key=lambda p: abs(sum(n % p[0] >= p[0] - p[1] for n in range(layers)) - wanted))
    copying = {"offload_group_size": size, "offload_num_in_group": count, "offload_params": set(names)}
    return {
        UVA: engine.having(offload_backend="uva", cpu_offload_gb=away / 2**30, cpu_offload_params=set(names)),
        PREFETCH: engine.having(offload_backend="prefetch", **copying),
    }


def _sizes(folder: Path) -> tuple[int, int, int]:
    """Return the bytes of a model and of its experts, and its number of layers."""
    groups = json.loads(run_tierctl("inspect", folder, "--json"))["groups"]
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    return sum(g["bytes"] for g in groups), sum(g["bytes"] for g in groups if g.get("expert")), layers


def _sleeping(engine: Engine) -> Iterator[Any]:
    """Yield when it is ready, and then for ever the milliseconds of a sleep, a wake, and a wake from level 2."""
    llm = engine.start()
    want = _answer(llm)
    yield None

    def wake_deeply() -> None:
        llm.wake_up(tags=["weights"])
        if "load_format" not in engine.options:
            llm.collective_rpc("reload_weights")
        llm.wake_up(tags=["kv_cache"])

    while True:
        times = [timed(work)[0] for work in (partial(llm.sleep, 1), llm.wake_up, partial(llm.sleep, 2), wake_deeply)]
        if _difference(_answer(llm), want):
            raise RuntimeError("it answers otherwise after a sleep")
        yield [1e3 * seconds for seconds in times]


def _sleep(setup: Setup, started: dict[str, Started]) -> Iterator[dict[str, Any]]:
    titles = {
        0: ("sleep", "The first sleep"),
        1: ("wake", "A wake from level 1"),
        3: ("wake-deep", "A wake from level 2"),
    }
    results = {at: Comparison(f"vllm-{key}", f"{title}, in vLLM", "ms") for at, (key, title) in titles.items()}
    for name, (worker, outcome) in started.items():
        with results[0].attempt(name):
            outcome.result()
            rounds = [next(worker) for _ in range(min(setup.rounds, 2))]
            for at, result in results.items():
                result.samples[name] = [times[at] for times in rounds[: 1 if at == 0 else None]]
    yield from (result.summary() for result in results.values())


def _load_time(engine: Engine) -> Iterator[Any]:
    """Give a sign when the model is built, and then the milliseconds that its weights take, with their checksums."""
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    def timed_load(loader: Any, *args: Any, **kwargs: Any) -> Any:
        def load_weights(model: Any, config: Any) -> None:
            give(None)
            seconds, _ = timed(lambda: type(loader).load_weights(loader, model, config))
            give((1e3 * seconds, {name: checksum(weight.data) for name, weight in model.named_parameters()}))

        loader.load_weights = load_weights
        return load_model(loader, *args, **kwargs)

    load_model, BaseModelLoader.load_model = BaseModelLoader.load_model, timed_load
    yield engine.having(enforce_eager=True).start()


def loading(setup: Setup) -> Iterator[dict[str, Any]]:
    _prepare(setup)
    pagecache.make_warm(setup.files)
    setup.pack()
    result = Comparison("vllm-load", "Loading the weights into vLLM, from the page cache", "ms")
    engine = Engine(setup.folder)
    others = {name: engine.having(load_format=name) for name in _BUFFERED}
    os.environ.update(_BUFFERED.values())
    result.details = {name: {"setting": "=".join(setting)} for name, setting in _BUFFERED.items()}
    engines = {VLLM: engine, **others, RAW: engine.through(), PACKED: engine.through(pack=True)}
    loaded = {}
    for _ in range(min(setup.rounds, SLOW_ROUNDS)):
        scripts = {name: partial(_load_time, each) for name, each in engines.items() if name not in result.failed}
        with ExitStack() as workers:
            for name, (worker, built) in start_all(workers, scripts, _TIMEOUT).items():
                with result.attempt(name), closing(worker):
                    built.result()
                    milliseconds, loaded[name] = next(worker)
                    if loaded[name] != loaded.get(VLLM):
                        raise RuntimeError("its weights are not those that vLLM's default loader gave")
                    result.samples.setdefault(name, []).append(milliseconds)
    yield result.summary()


def dense(setup: Setup) -> Iterator[dict[str, Any]]:
    _prepare(setup)
    size, _, layers = _sizes(setup.folder)
    engine, budget = Engine(setup.folder), {"vram": size // 2, "ram": size * 3 // 4}
    fast, sleeper = replace(engine, steps=_FAST), engine.having(enable_sleep_mode=True)
    engines = {RESIDENT: fast, WHOLE: fast.through()}
    engines |= _offloaders(engine, layers, size / (layers + 1), size / 2)
    engines |= {RAW: engine.through(**budget), PACKED: engine.through(pack=True, **budget)}
    sleepers = {f"{VLLM}'s sleep mode": sleeper, ASLEEP: sleeper.through(pack=True)}
    scripts = {name: partial(_decoding, each) for name, each in engines.items()}
    scripts |= {name: partial(_sleeping, each) for name, each in sleepers.items()}
    with ExitStack() as workers:
        started = start_all(workers, scripts, _TIMEOUT)
        yield from _race(setup, "vllm-dense", "vLLM with half the model in VRAM", {n: started[n] for n in engines})
        yield from _sleep(setup, {name: started[name] for name in sleepers})


def _mixture_engines(engine: Engine, percent: int, *, pack: bool) -> dict[str, Engine]:
    size, experts, layers = _sizes(engine.folder)
    away = experts * (100 - percent) // 100
    budget = {"vram": size - away, "ram": experts + (1 << 30), "cache_size": 6 * size}
    engines = _offloaders(engine, layers, experts / layers, away, "w13_weight", "w2_weight")
    ours = replace(engine, steps=(256, 16)).through(pack=pack, **budget)
    return {RESIDENT: replace(engine, steps=_FAST), **engines, PACKED if pack else RAW: ours}


def _mixture(setup: Setup) -> Engine:
    if not setup.mixture.exists():
        run_apart(partial(write_mixture, setup.mixture, setup.device, small=setup.quick), _TIMEOUT)
    return Engine(setup.mixture)


def _in_fp8(engine: Engine, setup: Setup) -> Engine:
    """vLLM's offloaders cannot quantize as they load."""
    folder = setup.scratch / f"{engine.folder.name}-fp8"
    run_apart(partial(write_fp8, engine.folder, folder, setup.device), _TIMEOUT)
    return Engine(folder)


def _race_all(setup: Setup, races: dict[tuple[str, str], dict[str, Engine]]) -> Iterator[dict[str, Any]]:
    """Run races, each under its key and title. An engine that is in several starts once."""
    _prepare(setup)
    scripts = {repr(engine): partial(_decoding, engine) for race in races.values() for engine in race.values()}
    with ExitStack() as workers:
        started = start_all(workers, scripts, _TIMEOUT)
        for (key, title), race in races.items():
            yield from _race(setup, key, title, {name: started[repr(engine)] for name, engine in race.items()})


def mixture(setup: Setup) -> Iterator[dict[str, Any]]:
    engine, title = _mixture(setup), "vLLM with {}% of a mixture's experts in VRAM"
    races = {(f"vllm-experts-{n}", title.format(n)): _mixture_engines(engine, n, pack=True) for n in (25, 50)}
    yield from _race_all(setup, races)


def fp8(setup: Setup) -> Iterator[dict[str, Any]]:
    engine = _in_fp8(Engine(setup.folder), setup)
    size, _, layers = _sizes(engine.folder)
    engines = {RESIDENT: replace(engine, steps=_FAST), **_offloaders(engine, layers, size / (layers + 2), size / 2)}
    engines[PACKED] = engine.through(pack=True, vram=size // 2, ram=size, cache_size=12 * size)
    experts = _mixture_engines(_in_fp8(_mixture(setup), setup), 25, pack=False)
    races = {
        ("vllm-dense-fp8", "vLLM with half of an FP8 model in VRAM"): engines,
        ("vllm-experts-fp8", "vLLM with 25% of an FP8 mixture's experts in VRAM"): experts,
    }
    yield from _race_all(setup, races)
