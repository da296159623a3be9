"""The targets, beside what was measured."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tables import (
    ACCELERATE,
    ASLEEP,
    LIMIT,
    OVERLAP,
    PACKED,
    RAW,
    RESIDENT,
    SLOTS_ONLY,
    UVA,
    VLLM,
    WHOLE,
    NoFigureError,
    Results,
    table,
)

_PEER, _OFFLOADER, _IDEAL = "the fastest peer", "vLLM's better offloader", "the ideal for raw bytes"
_SLOWER = "the slower of link and compute"
_FRUGAL_PEER = "the fastest peer that uses no more VRAM"
_PEAK = "peak_ram_beyond_resident_bytes"


class Bar(NamedTuple):
    work: str
    beside: str
    target: float
    measure: Callable[[], float]


def _limit(r: Results, name: str) -> Callable[[], float]:
    return lambda: r.limit(name).get("ratio", 0)


def _loading_and_leases(r: Results) -> list[Bar]:
    limit, times = partial(_limit, r), partial(partial, r.speedup)
    half, socket = "Decoding with VRAM half the model", ("socket-50", "tierstore, connected", "tierstore, embedded")
    return [
        Bar("RAM to VRAM", "the link", 0.95, limit("RAM tier to VRAM")),
        Bar("The same, packed", "the link", 1.35, limit("RAM tier to VRAM, packed")),
        Bar("The same, packed FP8", "the link", 1.08, limit("RAM tier to VRAM, packed, FP8")),
        Bar(
            "Page cache to VRAM, first load, start-up counted",
            "the link",
            0.75,
            limit("page cache to VRAM, first load"),
        ),
        Bar("Passes that compute for as long as they upload", _SLOWER, 0.92, limit("compute 1 times the link's time")),
        Bar("Cold load", "the disk", 0.90, limit("cold file to VRAM")),
        Bar("The same, packed", "the disk", 1.25, limit("cold file to VRAM, packed")),
        Bar("Warm load from Python", _PEER, 1, times("warm", RAW)),
        Bar("The same, packed", _PEER, 1.15, times("warm", PACKED)),
        Bar(half, "the link's limit, for the bytes that it moves", 0.92, lambda: r.link_use("offload-50", RAW)),
        Bar("The same", "accelerate", 8, times("offload-50", RAW, ACCELERATE)),
        Bar("The same, packed", "accelerate", 12, times("offload-50", PACKED, ACCELERATE)),
        Bar("The same, packed", "the hand-written overlap", 1.3, times("offload-50", PACKED, OVERLAP)),
        Bar("The same, raw, through the socket", "embedded", 0.90, times(*socket)),
    ]


def _by_comparison(r: Results) -> dict[str, list[Bar]]:
    """Return the bars that are shown once their comparison has been run."""
    bars: dict[str, list[Bar]] = {}

    def add(key: str, work: str, beside: str, target: float, name: str, other: str | None = None) -> None:
        bars.setdefault(key, []).append(Bar(work, beside, target, partial(r.speedup, key, name, other)))

    def prompt() -> float:
        slower = max(r.median("prompt", RESIDENT), r.detail("prompt", PACKED, "link_ms"))
        return slower / r.median("prompt", PACKED)

    def beside_uva(percent: int) -> float:
        return r.median(f"experts-{percent}", PACKED) / r.median(f"vllm-experts-{percent}-1", UVA)

    def ram_to_spare() -> float:
        engines = [notes for comparison in r.comparisons for notes in comparison.get("details", {}).values()]
        peaks = [(notes["ram_budget_bytes"], notes[_PEAK]) for notes in engines if _PEAK in notes]
        if not peaks:
            raise NoFigureError
        return min((budget + (512 << 20)) / max(peak, 1) for budget, peak in peaks)

    def four_bits(key: str) -> float:
        return max(r.link_use(key, RAW), r.speedup(key, RAW, RESIDENT))

    add("graphs-25", "In a graph, a quarter in VRAM, packed", _IDEAL, 1.5, PACKED, LIMIT)
    add("graphs-50", "In a graph, half in VRAM", _IDEAL, 0.93, RAW, LIMIT)
    add("graphs-50", "The same, packed", _IDEAL, 2.2, PACKED, LIMIT)
    add("graphs-75", "In a graph, three quarters in VRAM, packed", RESIDENT, 0.5, PACKED, RESIDENT)
    add("compiled", "`generate()` with graphs, all resident", "transformers", 0.97, RAW)
    add("making", "Making a schedule", "a plain load", 0.5, "tierstore, a schedule with half in VRAM")
    for key in ("table-25", "table-50"):
        work, share = f"The expert table alone, {key[-2:]}% in VRAM", partial(partial, r.detail, key)
        bars[key] = [
            Bar(work, "the link", 0.92, share(RAW, "link_share")),
            Bar("The same, packed on the link alone", "the link", 0.85, share(SLOTS_ONLY, "link_share")),
            Bar("The same, packed in VRAM too", "the link", 0.85, share(PACKED, "link_share")),
        ]
    for percent in (25, 50):
        work = f"`generate()` with {percent}% of the experts in VRAM, packed"
        bars[f"experts-{percent}"] = [Bar(work, UVA, 1.5, partial(beside_uva, percent))]
    bars["prompt"] = [Bar("A mixture's long prompt, packed", _SLOWER, 0.85, prompt)]
    bars["four-bits"] = [Bar("Decoding in four bits, half in VRAM", _SLOWER, 0.85, partial(four_bits, "four-bits"))]
    bars["four-bits-graph"] = [Bar("The same, in a graph", _SLOWER, 0.85, partial(four_bits, "four-bits-graph"))]

    add("vllm-load", "Loading into vLLM", "its default loader", 5, RAW, VLLM)
    add("vllm-load", "The same, packed", _PEER, 1, PACKED)
    for batch, mixture in ((1, 1.8), (32, 1.3)):
        add(f"vllm-dense-{batch}", f"vLLM, all in VRAM, batch {batch}", "vLLM alone", 0.99, WHOLE, RESIDENT)
        add(f"vllm-dense-{batch}", f"vLLM, half in VRAM, batch {batch}", _OFFLOADER, 0.97, RAW)
        add(f"vllm-dense-{batch}", "The same, packed", _OFFLOADER, 2, PACKED)
        work = f"vLLM, a quarter of the experts in VRAM, packed, batch {batch}"
        add(f"vllm-experts-25-{batch}", work, _OFFLOADER, mixture, PACKED)
    add("vllm-experts-fp8-1", "vLLM, a quarter of FP8 experts in VRAM", _OFFLOADER, 1.4, RAW)
    add("vllm-dense-fp8-1", "vLLM, half of an FP8 model in VRAM, packed", _OFFLOADER, 1.3, PACKED)
    peak = Bar("The RAM budget and 512 MiB", "the peak beyond a resident vLLM's", 1, ram_to_spare)
    bars["vllm-dense-fp8-1"].append(peak)
    add("vllm-sleep", "vLLM's first sleep", "its own", 10, ASLEEP)
    add("vllm-wake", "Its wake from RAM, packed", "its level 1", 1.2, ASLEEP)
    add("vllm-wake-deep", "Its wake from the page cache, packed", "its level 2", 5, ASLEEP)

    add("diffusion-50", "A denoising step, half in VRAM, packed", RESIDENT, 1 / 1.12, PACKED, RESIDENT)
    add("diffusion-25", "A denoising step, a quarter in VRAM, packed", RESIDENT, 1 / 1.5, PACKED, RESIDENT)
    add("diffusion-25", "The same", _FRUGAL_PEER, 1.4, PACKED)
    add("diffusion-10", "A denoising step, a tenth in VRAM, packed", _FRUGAL_PEER, 1.4, PACKED)
    add("first-image-25", "A new process's first image, packed", _FRUGAL_PEER, 1, PACKED)
    return bars


def _row(bar: Bar) -> list[str]:
    try:
        value = bar.measure()
    except NoFigureError:
        return [bar.work, bar.beside, f"{bar.target:.2f}", "not measured"]
    missed = value < bar.target
    digits = 4 if missed and round(value, 2) == round(bar.target, 2) else 2  # or the miss would not show
    return [bar.work, bar.beside, f"{bar.target:.{digits}f}", f"{value:.{digits}f}" + (" (missed)" if missed else "")]


def bars(r: Results) -> str:
    run = [bar for key, own in _by_comparison(r).items() if r.comparison(key) for bar in own]
    return table(["work", "as a multiple of", "target", "measured"], map(_row, _loading_and_leases(r) + run))
