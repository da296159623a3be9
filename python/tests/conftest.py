import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import tierstore


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TIERSTORE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def layers():
    """Four layers of 4 MiB, each a group."""
    generator = torch.Generator().manual_seed(0)
    return {f"layers.{i}.w": torch.randn(1024, 1024, generator=generator) for i in range(4)}


@pytest.fixture(scope="session")
def layers_file(layers, tmp_path_factory):
    path = tmp_path_factory.mktemp("layers") / "layers.safetensors"
    save_file(layers, path)
    return path


@pytest.fixture
def run_python():
    """Runs a script in a new interpreter that has not loaded the library."""

    def run(script, *arguments, status=0):
        paths = [str(Path(tierstore.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert result.returncode == status, result.stderr
        return result

    return run
