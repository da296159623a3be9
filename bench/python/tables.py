"""The docs' tables, in Markdown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

RAW, PACKED = "tierstore", "tierstore, packed"
SLOTS_ONLY = "tierstore, packed on the link alone"
ASLEEP, WHOLE = "tierstore, packed, asleep", "tierstore, all in VRAM"
LINK, DISK, LIMIT = "the link", "the disk", "ideal for raw bytes"
RESIDENT, VLLM, UVA, PREFETCH = "all in VRAM", "vLLM", "vLLM, UVA offload", "vLLM, prefetch offload"
ACCELERATE, OVERLAP = "accelerate, CPU", "hand-written overlap"


class NoFigureError(Exception):
    """The results lack a figure."""


@dataclass
class Results:
    parts: dict[str, dict[str, Any]]

    @property
    def comparisons(self) -> list[dict[str, Any]]:
        return [comparison for part in self.parts.values() for comparison in part["comparisons"]]

    def comparison(self, key: str) -> dict[str, Any]:
        return next((c for c in self.comparisons if c["key"] == key), {})

    def median(self, key: str, name: str) -> float:
        if figure := self.comparison(key).get("figures", {}).get(name):
            return figure["median"]
        raise NoFigureError

    def ratio(self, key: str, name: str, other: str) -> float:
        return self.median(key, name) / self.median(key, other)

    def link_use(self, key: str, name: str) -> float:
        """Return the share of the link's speed at which a decoder's bytes move."""
        speed = self.ratio(key, name, LIMIT)
        ours, least = (self.comparison(key)["details"][n]["uploaded_bytes_a_token"] for n in (name, LIMIT))
        return speed * ours / least

    def detail(self, key: str, name: str, what: str) -> float:
        if (value := self.comparison(key).get("details", {}).get(name, {}).get(what)) is None:
            raise NoFigureError
        return value

    def fastest_peer(self, key: str) -> tuple[str, float]:
        """Return the name and figure of the best that is not ours, a limit or resident.

        Where VRAM is noted, it is the best at any budget that uses no more than we do.
        """
        own = self.comparison(key)
        most = _vram(own, PACKED)
        peers = [
            (name, figure["median"])
            for each in ([c for c in self.comparisons if _vram(c, PACKED)] if most else [own])
            for name, figure in each.get("figures", {}).items()
            if not name.startswith(RAW) and name not in (LINK, DISK, LIMIT, RESIDENT) and _vram(each, name) <= most
        ]
        if not peers:
            raise NoFigureError
        return (min if own["unit"] == "ms" else max)(peers, key=lambda peer: peer[1])

    def speedup(self, key: str, name: str, other: str | None = None) -> float:
        """Return how many times as fast as another it is, by default as the fastest peer."""
        ratio = self.median(key, name) / (self.median(key, other) if other else self.fastest_peer(key)[1])
        return 1 / ratio if self.comparison(key)["unit"] == "ms" else ratio

    def limit(self, name: str) -> dict[str, Any]:
        """Return a result of `tierctl bench`."""
        for result in (result for c in self.comparisons for result in c.get("results", ())):
            if result["name"] == name and "skipped" not in result:
                return result
        raise NoFigureError


def _vram(comparison: dict[str, Any], name: str) -> int:
    return comparison.get("details", {}).get(name, {}).get("total_vram_bytes", 0)


def number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


def _notes(details: dict[str, Any]) -> str:
    formats: dict[str, Callable[[Any], str]] = {
        "setting": lambda value: "" if value == "defaults" else f"`{value}`",
        "uploaded_share": lambda value: f"uploads {value:.2f} of the model",
        "uploaded_bytes_a_token": lambda value: f"uploads {value / 1e9:.2f} GB a token",
        "total_vram_bytes": lambda value: f"{value / 1e9:.1f} GB of VRAM in all",
        "ram_budget_bytes": lambda value: f"a RAM budget of {value / 1e9:.1f} GB",
        "peak_ram_beyond_resident_bytes": lambda value: f"peaks {value / 1e9:.1f} GB above the resident engine",
        "link_share": lambda value: f"{value:.2f} of the link",
        "hit_rate": lambda value: f"{value:.0%} hits",
        "link_ms": lambda value: f"its bytes take the link {value:.0f} ms",
    }
    return "; ".join(filter(None, (show(details[key]) for key, show in formats.items() if key in details)))


def _contenders(comparison: dict[str, Any]) -> str:
    rows = []
    for name, figure in comparison["figures"].items():
        spread = f"{number(figure['low'])} to {number(figure['high'])}"
        notes = _notes(comparison["details"].get(name, {}))
        rows.append([name, number(figure["median"]), spread, str(len(figure["samples"])), notes])
    rows += [[name, "none", "", "", f"`{why.replace('`', '')}`"] for name, why in comparison["failed"].items()]
    return table([comparison["title"], comparison["unit"], "range", "rounds", "notes"], rows)


def _limits(comparison: dict[str, Any]) -> str:
    def row(result: dict[str, Any]) -> list[str]:
        if "skipped" in result:
            return [result["name"], "skipped", "", "", result["skipped"]]
        measured = f"{number(result['value'])} {result.get('unit', '')}".strip()
        if "against" not in result:
            return [result["name"], measured, "", "", ""]
        ratio, low, high = (f"{result.get(key, 0):.2f}" for key in ("ratio", "ratio_low", "ratio_high"))
        against = f"{result['against']}, {number(result.get('limit', 0))}"
        return [result["name"], measured, ratio, "" if low == high else f"{low} to {high}", against]

    return table(["what", "measured", "ratio", "range", "of"], map(row, comparison["results"]))


def part(results: Results, name: str) -> str:
    measured = results.parts[name]
    blocks = [(_limits if "results" in c else _contenders)(c) for c in measured["comparisons"]]
    if "error" in measured:
        blocks.append(f"This part did not finish: {measured['error']}.")
    return "\n\n".join(blocks)


def machine(results: Results) -> str:
    runs: dict[tuple[str, ...], list[str]] = {}
    for name, measured in results.parts.items():
        hardware, model = measured["hardware"], measured["model"]
        run = (
            measured["date"][:10],
            f"{hardware['gpu']}; {hardware['cores']} cores of {hardware['cpu']}",
            f"{model['name']}, {model['bytes'] / 1e9:.1f} GB",
            ", ".join(f"{package} {version}" for package, version in measured["versions"].items()),
        )
        runs.setdefault(run, []).append(name)
    head = ["parts", "date", "machine", "default model", "versions"]
    return table(head, ([", ".join(n), *r] for r, n in runs.items()))


# For each line: a comparison, our name in it, and rivals to show beside the fastest.
_HEADLINE: dict[str, tuple[str, str, list[str]]] = {
    "Loading from the page cache": ("warm", RAW, ["safetensors"]),
    "Loading from the disk": ("cold", RAW, ["safetensors"]),
    "Decoding in vLLM with half the model in VRAM": ("vllm-dense-1", RAW, []),
    "Decoding in vLLM with a quarter of the experts in VRAM": ("vllm-experts-25-1", PACKED, []),
    "Waking a model that vLLM has swapped out": ("vllm-wake", ASLEEP, []),
    "A denoising step with a quarter of the model in VRAM": ("diffusion-25", RAW, ["FlexTensor"]),
}


def _headline_row(r: Results, key: str, ours: str, more: list[str]) -> list[str]:
    figures = r.comparison(key).get("figures", {})
    measured = f"{number(r.median(key, ours))} {r.comparison(key)['unit']}"
    if ours.startswith(PACKED):
        measured = f"packed, {measured}"
    elif PACKED in figures:
        measured += f"; packed, {number(r.median(key, PACKED))}"
    rivals = dict([r.fastest_peer(key)]) | {name: r.median(key, name) for name in more if name in figures}
    return [measured, "; ".join(f"{name}: {number(figure)}" for name, figure in rivals.items())]


def headline(r: Results) -> str:
    rows = []
    for work, line in _HEADLINE.items():
        with suppress(NoFigureError):
            rows.append([work, *_headline_row(r, *line)])
    return table(["work", "tierstore", "beside"], rows)
