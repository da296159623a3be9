"""The docs' tables, in Markdown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

RAW, PACKED = "tierstore", "tierstore, packed"
LINK, DISK, LIMIT = "the link", "the disk", "ideal for raw bytes"
RESIDENT, VLLM, UVA, PREFETCH = "all in VRAM", "vLLM", "vLLM, UVA offload", "vLLM, prefetch offload"
ACCELERATE, OVERLAP = "accelerate, CPU", "hand-written overlap"


class NoFigureError(Exception):
    """The results lack a figure."""


@dataclass
class Results:
    parts: dict[str, dict[str, Any]]
    other_hosts: dict[str, Results] = field(default_factory=dict)

    def comparison(self, key: str) -> dict[str, Any]:
        return next((c for part in self.parts.values() for c in part["comparisons"] if c["key"] == key), {})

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

    def fastest_peer(self, key: str) -> str:
        peers = [name for name in self.comparison(key).get("figures", ()) if name not in (RAW, PACKED, LINK, DISK)]
        if not peers:
            raise NoFigureError
        return max(peers, key=lambda name: self.median(key, name))

    def limit(self, name: str) -> dict[str, Any]:
        """Return a result of `tierctl bench`."""
        for result in self.comparison("limits").get("results", ()):
            if result["name"] == name and "skipped" not in result:
                return result
        raise NoFigureError


def number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


def _notes(details: dict[str, Any]) -> str:
    formats: dict[str, Callable[[Any], str]] = {
        "setting": lambda value: "" if value == "defaults" else f"`{value}`",
        "uploaded_share": lambda value: f"uploads {value:.2f} of the model",
        "uploaded_bytes_a_token": lambda value: f"uploads {value / 1e9:.2f} GB a token",
        "chosen_bytes_a_token": lambda value: f"chooses {value / 1e9:.2f} GB",
    }
    return "; ".join(filter(None, (show(details[key]) for key, show in formats.items() if key in details)))


def _contenders(comparison: dict[str, Any]) -> str:
    rows = []
    for name, figure in comparison["figures"].items():
        spread = f"{number(figure['low'])} to {number(figure['high'])}"
        notes = _notes(comparison["details"].get(name, {}))
        rows.append([name, number(figure["median"]), spread, str(len(figure["samples"])), notes])
    rows += [[name, "none", "", "", f"`{why.replace('`', '')}`"] for name, why in comparison["failed"].items()]
    return _table([comparison["title"], comparison["unit"], "range", "rounds", "notes"], rows)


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

    return _table(["what", "measured", "ratio", "range", "of"], map(row, comparison["results"]))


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
    return _table(["parts", "date", "machine", "model", "versions"], ([", ".join(n), *r] for r, n in runs.items()))


def hosts(results: Results) -> str:
    rows = []
    for host, r in {"the table above": results, **results.other_hosts}.items():
        peer = r.fastest_peer("warm")
        ours = (f"{number(r.median('warm', name))} ({r.ratio('warm', name, peer):.2f})" for name in (RAW, PACKED))
        rows.append([host, number(r.median("warm", LINK)), f"{peer}, {number(r.median('warm', peer))}", *ours])
    return _table(["host", "the link, GB/s", "the fastest peer", f"{RAW} (times that peer)", PACKED], rows)


def bars(r: Results) -> str:
    def limit(name: str) -> Callable[[], float]:
        return lambda: r.limit(name).get("ratio", 0)

    def ratio(key: str, name: str, other: str | None = None) -> Callable[[], float]:
        return lambda: r.ratio(key, name, other or r.fastest_peer(key))

    half, socket = "Decoding with VRAM half the model", ("socket-50", "tierstore, connected", "tierstore, embedded")
    targets = [
        ("RAM to VRAM", "the link", 0.95, limit("RAM tier to VRAM")),
        ("The same, packed", "the link", 1.35, limit("RAM tier to VRAM, packed")),
        ("Page cache to VRAM, first load, start-up counted", "the link", 0.75, limit("page cache to VRAM, first load")),
        ("Cold load", "the disk", 0.90, limit("cold file to VRAM")),
        ("The same, packed", "the disk", 1.25, limit("cold file to VRAM, packed")),
        ("Warm load from Python", "the fastest peer", 1, ratio("warm", RAW)),
        ("The same, packed", "the fastest peer", 1.15, ratio("warm", PACKED)),
        (half, "the link's limit, for the bytes that it moves", 0.92, lambda: r.link_use("offload-50", RAW)),
        ("The same", "accelerate", 8, ratio("offload-50", RAW, ACCELERATE)),
        ("The same, packed", "accelerate", 12, ratio("offload-50", PACKED, ACCELERATE)),
        ("The same, packed", "the hand-written overlap", 1.3, ratio("offload-50", PACKED, OVERLAP)),
        ("The same, raw, through the socket", "embedded", 0.90, ratio(*socket)),
    ]
    rows = []
    for work, beside, target, measure in targets:
        try:
            value = measure()
            rows.append([work, beside, f"{target:.2f}", f"{value:.2f}" + ("" if value >= target else " (missed)")])
        except NoFigureError:
            rows.append([work, beside, f"{target:.2f}", "not measured"])
    return _table(["work", "as a multiple of", "target", "measured"], rows)


def headline(r: Results) -> str:
    lines = [
        ("Loading from the page cache", "warm", RAW, []),
        ("Loading from the disk", "cold", RAW, []),
        ("Decoding with VRAM half the model", "offload-50", RAW, [OVERLAP, ACCELERATE]),
        ("Decoding with a quarter of the experts in VRAM", "experts", RAW, [ACCELERATE]),
        ("Swapping to another model", "swap", RAW, ["pinned copies, .to()", "from_pretrained"]),
        (
            "Having the weights after a restart, beside `tierctl serve`",
            "restart",
            "tierstore, connected",
            ["from_pretrained"],
        ),
    ]
    rows = []
    for work, key, ours, rivals in lines:
        figures = r.comparison(key).get("figures", {})
        try:
            measured = f"{number(r.median(key, ours))} {r.comparison(key)['unit']}"
            rivals = rivals or list(dict.fromkeys([r.fastest_peer(key), "safetensors"]))
        except NoFigureError:
            continue
        if PACKED in figures:
            measured += f"; packed, {number(r.median(key, PACKED))}"
        rows.append([work, measured, "; ".join(f"{n}: {number(r.median(key, n))}" for n in rivals if n in figures)])
    return _table(["work", "tierstore", "beside"], rows)
