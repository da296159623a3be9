import os
import subprocess

import pytest
import tokenizers
import torch
import transformers
from manual import ROOT


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder that stands for /models/llama."""
    folder = tmp_path_factory.mktemp("llama")
    config = transformers.LlamaConfig(
        num_hidden_layers=8, hidden_size=64, intermediate_size=128, num_attention_heads=4, vocab_size=64
    )
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(token): token for token in range(config.vocab_size)}, unk_token="0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return folder


@pytest.fixture
def run(tmp_path):
    """Runs a program in a scratch folder, with no GPU, no hub, and no store to find but the test's."""

    def run(*command, status=0, stdin=""):
        env = {name: value for name, value in os.environ.items() if not name.startswith("TIERSTORE_")} | {
            "TIERSTORE_CACHE_DIR": str(tmp_path / "cache"),
            "TIERSTORE_SOCKET": str(tmp_path / "s"),
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
        }
        done = subprocess.run(command, cwd=tmp_path, env=env, input=stdin, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, f"{command}\n{done.stderr}"
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="session")
def go_build():
    """With the flags of `make lib`, so that only the linker has work to do."""

    def build(*arguments):
        command = ["go", "build", "-trimpath", "-buildmode=pie", "-buildvcs=false", "-ldflags=-s -w", *arguments]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
        assert done.returncode == 0, done.stderr

    return build


@pytest.fixture(scope="session")
def tierctl(go_build, tmp_path_factory):
    if given := os.environ.get("TIERCTL"):
        return os.path.abspath(given)
    built = tmp_path_factory.mktemp("bin") / "tierctl"
    go_build("-o", built, "./cmd/tierctl")
    return built
