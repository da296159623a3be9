"""The docs' bar charts, in SVG."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import Any

from tables import DISK, LIMIT, LINK, RESIDENT, WHOLE, number

_WIDTH, _MARGIN, _LABELS, _LONGEST, _ROW = 720, 20, 190, 450, 22

# A chart has a ground of its own, since the page's theme need not be the one that the browser reports.
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title { font-weight: 600; font-size: 14px }
.ground { fill: #fff; stroke: #d1d9e0 }
.ours { fill: #0969da } .peer { fill: #9aa4af } .limit { fill: none; stroke: #6e7781; stroke-dasharray: 3 2 }
.range { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .ground { fill: #0d1117; stroke: #3d444d }
  .ours { fill: #4493f8 } .peer { fill: #656c76 } .range { stroke: #e6edf3 }
}
"""


def _bar(name: str, figure: dict[str, Any], scale: float, y: int) -> list[str]:
    kind = "ours" if name.startswith("tierstore") else "limit" if name in (LINK, DISK, LIMIT) else "peer"
    low, high = (_LABELS + figure[end] * scale for end in ("low", "high"))
    return [
        f'<text x="{_LABELS - 10}" y="{y + 12}" text-anchor="end">{escape(name)}</text>',
        f'<rect class="{kind}" x="{_LABELS}" y="{y}" width="{figure["median"] * scale:.1f}" height="15" rx="2"/>',
        f'<path class="range" d="M{low:.1f} {y + 7.5}H{high:.1f}"/>',
        f'<text x="{high + 7:.1f}" y="{y + 12}">{number(figure["median"])}</text>',
    ]


def chart(comparisons: Sequence[dict[str, Any]]) -> str:
    """Draw a panel for each comparison, on a scale of its own: a bar is a median, and a line spans the rounds."""
    shapes, y = [], _MARGIN
    for comparison in comparisons:
        # Beside a resident model, all that offload would look alike.
        figures = {name: figure for name, figure in comparison["figures"].items() if name not in (RESIDENT, WHOLE)}
        title = escape(f"{comparison['title']}, {comparison['unit']}")
        shapes.append(f'<text class="title" x="{_MARGIN}" y="{y + 12}">{title}</text>')
        y += _ROW + 4
        scale = _LONGEST / max(figure["high"] for figure in figures.values())
        for name in sorted(figures, key=lambda name: -figures[name]["median"]):
            shapes += _bar(name, figures[name], scale, y)
            y += _ROW
        y += 14
    label = escape("; ".join(comparison["title"] for comparison in comparisons))
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" viewBox="0 0 {_WIDTH} {y}" role="img">',
        f"<title>{label}</title>",
        f"<style>{_STYLE}</style>",
        f'<rect class="ground" x="0.5" y="0.5" width="{_WIDTH - 1}" height="{y - 1}" rx="6"/>',
    ]
    return "\n".join([*head, *shapes, "</svg>\n"])
