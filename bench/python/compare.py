"""Measures tierstore beside the limits and its peers, on one GPU, and merges the figures into a JSON file.

  pip install -r bench/python/requirements.txt
  python bench/python/compare.py                     # writes the reference model first
  python bench/python/compare.py /models/llama --only warm cold
  python bench/python/report.py                      # remakes the tables and charts of the docs

It runs tierctl from $TIERCTL or the PATH. The status is 1 if a part failed, or if tierstore has no figure in one.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import platform
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import datetime, timezone
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

# Otherwise an import that asks whether there is a GPU starts the driver, which does not survive a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import dfloat
import diffusion
import experts
import graphs
import loading
import offload
import quantized
import serving
import sharing
import swap
import torch
import transformers.modeling_utils  # once, rather than in every worker
from harness import Setup, run_tierctl, say
from models import write_small
from worker import Worker, WorkerError

import tierstore

RESULTS = Path(__file__).resolve().parents[1] / "results" / "latest.json"
PEERS = "torch transformers accelerate safetensors fastsafetensors runai-model-streamer instanttensor"
PEERS += " bitsandbytes dfloat11 diffusers flextensor mmgp vllm"
CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
TIMEOUT = 3600


def _limits(setup: Setup) -> Iterator[dict[str, Any]]:
    device = setup.device if setup.on_gpu else "sim"
    report = json.loads(run_tierctl("bench", setup.folder, "--json", "--device", device, "--rounds", setup.rounds))
    yield {"key": "limits", "title": "Beside the limits", "results": report["results"]}


PARTS: dict[str, Callable[[Setup], Iterator[dict[str, Any]]]] = {
    "limits": _limits,
    "warm": loading.warm,
    "cold": loading.cold,
    "offload": offload.compare,
    "graphs": graphs.compare,
    "compiled": graphs.compiled,
    "dfloat11": dfloat.compare,
    "experts": experts.compare,
    "four-bits": quantized.four_bits,
    "diffusion": diffusion.compare,
    "vllm-load": serving.loading,
    "vllm-dense": serving.dense,
    "vllm-experts": serving.mixture,
    "vllm-fp8": serving.fp8,
    "socket": sharing.compare,
    "swap": swap.compare,  # last, since the disk stays busy with its copies
}


def _prepare(setup: Setup) -> Iterator[dict[str, Any]]:
    """Write the model if there is none, and describe the run."""
    if setup.on_gpu and not torch.cuda.is_available():
        raise WorkerError("PyTorch sees no GPU; `--device cpu --quick` is a dry run")
    if not setup.folder.exists() and setup.quick:
        write_small(setup.folder, setup.device)
    elif not setup.folder.exists():
        run_tierctl("bench", "--write-reference", setup.folder)
    versions = {"tierstore": tierstore.__version__, "python": platform.python_version()}
    for name in PEERS.split():
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    hardware = {
        "gpu": torch.cuda.get_device_name() if setup.on_gpu else "none: a dry run on the CPU",
        "cpu": cpu.get("model name", platform.machine()),
        "cpu_caches": [size.read_text().strip() for size in sorted(CACHES.glob("index*/size"))],
        "cores": len(os.sched_getaffinity(0)),
        "ram_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "kernel": platform.release(),
    }
    yield {
        "dry_run": setup.quick or not setup.on_gpu,
        "hardware": hardware,
        "versions": versions | {"cuda": torch.version.cuda},
        "model": {"name": setup.folder.name, "bytes": setup.size},
        "rounds": setup.rounds,
    }


def _save(out: Path, name: str, part: dict[str, Any]) -> None:
    parts = json.loads(out.read_text())["parts"] if out.exists() else {}
    out.parent.mkdir(parents=True, exist_ok=True)
    draft = out.with_suffix(".tmp")
    draft.write_text(json.dumps({"parts": parts | {name: part}}, indent=1) + "\n")
    draft.replace(out)


def _show(comparison: dict[str, Any]) -> None:
    say(comparison["title"])
    for name, figure in comparison.get("figures", {}).items():
        say(f"  {name}: {figure['median']:.2f} {comparison['unit']} ({figure['low']:.2f} to {figure['high']:.2f})")
    for name, why in comparison.get("failed", {}).items():
        say(f"  {name}: no figure: {why}")


def _run(name: str, setup: Setup, described: dict[str, Any], out: Path) -> bool:
    """Run a part, saving after each of its comparisons, and return whether it has all of tierstore's figures."""
    began = time.monotonic()
    part = described | {"date": datetime.now(timezone.utc).isoformat(timespec="seconds"), "comparisons": []}
    with closing(Worker(lambda: PARTS[name](setup), TIMEOUT, leader=True)) as worker:
        try:
            for comparison in worker:
                _show(comparison)
                part["comparisons"].append(comparison)
                _save(out, name, part | {"error": "it was interrupted"})
        except WorkerError as error:
            part["error"] = str(error)
    part["seconds"] = round(time.monotonic() - began, 1)
    _save(out, name, part)
    say(f"== {name}: {part['seconds']} s" + (f", failed: {part['error']}" if "error" in part else ""))
    failed = [contender for comparison in part["comparisons"] for contender in comparison.get("failed", ())]
    return "error" not in part and not any(contender.startswith("tierstore") for contender in failed)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", help="a causal language model in safetensors")
    parser.add_argument("--mixture", type=Path, help="a mixture of experts; by default one is written")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    parser.add_argument("--rounds", type=int, help="default 5; what takes seconds a round stops after 3")
    parser.add_argument("--quick", action="store_true", help="a dry run: one short round, by default of a small model")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a dry run")
    parser.add_argument("--out", type=Path, help="default bench/results/latest.json; a dry run must name another")
    parser.add_argument("--scratch", type=Path, help="a folder on the model's disk, with room for four times the model")
    args = parser.parse_args()
    for folder in filter(None, (args.folder, args.mixture)):
        if not any(folder.glob("*.safetensors")):
            parser.error(f"{folder} holds no .safetensors file")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not args.out and (args.quick or args.device == "cpu"):
        parser.error("a dry run needs --out, so that it replaces no real figures")
    return args


def main() -> int:
    args = _arguments()
    # Leave as on Ctrl-C, which ends the workers too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    transformers.logging.disable_progress_bar()
    # cuDNN's attention builds a plan for each new length, at the cost of whichever contender gets there first.
    torch.backends.cuda.enable_cudnn_sdp(False)
    gc.freeze()  # a worker's collections would otherwise walk, and so copy, all that was imported
    with tempfile.TemporaryDirectory(prefix="tierstore-compare-", dir=args.scratch) as scratch:
        folder = args.folder or Path(scratch, "small" if args.quick else "reference")
        device = "cuda:0" if args.device == "cuda" else "cpu"
        rounds, mixture = args.rounds or (1 if args.quick else 5), args.mixture or Path(scratch, "mixture")
        setup = Setup(folder.resolve(), Path(scratch), device, rounds, args.quick, mixture.resolve())
        os.environ["TIERSTORE_CACHE_DIR"] = str(setup.cache)
        try:
            with closing(Worker(lambda: _prepare(setup), TIMEOUT, leader=True)) as worker:
                described = next(worker)
        except WorkerError as error:
            say(str(error))
            return 1
        if described["dry_run"]:
            say("This is a dry run: its figures say nothing of speed.")
        outcomes = [_run(name, setup, described, args.out or RESULTS) for name in args.only]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
