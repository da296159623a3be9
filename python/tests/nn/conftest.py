import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import transformers
from nn_models import aligned, budget, build, config_of, nbytes

import tierstore

transformers.logging.disable_progress_bar()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def without_cpu_repacking(monkeypatch):
    """bitsandbytes repacks four-bit weights at their first call, but only on a CPU with AVX-512 BF16."""
    with contextlib.suppress(ImportError):
        monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Return the folder of a random model, which is built once and must not be changed."""
    folders = {}

    def folder(family, device):
        if (family, device) not in folders:
            folders[family, device] = tmp_path_factory.mktemp(family)
            build(config_of(family, device)).save_pretrained(folders[family, device])
        return folders[family, device]

    return folder


@pytest.fixture
def load(device, cache):
    """Load a folder twice: streamed, under a budget that is a share of its weights, and plainly."""

    def both(folder, share=0.5, **options):
        architecture = transformers.AutoConfig.from_pretrained(folder).architectures[0]
        plain = aligned(getattr(transformers, architecture).from_pretrained(folder, **options).to(device))
        limits = budget(device, int(nbytes(plain) * share))
        return tierstore.from_pretrained(folder, device=device, cache_dir=cache, **limits, **options), plain

    return both


@pytest.fixture
def llama(saved, load, device):
    return load(saved("llama", device))


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    if given := os.environ.get("TIERCTL"):
        return os.path.abspath(given)
    root, built = Path(__file__).parents[3], tmp_path_factory.mktemp("bin") / "tierctl"
    if not shutil.which("go") or not (root / "go.mod").exists():
        pytest.skip("needs $TIERCTL, or Go to build it")
    subprocess.run(["go", "build", "-o", built, "./cmd/tierctl"], cwd=root, check=True, timeout=280)
    return built


@pytest.fixture
def socket(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket
        monkeypatch.setenv("TIERSTORE_SOCKET", f"{folder}/s")
        yield Path(folder, "s")
