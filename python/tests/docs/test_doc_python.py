"""Runs the manual's Python."""

import gc
import shutil
import sys
import tempfile

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers
from manual import each_block

import tierstore

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def socket():
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket
        yield f"{folder}/s"


@pytest.fixture
def names(llama, socket):
    """What the blocks use without defining it."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(llama)
    with tierstore.Store(vram="64MiB", ram="64MiB", socket=socket) as store:
        names = {
            "tierstore": tierstore,
            "torch": torch,
            "store": store,
            "path": llama,
            "key": "merged",
            "input_ids": torch.tensor([[5, 9]], device=DEVICE),
            "x": torch.ones(1, 64, dtype=torch.bfloat16, device=DEVICE),
            "parameters": {name: tensor.clone() for name, tensor in plain.state_dict().items()},
            "merged": torch.nn.Linear(4, 4),
            "peft_model": peft.get_peft_model(plain, peft.LoraConfig(target_modules=["q_proj"])),
            "rows": 2,
            "columns": 8,
            "nbytes": 32,
            "pieces": [(offset, torch.ones(8, dtype=torch.bfloat16)) for offset in (0, 16)],
        }
        yield names
        names.clear()
        gc.collect(1)


@each_block("python")
def test_python_runs(block, llama, names, socket, tmp_path, monkeypatch):
    code = block.local(llama).replace('"cuda"', repr(DEVICE))
    compiled = compile("\n" * (block.line - 1) + code, block.page, "exec")
    if block.excuse:
        return
    shutil.copy(llama / "model.safetensors", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIERSTORE_SOCKET", socket)
    monkeypatch.setattr(sys, "argv", ["example.py", socket])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    exec(compiled, names)
