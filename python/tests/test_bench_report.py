"""The docs' tables and charts, which are made from the benchmarks' results."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

REPORT = Path(__file__).parents[2] / "bench" / "python" / "report.py"


def report(*arguments):
    return subprocess.run([sys.executable, REPORT, *arguments], capture_output=True, text=True, timeout=120)


def write_results(path, date="2000-01-02", dry_run=False, ours=30):
    medians = {"the link": 50, "safetensors": 4, "A & B": 40, "tierstore": ours, "tierstore, packed": 48}
    warm = {
        "key": "warm",
        "title": "Loading",
        "unit": "GB/s",
        "figures": {n: {"median": m, "low": m - 1, "high": m + 1, "samples": [m] * 3} for n, m in medians.items()},
        "details": {"A & B": {"setting": "threads=2"}},
        "failed": {"C": "it | crashed"},
    }
    ram = {"name": "RAM tier to VRAM", "unit": "GB/s", "value": 49, "against": "a copy", "limit": 50, "ratio": 0.98}
    limits = {"key": "limits", "results": [ram, {"name": "cold file to VRAM", "value": 0, "skipped": "no disk"}]}
    run = {
        "date": date,
        "dry_run": dry_run,
        "hardware": {"gpu": "a GPU", "cpu": "a CPU", "cores": 2},
        "model": {"name": "m", "bytes": 10**9},
        "versions": {"torch": "2"},
    }
    parts = {c["key"]: run | {"comparisons": [c]} for c in (warm, limits)}
    path.write_text(json.dumps({"parts": parts}))


def markers(*names):
    return "".join(f"Prose.\n<!-- bench:{name} -->\n<!-- /bench -->\n" for name in names)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "bench/results").mkdir(parents=True)
    (tmp_path / "docs").mkdir()
    write_results(tmp_path / "bench/results/a.json")
    (tmp_path / "README.md").write_text(markers("headline"))
    (tmp_path / "docs/benchmarks.md").write_text(markers("machine", "bars", "limits", "warm"))
    return tmp_path


def test_the_docs_match_the_committed_results():
    done = report("--check")
    assert done.returncode == 0, done.stderr


def test_tables_and_charts_show_the_latest_run(root):
    write_results(root / "bench/results/b.json", date="2000-01-01", ours=99)
    assert report("--root", root).returncode == 0
    page = (root / "docs/benchmarks.md").read_text()
    assert page.count("Prose.") == 4
    for row in (
        "| RAM to VRAM | the link | 0.95 | 0.98 |",
        "| Cold load | the disk | 0.90 | not measured |",
        "| Warm load from Python | the fastest peer | 1.00 | 0.75 (missed) |",
        "| The same, packed | the fastest peer | 1.15 | 1.20 |",
        "| A & B | 40.0 | 39.0 to 41.0 | 3 | `threads=2` |",
        "| C | none |  |  | `it \\| crashed` |",
    ):
        assert row in page
    assert "| 30.0 GB/s; packed, 48.0 | A & B: 40.0; safetensors: 4.00 |" in (root / "README.md").read_text()
    bars = ElementTree.parse(root / "docs/loading.svg").findall("{*}rect")[1:]
    assert [bar.get("class") for bar in bars] == ["limit", "ours", "peer", "ours", "peer"]
    assert float(bars[3].get("width")) / float(bars[0].get("width")) == pytest.approx(30 / 50, abs=0.001)


def test_a_time_is_set_beside_the_fastest_peer_that_uses_no_more_vram(root):
    path = root / "bench/results/a.json"
    results = json.loads(path.read_text())
    runs = {"all in VRAM": (60, 9), "tierstore": (120, 4), "tierstore, packed": (100, 4)}
    runs |= {"large": (70, 5), "small": (150, 3), "slow": (300, 3)}
    step = {
        "key": "diffusion-25",
        "title": "A step",
        "unit": "ms",
        "figures": {n: {"median": ms, "low": ms, "high": ms, "samples": [ms]} for n, (ms, _) in runs.items()},
        "details": {n: {"total_vram_bytes": gb * 10**9} for n, (_, gb) in runs.items()},
        "failed": {},
    }
    results["parts"]["warm"]["comparisons"].append(step)
    path.write_text(json.dumps(results))
    assert report("--root", root).returncode == 0
    page = (root / "docs/benchmarks.md").read_text()
    assert "| all in VRAM | 0.67 | 0.60 (missed) |" in page
    assert "| The same | the fastest peer that uses no more VRAM | 1.40 | 1.50 |" in page
    assert "| 120 ms; packed, 100 | small: 150 |" in (root / "README.md").read_text()

    lower = json.loads(json.dumps(step)) | {"key": "diffusion-10"}
    lower["details"]["large"]["total_vram_bytes"], lower["figures"]["large"]["median"] = 4 * 10**9, 140
    results["parts"]["warm"]["comparisons"].append(lower)
    path.write_text(json.dumps(results))
    assert report("--root", root).returncode == 0
    assert "| 120 ms; packed, 100 | large: 140 |" in (root / "README.md").read_text()


def test_check_fails_once_the_results_change(root):
    report("--root", root)
    assert report("--root", root, "--check").returncode == 0
    write_results(root / "bench/results/a.json", ours=31)
    done = report("--root", root, "--check")
    assert done.returncode == 1
    assert all(name in done.stderr for name in ("README.md", "benchmarks.md", "loading.svg"))


def test_a_dry_run_is_refused(root):
    write_results(root / "bench/results/a.json", dry_run=True)
    assert "from a dry run" in report("--root", root).stderr


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        (markers("limits"), "no page shows these parts: warm"),
        (markers("limits", "warm", "swap"), "has no such part"),
        ("<!-- bench:warm -->\n" + markers("limits"), "lacks its"),
    ],
)
def test_markers_must_match_the_parts(root, page, complaint):
    (root / "docs/benchmarks.md").write_text(page)
    done = report("--root", root)
    assert done.returncode == 1
    assert complaint in done.stderr
