"""The comparison with the peers, as a dry run on the CPU."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tierstore

BENCH = Path(__file__).parents[2] / "bench" / "python"


def test_a_dry_run_measures_each_contender_and_survives_broken_peers(tmp_path):
    if not shutil.which(os.environ.get("TIERCTL", "tierctl")):
        pytest.skip("needs tierctl on the PATH, or in TIERCTL")
    (tmp_path / "fastsafetensors.py").write_text("import os\nos._exit(7)\n")
    (tmp_path / "runai_model_streamer.py").write_text("raise ImportError('no such library')\n")
    (tmp_path / "instanttensor.py").write_text(
        """
import contextlib, enum, types, safetensors.torch
Backend = enum.Enum("Backend", "MMAP URING_BUFFERED")

@contextlib.contextmanager
def safe_open(paths, *_, **__):
    tensors = safetensors.torch.load_file(paths[0])
    tensors["lm_head.weight"] = tensors["lm_head.weight"].flip(0)
    yield types.SimpleNamespace(tensors=tensors.items)
"""
    )
    out = tmp_path / "out.json"
    out.write_text(json.dumps({"parts": {"limits": "an earlier run"}}))
    paths = os.pathsep.join([str(tmp_path), str(Path(tierstore.__file__).parents[1])])
    if not hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        pytest.skip("the experts' part uses graphs, which need a later PyTorch")
    parts = ["warm", "offload", "experts", "socket", "swap"]
    command = [sys.executable, BENCH / "compare.py", "--device=cpu", "--quick", "--out", out, "--only", *parts]
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr

    saved = json.loads(out.read_text())["parts"]
    assert saved.pop("limits") == "an earlier run"
    assert all(part["dry_run"] for part in saved.values())
    comparisons = {c["key"]: c for part in saved.values() for c in part["comparisons"]}
    ours, served = {"tierstore", "tierstore, packed"}, {"tierstore, embedded", "tierstore, connected"}
    assert {key: set(c["figures"]) for key, c in comparisons.items()} == {
        "warm": {"the link", "safetensors", "transformers", *ours},
        "forward": {"transformers", "tierstore"},
        "generate": {"transformers", "tierstore"},
        "offload-50": {"ideal for raw bytes", "accelerate, disk", "hand-written overlap", *ours},
        "table-25": {"tierstore, packed on the link alone", *ours},
        "experts-25": ours,
        "prompt": {"all in VRAM", *ours},
        "experts-disk": {"tierstore"},
        "restart": {"from_pretrained", "tierstore, connected"},
        "socket-100": served,
        "socket-50": served,
        "swap": {"from_pretrained", "pinned copies, .to()", "tierstore"},
    }
    assert comparisons["warm"]["failed"] == {
        "fastsafetensors": "its process died with status 7",
        "Run:ai Model Streamer": "ImportError: no such library",
        "InstantTensor": "RuntimeError: 1 tensors differ from safetensors', such as lm_head.weight",
    }
    offload = comparisons["offload-50"]["details"]
    budget = offload["ideal for raw bytes"]["vram_bytes"]
    assert offload["hand-written overlap"]["vram_bytes"] <= budget


def test_a_worker_that_hangs_is_ended(run_python):
    script = f"""
        import signal, sys
        sys.path.insert(0, {str(BENCH)!r})
        from worker import Worker, WorkerError

        worker = Worker(lambda: iter(signal.pause, 0), timeout=0.01)
        try:
            next(worker)
        except WorkerError as error:
            print(error, worker._process.exitcode)
    """
    assert run_python(script).stdout == f"no answer in 0.01 s {-signal.SIGKILL}\n"


def test_a_mapped_file_is_not_taken_for_cold(tmp_path):
    import pagecache

    path = tmp_path / "weights"
    path.write_bytes(bytes(1 << 20))
    mapped = torch.from_file(str(path), size=1 << 20, dtype=torch.uint8)
    mapped.sum()
    with pytest.raises(RuntimeError, match="stays in the page cache"):
        pagecache.make_cold([path], patience=0)
