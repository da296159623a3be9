"""Remakes the tables and charts of the docs from bench/results/*.json, taking the latest run of each part.

A table goes between `<!-- bench:NAME -->` and `<!-- /bench -->`. NAME is a part, `machine`, `bars` or `headline`.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import tables
from bars import bars
from charts import chart

PAGES = ("README.md", "docs/benchmarks.md")
CHARTS = {
    "docs/loading.svg": ("warm", "cold"),
    "docs/offload.svg": ("offload-25", "offload-50", "offload-75"),
    "docs/vllm.svg": ("vllm-dense-1", "vllm-experts-25-1"),
}
SUMMARIES = {"machine": tables.machine, "bars": bars, "headline": tables.headline}
_BLOCK = re.compile(r"<!-- bench:(\S+) -->.*?<!-- /bench -->", re.DOTALL)


def _read(paths: Iterable[Path]) -> tables.Results:
    runs = []
    for path in sorted(paths):
        for name, part in json.loads(path.read_text())["parts"].items():
            if part["dry_run"]:
                raise SystemExit(f"{path}: the part {name} is from a dry run; remove it")
            runs.append((name, part))
    return tables.Results(dict(sorted(runs, key=lambda run: run[1]["date"])))


def _render(root: Path) -> dict[Path, str]:
    folder = root / "bench" / "results"
    results = _read(folder.glob("*.json"))
    unshown = set(results.parts)

    def fill(block: re.Match[str]) -> str:
        name = block[1]
        if block[0].count("<!-- bench:") > 1:
            raise SystemExit(f"the table {name} lacks its <!-- /bench -->")
        if name not in results.parts and name not in SUMMARIES:
            raise SystemExit(f"the docs ask for the table {name}, and bench/results has no such part")
        unshown.discard(name)
        table = SUMMARIES[name](results) if name in SUMMARIES else tables.part(results, name)
        return f"<!-- bench:{name} -->\n\n{table}\n\n<!-- /bench -->"

    files = {root / page: _BLOCK.sub(fill, (root / page).read_text()) for page in PAGES}
    if unshown:
        raise SystemExit(f"no page shows these parts: {', '.join(sorted(unshown))}; add their markers")
    for path, keys in CHARTS.items():
        if panels := [results.comparison(key) for key in keys if results.comparison(key).get("figures")]:
            files[root / path] = chart(panels)
    return files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is out of date")
    parser.add_argument("--root", type=Path, default=Path(__file__).resolve().parents[2], help="the repository")
    args = parser.parse_args()
    stale = {path: text for path, text in _render(args.root).items() if not path.exists() or path.read_text() != text}
    for path, text in stale.items():
        if args.check:
            print(f"{path} is out of date; run bench/python/report.py", file=sys.stderr)
        else:
            path.write_text(text)
            print(f"wrote {path}")
    return 1 if args.check and stale else 0


if __name__ == "__main__":
    sys.exit(main())
