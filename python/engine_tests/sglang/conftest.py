"""The real SGLang, on the CPU."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
import tomllib

HERE = Path(__file__).parent
ROOT = HERE.parents[2]

_scratch = tempfile.TemporaryDirectory()


def _install_plugins():
    """Declare the package's own entry point and the tests', as installing would."""
    group = "sglang.srt.plugins"
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][group]
    points["on_cpu"] = "sglang_on_cpu:register"
    info = Path(_scratch.name, "tierstore-0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Name: tierstore\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, points.items())]))
    paths = [_scratch.name, str(HERE), str(ROOT / "python")]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])])


_install_plugins()
os.environ |= {
    # Left alone, the engines report their use, and probe for an outside address.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCH_COMPILE_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "SGLANG_CACHE_DIR": f"{_scratch.name}/sglang",
}


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIERSTORE_CACHE_DIR", str(tmp_path / "cache"))
