"""Leasing from `tierctl serve`, beside a store in the same process."""

from __future__ import annotations

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pagecache
import safetensors.torch
from decoder import Decoder, check, plain_model
from harness import Comparison, Setup, free_memory, synchronize, tierctl, timed
from loading import checksum

import tierstore


@contextmanager
def _server(setup: Setup, budget: int) -> Iterator[Path]:
    shape = [f"--device={setup.device}", f"--vram={budget}"] if setup.on_gpu else ["--device=none", f"--ram={budget}"]
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "socket")
        with subprocess.Popen(tierctl("serve", *shape, f"--socket={socket}"), stderr=subprocess.DEVNULL) as server:
            try:
                while subprocess.run(tierctl("stats", f"--socket={socket}"), capture_output=True).returncode:
                    if server.poll() is not None:
                        raise RuntimeError(f"tierctl serve ended with status {server.returncode}")
                    time.sleep(0.02)
                yield socket
            finally:
                server.kill()


def _decode(setup: Setup, result: Comparison, socket: Path, budget: int, tokens: int, plain: Decoder) -> dict[str, Any]:
    with tierstore.Store(**setup.store_options(budget)) as own, tierstore.connect(socket) as shared:
        decoders = {
            name: Decoder(setup, tierstore.from_pretrained(setup.folder, store=store), tokens, warm_up=4)
            for name, store in (("tierstore, embedded", own), ("tierstore, connected", shared))
        }
        result.contenders = {name: decoder.speed for name, decoder in decoders.items()}
        result.measure(setup.rounds)
        check(result, decoders, plain)
    return result.summary()


def _check_lease(setup: Setup, lease: tierstore.Lease) -> None:
    for file in setup.files:
        for name, want in safetensors.torch.load_file(file, setup.device).items():
            if checksum(lease[name].torch()) != checksum(want):
                raise RuntimeError(f"{name} differs from safetensors'")


def _restart(setup: Setup, socket: Path) -> dict[str, Any]:
    """A new connection has nothing mapped, as a new process has; its imports and the driver's start are left out."""

    def reloaded() -> float:
        free_memory()
        return 1e3 * timed(lambda: plain_model(setup))[0]

    def mapped(checked: bool = False) -> float:
        began = time.perf_counter()
        with tierstore.connect(socket) as store:
            model = store.load(setup.folder)
            with model.acquire(*(group.name for group in model.info.groups)) as lease:
                synchronize()
                milliseconds = 1e3 * (time.perf_counter() - began)
                if checked:
                    _check_lease(setup, lease)
                return milliseconds

    mapped()  # the server loads them
    result = Comparison("restart", "A restarted client has the weights", "ms")
    result.contenders = {"from_pretrained": reloaded, "tierstore, connected": mapped}
    result.measure(setup.rounds)
    with result.attempt("tierstore, connected"):
        mapped(checked=True)
    return result.summary()


def compare(setup: Setup) -> Iterator[dict[str, Any]]:
    pagecache.make_warm(setup.files)
    plain = Decoder(setup, plain_model(setup), tokens=1, warm_up=0)
    with _server(setup, roomy := setup.size * 5 // 4 + (64 << 20)) as socket:
        yield _restart(setup, socket)
    # A new server: that one keeps the model in other groups than from_pretrained's, and so would lack room for both.
    with _server(setup, roomy) as socket:
        result = Comparison("socket-100", "Decoding through the socket, all resident", "tokens/s")
        yield _decode(setup, result, socket, roomy, 40, plain)
    with _server(setup, half := setup.size // 2) as socket:
        result = Comparison("socket-50", "Decoding through the socket, with 50% of the model in VRAM", "tokens/s")
        yield _decode(setup, result, socket, half, 8, plain)
