"""Processes that lease one copy of the weights from `tierctl serve`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from nn_models import aligned, assert_same, logits, nbytes, tokens

import tierstore

SECOND_PROCESS = """
import json, sys, torch, tierstore
folder, device, given = sys.argv[1:]
ids, want = (tensor.to(device) for tensor in torch.load(given))
torch.nn.functional.linear(want, want[0])  # makes the context, and loads its libraries

def beyond_activations():
    free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
    return total - free - (torch.cuda.memory_reserved() if device == "cuda" else 0)

before = beyond_activations()
model = tierstore.from_pretrained(folder, store=tierstore.connect())
model.tierstore.wake()
with model.tierstore.model.acquire(*(group.name for group in model.tierstore.model.info.groups)):
    added = beyond_activations() - before
with torch.no_grad():
    print(json.dumps({"same": torch.equal(model(ids).logits, want), "added": added}))
"""


@pytest.fixture
def serve(program, socket, device, cache):
    servers = []

    def start(size):
        flags = ["--device=cuda:0", f"--vram={size}"] if device == "cuda" else ["--device=none", f"--ram={size}"]
        servers.append(subprocess.Popen([program, "serve", f"--cache-dir={cache}", *flags], stderr=subprocess.DEVNULL))
        deadline = time.monotonic() + 60
        while servers[-1].poll() is None and time.monotonic() < deadline:
            try:
                return servers[-1], tierstore.connect(socket)
            except tierstore.DisconnectedError:
                time.sleep(0.02)
        pytest.fail("the server did not start")

    yield start
    for server in servers:
        server.kill()
        server.wait(timeout=60)


def plain_model(folder, device):
    return aligned(transformers.AutoModelForCausalLM.from_pretrained(folder).to(device))


def test_two_processes_share_one_copy(saved, device, serve, tmp_path):
    folder, ids = saved("llama", device), tokens(device)
    plain = plain_model(folder, device)
    _, store = serve(4 * nbytes(plain))
    assert_same(tierstore.from_pretrained(folder, store=store), plain, ids)
    before = store.stats()

    torch.save((ids, logits(plain, ids)), tmp_path / "given.pt")
    env = os.environ | {"PYTHONPATH": str(Path(tierstore.__file__).parents[1])}
    command = [sys.executable, "-c", SECOND_PROCESS, folder, device, tmp_path / "given.pt"]
    second = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert second.returncode == 0, second.stderr
    report = json.loads(second.stdout)
    print(f"the second process added {report['added']} bytes of VRAM to map {nbytes(plain)}")
    assert report["same"]
    assert report["added"] < nbytes(plain) / 4
    after = store.stats()
    for figure in ("nvme_bytes", "bytes_uploaded", "vram_used_bytes"):
        assert after[figure] == before[figure]


@pytest.mark.parametrize(("family", "tolerance"), [("llama", 0.0), ("mixtral", 1e-5)])
def test_a_client_streams(saved, device, serve, family, tolerance):
    plain = plain_model(saved(family, device), device)
    _, store = serve(nbytes(plain) // 2)
    assert_same(tierstore.from_pretrained(saved(family, device), store=store), plain, tokens(device), tolerance)
    assert store.stats()["vram_evictions" if device == "cuda" else "ram_evictions"] > 0


def test_a_file_changes_under_a_client(change, layers_file, layers, serve, tmp_path):
    _, store = serve(4 << 20)
    model = store.load(change.prepare(layers_file, tmp_path / "m.safetensors"))
    with model.acquire("layers.0") as lease:
        change.apply()
        assert torch.equal(lease["layers.0.w"].torch().cpu(), layers["layers.0.w"])
    model.sleep("nvme")
    with change.outcome(), model.acquire("layers.3") as lease:
        assert torch.equal(lease["layers.3.w"].torch().cpu(), layers["layers.3.w"])
    store.close()


def test_a_dead_server_is_a_clear_error_and_a_new_one_serves(saved, device, serve):
    folder, ids = saved("llama", device), tokens(device)
    plain = plain_model(folder, device)
    for _ in range(2):
        server, store = serve(nbytes(plain) // 2)
        model = tierstore.from_pretrained(folder, store=store)
        assert torch.equal(logits(model, ids), logits(plain, ids))
        server.kill()
        server.wait(timeout=60)
        with pytest.raises(tierstore.DisconnectedError, match="connect again"):
            model(ids)
        store.close()
