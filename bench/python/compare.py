"""Measures tierstore beside what PyTorch users have today, on one GPU, and prints JSON.

tierctl bench --write-reference /nvme/reference
python bench/python/compare.py /nvme/reference
"""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import decoding
import loading
import sharing
import torch
from harness import Comparison, free_memory

PARTS: dict[str, Callable[[Path, int], list[Comparison]]] = {
    "load": loading.compare,
    "dense": decoding.dense,
    "sharing": sharing.compare,
    "mixture": lambda _, rounds: decoding.mixture(rounds),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a causal language model in safetensors")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "the comparison needs an NVIDIA GPU, and PyTorch sees none\n")

    # cuDNN's attention builds a plan for each new length, at the cost of whichever contender gets there first.
    torch.backends.cuda.enable_cudnn_sdp(False)
    results = []
    for part in args.only:
        results += [comparison.summary() for comparison in PARTS[part](args.folder, args.rounds)]
        free_memory()
    report = {
        "gpu": torch.cuda.get_device_name(),
        "cores": len(os.sched_getaffinity(0)),
        "versions": {name: version(name) for name in ("torch", "transformers", "accelerate", "safetensors")},
        "rounds": args.rounds,
        "results": results,
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
