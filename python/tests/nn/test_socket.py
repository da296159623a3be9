"""tierctl sees inside a process that embeds a store."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from nn_models import budget, greedy, logits, tokens

import tierstore


@pytest.fixture
def tierctl(program, socket):
    def run(*arguments):
        result = subprocess.run([program, *arguments, "--json"], capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def open_half(folder, device, socket):
    size = (folder / "model.safetensors").stat().st_size // 2
    return tierstore.from_pretrained(folder, device=device, socket=socket, **budget(device, size)), size


def test_a_generating_process_is_inspected(saved, device, socket, tierctl, tmp_path):
    model, size = open_half(saved("llama", device), device, True)
    ids, top = tokens(device), "vram" if device == "cuda" else "ram"
    want, stop, trace = greedy(model, ids).sequences, threading.Event(), tmp_path / "trace.jsonl"

    def generate():
        while not stop.is_set():
            assert torch.equal(greedy(model, ids).sequences, want)

    with ThreadPoolExecutor(1) as pool:
        generating = pool.submit(generate)
        try:
            rates = tierctl("stats", "--rates")
            status = tierctl("ls")
            tierctl("trace", trace, "--duration", "1s")
            assert tierctl("budget", f"--{top}", str(3 * size))[f"{top}_budget_bytes"] == 3 * size
        finally:
            stop.set()
        generating.result(timeout=60)

    assert rates["device"] == model.tierstore.store.device
    assert rates["per_sec"]["layers_loaded"] > 0
    assert 0 < sum(m[f"{top}_bytes"] for m in status["models"]) <= size
    assert '"acquire"' in trace.read_text()
    assert tierctl("stats")["nvme_bytes"] > size
    model.tierstore.close()
    assert not socket.exists()


def test_unloading_from_outside_gives_a_clear_error(saved, device, socket, tierctl):
    model, _ = open_half(saved("llama", device), device, socket)
    logits(model, tokens(device))
    for listed in tierctl("ls")["models"]:
        tierctl("unload", listed["name"])
    with pytest.raises(tierstore.ClosedError, match="unloaded"):
        logits(model, tokens(device))
    model.tierstore.close()


def test_a_live_socket_is_not_taken_over(socket):
    with tierstore.Store("cpu", socket=socket), pytest.raises(tierstore.Error, match="in use by another server"):
        tierstore.Store("cpu", socket=True)
