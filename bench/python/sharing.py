"""Leasing from `tierctl serve`, beside a store in the same process."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from decoding import Decoder
from harness import Comparison, free_memory, timed

import tierstore


@contextmanager
def _server(vram: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "socket")
        command = [
            os.environ.get("TIERCTL", "tierctl"),
            "serve",
            "--device=cuda:0",
            f"--vram={vram}",
            f"--socket={socket}",
        ]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            try:
                while not socket.exists() and server.poll() is None:
                    time.sleep(0.02)
                time.sleep(0.05)
                yield socket
            finally:
                server.kill()


def _decode(name: str, folder: Path, vram: int, tokens: int, rounds: int) -> Comparison:
    result = Comparison(f"decoding through the socket, {name}", "tokens/s")
    with _server(vram) as socket, tierstore.Store("cuda", vram=vram) as own, tierstore.connect(socket) as shared:
        embedded, connected = (Decoder(tierstore.from_pretrained(folder, store=s), tokens, 4) for s in (own, shared))
        result.measure({"embedded": embedded.speed, "connected": connected.speed}, rounds)
        connected.check(embedded)
    return result


def _restart(folder: Path, vram: int, rounds: int) -> Comparison:
    """A new connection has nothing mapped, as a new process has; its imports and the driver's start are left out."""

    def plain() -> float:
        free_memory()
        return 1e3 * timed(lambda: transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cuda"))

    def mapped() -> float:
        began = time.perf_counter()
        with tierstore.connect(socket) as store:
            model = store.load(folder)
            with model.acquire(*(group.name for group in model.info.groups)):
                torch.cuda.synchronize()
                return 1e3 * (time.perf_counter() - began)

    result = Comparison("a restarted client has the weights", "ms")
    with _server(vram) as socket:
        mapped()  # the server loads them
        result.measure({"from_pretrained": plain, "connected": mapped}, rounds)
    return result


def compare(folder: Path, rounds: int) -> list[Comparison]:
    size = tierstore.inspect(folder).nbytes
    return [
        _restart(folder, size * 5 // 4, rounds),
        _decode("all resident", folder, size * 5 // 4, 40, rounds),
        _decode("VRAM half the model", folder, size // 2, 10, rounds),
    ]
