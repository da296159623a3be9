"""A mixture whose experts outgrow VRAM: the table alone, `generate`, a long prompt, and experts from the disk."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pagecache
import torch
from decoder import plain_model
from harness import Comparison, Link, Setup, free_memory, timed
from models import write_mixture
from tables import PACKED, RAW, RESIDENT, SLOTS_ONLY

import tierstore


@dataclass(frozen=True)
class Mixture:
    setup: Setup
    expert_bytes: int
    dense_bytes: int

    @classmethod
    def prepare(cls, setup: Setup) -> Mixture:
        if not setup.mixture.exists():
            write_mixture(setup.mixture, setup.device, small=setup.quick)
            free_memory()
        setup, info = replace(setup, folder=setup.mixture), tierstore.inspect(setup.mixture)
        pagecache.make_warm(setup.files)
        experts = sum(group.nbytes for group in info.groups if group.expert)
        return cls(setup, experts, info.nbytes - experts)

    def budget(self, percent: int) -> int:
        return self.dense_bytes + self.expert_bytes * percent // 100

    def load(self, percent: int, **options: Any) -> Any:
        return tierstore.from_pretrained(self.setup.folder, **self.setup.vram_options(self.budget(percent)), **options)


def _generate(model: Any, count: int, **options: Any) -> Any:
    prompt = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    return model.generate(prompt, attention_mask=prompt + 1, do_sample=False, pad_token_id=1, **lengths, **options)


def _logits(model: Any, count: int, *, graphs: bool = False) -> torch.Tensor:
    """Return the upper half of each step's, since a scripted mixture's lower ones do not depend on its experts."""
    options = {"cache_implementation": "static", "disable_compile": not graphs}
    logits = torch.cat(_generate(model, count, output_logits=True, return_dict_in_generate=True, **options).logits)
    return logits[:, logits.shape[1] // 2 :]


def _check(result: Comparison, name: str, got: torch.Tensor, want: torch.Tensor) -> None:
    with result.attempt(name):
        difference = float(((got.float() - want.float()).norm(dim=-1) / want.float().norm(dim=-1)).max())
        result.note(name, largest_logit_difference=difference)
        if not difference < 0.02:  # another kernel for the same product may round otherwise
            raise RuntimeError(f"the logits differ from plain transformers' by up to {difference:.2g}")


def _routes(plain: Any, count: int) -> torch.Tensor:
    """Return the choices of greedy decoding, by step and layer."""
    layers = [module for name, module in plain.named_modules() if name.endswith(".experts")]
    chosen: list[torch.Tensor] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: chosen.append(args[1][-1])))
        _generate(plain, count)
    return torch.stack(chosen).view(count, len(layers), -1)


def _replayer(table: tierstore.ExpertTable, routes: torch.Tensor) -> Callable[[], None]:
    choices = routes[0].clone()

    def step() -> None:
        for layer, chosen in enumerate(choices):
            table.fetch(layer, chosen)
        table.join()

    if routes.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()

    def replay() -> None:
        for route in routes:
            choices.copy_(route)
            graph.replay() if routes.is_cuda else step()

    return replay


def _table_alone(mixture: Mixture, percent: int, routes: torch.Tensor, link: Link) -> dict[str, Any]:
    title = f"The expert table alone, in a graph, with {percent}% of the experts in VRAM"
    setup, result = mixture.setup, Comparison(f"table-{percent}", title, "tokens/s")

    def speed(name: str, store: tierstore.Store, replay: Callable[[], None]) -> float:
        before, limit = store.stats(), link.speed() * 1e9
        seconds = timed(replay)[0]
        hits, misses, moved = (store.stats()[n] - before[n] for n in ("expert_hits", "expert_misses", "bytes_uploaded"))
        result.note(name, hit_rate=hits / (hits + misses), link_share=moved / seconds / limit)
        result.note(name, uploaded_bytes_a_token=moved / len(routes))
        return len(routes) / seconds

    with ExitStack() as stack:
        for name, pack, slots in ((RAW, False, 0), (SLOTS_ONLY, True, 1 << 30), (PACKED, True, 0)):
            with result.attempt(name):
                budget = mixture.expert_bytes * percent // 100
                store = stack.enter_context(tierstore.Store(pack=pack, **setup.vram_options(budget)))
                replay = _replayer(stack.enter_context(store.load(setup.folder).expert_table(slots=slots)), routes)
                replay()
                result.contenders[name] = partial(speed, name, store, replay)
        result.measure(setup.rounds)
    return result.summary()


@torch.inference_mode()
def _prompt(models: dict[str, Any], plain: Any, setup: Setup, link: Link) -> dict[str, Any]:
    length = 64 if setup.quick else 2048
    result = Comparison("prompt", f"A prompt of {length:,} tokens, with a quarter of the experts in VRAM", "ms")
    ids = torch.arange(length, device=setup.device)[None] % plain.config.vocab_size

    def run(model: Any) -> torch.Tensor:
        return model(ids, logits_to_keep=8, use_cache=False).logits[0].chunk(2, dim=-1)[1]

    def time(name: str) -> float:
        before = models[name].tierstore.stats()["bytes_uploaded"]
        seconds = timed(partial(run, models[name]))[0]
        moved = models[name].tierstore.stats()["bytes_uploaded"] - before
        result.note(name, link_ms=moved / link.speed() / 1e6)
        return 1e3 * seconds

    want = run(plain)
    result.contenders[RESIDENT] = lambda: 1e3 * timed(partial(run, plain))[0]
    for name, model in models.items():
        result.contenders[name] = partial(time, name)
        _check(result, name, run(model), want)
    result.measure(setup.rounds)
    return result.summary()


def _decoding(mixture: Mixture, percent: int, plain: Any, want: torch.Tensor, link: Link) -> Iterator[dict[str, Any]]:
    title = f"`generate()` with graphs, with {percent}% of a mixture's experts in VRAM"
    setup, result, models = mixture.setup, Comparison(f"experts-{percent}", title, "tokens/s"), {}
    count = setup.tokens(256)
    with ExitStack() as stores:
        for name, pack in ((RAW, False), (PACKED, True)):
            with result.attempt(name):
                model = mixture.load(percent, pack=pack, graphs=True)
                stores.enter_context(model.tierstore)
                got, models[name] = _logits(model, len(want), graphs=True), model
                result.contenders[name] = lambda model=model: count / timed(lambda: _generate(model, count))[0]
                _check(result, name, got, want)
        result.measure(min(setup.rounds, 2))
        yield result.summary()
        if percent == 25:
            yield _prompt(models, plain, setup, link)


def from_disk(mixture: Mixture, want: torch.Tensor) -> dict[str, Any]:
    title = "`generate()` from the page cache, with a quarter of the experts in VRAM and a quarter in RAM"
    result, count = Comparison("experts-disk", title, "tokens/s"), mixture.setup.tokens(48)
    model = mixture.load(25, ram=max(mixture.expert_bytes // 4, 4 << 20))
    with model.tierstore:
        _generate(model, count)
        result.contenders[RAW] = lambda: count / timed(lambda: _generate(model, count))[0]
        result.measure(min(mixture.setup.rounds, 2))
        _check(result, RAW, _logits(model, len(want)), want)
    return result.summary()


def compare(setup: Setup) -> Iterator[dict[str, Any]]:
    mixture = Mixture.prepare(setup)
    mixture.setup.pack()
    plain, link = plain_model(mixture.setup), Link(mixture.setup)
    routes, want = _routes(plain, setup.tokens(128)), _logits(plain, setup.tokens(24))
    for percent in (25,) if setup.quick else (25, 50):
        yield _table_alone(mixture, percent, routes, link)
        yield from _decoding(mixture, percent, plain, want, link)
        free_memory()
    yield from_disk(mixture, want)
