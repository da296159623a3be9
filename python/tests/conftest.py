import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from contextlib import nullcontext
from pathlib import Path

import bytecode_cache  # noqa: F401
import pytest
import torch
from safetensors.torch import save_file

import tierstore


def pytest_configure():
    # A shell has its background jobs ignore SIGINT, and their children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The models are tiny, and spinning threads slow whatever runs beside them.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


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


class Change:
    """What befalls a checkpoint in use."""

    def __init__(self, kind):
        self.kind = kind

    def prepare(self, original, path):
        """Copy a file, and make it old: times are coarse, so a change in the tick of its writing might not show."""
        self.path = Path(shutil.copy(original, path))
        os.utime(self.path, (0, 0))
        return self.path

    def apply(self):
        data = self.path.read_bytes()
        other = data[: 8 + int.from_bytes(data[:8], "little")].ljust(len(data), b"\1")
        if self.kind == "truncated":
            os.truncate(self.path, len(data) // 8)
        elif self.kind == "overwritten":
            self.path.write_bytes(other)
        elif self.kind == "replaced":
            self.path.with_name("new").write_bytes(other)
            self.path.with_name("new").replace(self.path)
        else:
            self.path.unlink()

    def outcome(self):
        """Expect an error that names the file, unless the open file has kept its bytes."""
        if self.kind in ("replaced", "deleted"):
            return nullcontext()
        return pytest.raises(tierstore.ChangedError, match=re.escape(str(self.path)))


@pytest.fixture(params=["truncated", "overwritten", "replaced", "deleted"])
def change(request):
    return Change(request.param)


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
