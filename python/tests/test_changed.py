"""A checkpoint that changes while it is served gives the original bytes, or an error that names it."""

import pytest
import torch

import tierstore
from tierstore import _batches


@pytest.fixture
def path(change, layers_file, tmp_path):
    return change.prepare(layers_file, tmp_path / "m.safetensors")


def test_leases(change, path, layers, device):
    budget = {"ram": "4MiB"} if device == "cpu" else {"vram": "4MiB"}
    with tierstore.Store(device, **budget) as store:
        model = store.load(path)
        with model.acquire("layers.0") as lease:
            held = lease["layers.0.w"].torch().clone()  # on a GPU, the copy may still be queued
            change.apply()
            assert torch.equal(lease["layers.0.w"].torch(), held)
            assert torch.equal(held.cpu(), layers["layers.0.w"])
        model.sleep("nvme")
        for _ in range(2):
            with change.outcome(), model.acquire("layers.3") as lease:
                assert torch.equal(lease["layers.3.w"].torch().cpu(), layers["layers.3.w"])


def test_load_file(change, path, layers, device, monkeypatch):
    split = _batches._split
    monkeypatch.setattr(_batches, "_split", lambda *arguments: change.apply() or split(*arguments))
    with change.outcome():
        torch.testing.assert_close(tierstore.load_file(path, device), layers, rtol=0, atol=0, check_device=False)


def test_loaded_tensors_are_not_views_of_the_file(change, path, layers):
    loaded = tierstore.load_file(path)
    change.apply()
    torch.testing.assert_close(loaded, layers, rtol=0, atol=0)


def test_a_truncation_in_mid_read_is_no_signal_whenever_faulthandler_is_enabled(run_python, layers_file, tmp_path):
    script = """
        import faulthandler, os, shutil, sys, threading, numpy, tierstore

        original, path = sys.argv[1:]
        want = numpy.fromfile(original, "u1")[-4 << 20 :]

        def race(meanwhile):
            shutil.copy(original, path)
            with tierstore.Store("cpu", ram="4MiB") as store, store.load(path) as model:
                model.acquire("layers.3").release()
                meanwhile()
                truncating = threading.Thread(target=os.truncate, args=[path, 4096])
                truncating.start()
                try:
                    while True:
                        model.acquire("layers.2").release()
                        got = numpy.from_dlpack(model.acquire("layers.3")["layers.3.w"]).tobytes()
                        assert got == want.tobytes()
                except tierstore.ChangedError as error:
                    assert path in str(error), error
                truncating.join(timeout=60)

        for meanwhile in (lambda: None, faulthandler.enable, lambda: None, faulthandler.disable):
            race(meanwhile)
    """
    assert run_python(script, layers_file, tmp_path / "m.safetensors").stderr == ""
