"""Every dtype and odd shape, through DLPack, the loaders and publishing."""

import json
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch

import tierstore
from tierstore import Group, Store, TensorInfo, _batches, _torch


def raw(tensor):
    return tensor.cpu().reshape(-1).view(torch.uint8).tolist()


def assert_same(got, want, device="cpu"):
    assert got.keys() == want.keys()
    for name, tensor in got.items():
        assert (tensor.dtype, tensor.shape, tensor.device.type) == (want[name].dtype, want[name].shape, device), name
        assert raw(tensor) == raw(want[name]), name


def leased(model):
    with model.acquire(*(group.name for group in model.info.groups)) as lease:
        return {tensor.name: tensor.torch() for tensor in lease.tensors}


@pytest.fixture
def tensors():
    def random(dtype):
        return torch.randint(2 if dtype == torch.bool else 256, (3, 5 * dtype.itemsize), dtype=torch.uint8).view(dtype)

    odd = {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3), "é \U0001f600": torch.ones(1)}
    return {name: random(dtype) for name, dtype in _torch._TORCH_DTYPES.items()} | odd


@pytest.fixture
def file(tensors, tmp_path):
    safetensors.torch.save_file(tensors, tmp_path / "all.safetensors")
    return tmp_path / "all.safetensors"


@pytest.fixture
def shards(layers, tmp_path):
    files = {name: f"model-{i + 1:05}-of-00004.safetensors" for i, name in enumerate(layers)}
    for name, file in files.items():
        safetensors.torch.save_file({name: layers[name]}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return tmp_path


def test_leased_as_torch(file, tensors, device):
    with Store(device) as store:
        assert_same(leased(store.load(file)), tensors, device)


def takes_its_own(tensor):
    """An older PyTorch has no DLPack codes for FP8."""
    try:
        return torch.from_dlpack(tensor).dtype is tensor.dtype
    except (RuntimeError, BufferError):
        return False


def test_torch_from_dlpack(file, tensors, device):
    tensors = {name: tensor for name, tensor in tensors.items() if name != "F4" and takes_its_own(tensor)}
    with Store(device) as store, store.load(file, groups=[Group("all", list(tensors))]).acquire("all") as lease:
        assert_same({name: torch.from_dlpack(lease[name]) for name in lease}, tensors, device)
        assert torch.from_dlpack(lease["BF16"]).data_ptr() == lease["BF16"].address


def test_numpy_from_dlpack(file, tensors):
    names = ["BOOL", "I64", "U16", "F16", "C64", "scalar", "empty"]
    with Store("cpu") as store, store.load(file, groups=[Group("some", names)]).acquire("some") as lease:
        for name in names:
            np.testing.assert_array_equal(np.from_dlpack(lease[name]), tensors[name].numpy(), strict=True)
        assert not np.from_dlpack(lease["I64"]).flags.writeable
        with pytest.raises(BufferError, match="copy"):
            lease["I64"].__dlpack__(copy=True)


def test_gguf_blocks_are_bytes(tmp_path):
    q8_0, blocks = 8, bytes(range(3 * 2 * 34))
    header = struct.pack("<4sIQQQ1sIQQIQ", b"GGUF", 3, 1, 0, 1, b"w", 2, 64, 3, q8_0, 0)
    (tmp_path / "m.gguf").write_bytes(header + bytes(-len(header) % 32) + blocks + bytes(20))
    want = {"w": torch.tensor(list(blocks), dtype=torch.uint8).reshape(3, 68)}
    with Store("cpu") as store:
        assert_same(leased(store.load(tmp_path)), want)
    assert_same(dict(tierstore.iter_tensors(tmp_path)), want)


def test_load_file(file, device):
    want = safetensors.torch.load_file(file)
    for spelling in (device, torch.device(device), *([0] if device == "cuda" else [])):
        got = tierstore.load_file(str(file), spelling)
        assert_same(got, want, device)
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in got.values())


def test_a_store_loads_file_after_file(file, device, tmp_path, monkeypatch):
    def descriptors():
        return sum(link.resolve() == file.resolve() for link in Path("/proc/self/fd").iterdir())

    clean_ups = []
    monkeypatch.setattr(_batches, "Thread", lambda target, **_: SimpleNamespace(start=lambda: clean_ups.append(target)))
    with Store(device) as store:
        loaded = [store.load_file(file)]
        with pytest.raises(FileNotFoundError):
            store.load_file(tmp_path / "absent.safetensors")
        loaded.append(store.load_file(file))
        store.load(file, name=file.stem).unload()
        assert descriptors()
        for clean_up in clean_ups:
            clean_up()
        assert not descriptors()
    for got in loaded:
        assert_same(got, safetensors.torch.load_file(file), device)


def test_load_file_takes_one_file(shards, tmp_path):
    assert list(tierstore.load_file(shards / "model-00002-of-00004.safetensors")) == ["layers.1.w"]
    safetensors.torch.save_file({}, tmp_path / "none.safetensors")
    assert tierstore.load_file(tmp_path / "none.safetensors") == {}
    with pytest.raises(FileNotFoundError):
        tierstore.load_file(tmp_path / "absent.safetensors")
    with pytest.raises(tierstore.CheckpointError, match="one weight file"):
        tierstore.load_file(shards)


def test_iterated_tensors_can_be_kept(shards, layers, device):
    kept = list(tierstore.iter_tensors(shards, device, batch_bytes=1))
    assert [name for name, _ in kept] == list(layers)
    assert all(torch.equal(tensor.cpu(), layers[name]) for name, tensor in kept)


def test_the_iterator_reads_only_one_batch_ahead(shards, layers):
    tensors = tierstore.iter_tensors(shards, batch_bytes=1)
    next(tensors)
    (shards / "model-00003-of-00004.safetensors").write_bytes(b"")
    with pytest.raises(tierstore.ChangedError):
        list(tensors)


def test_publish_and_find(tensors, device):
    tensors["transposed"] = torch.randn(4, 6).T
    with Store(device) as store:
        assert store.find("key") is None
        assert_same(leased(store.publish("key", {n: t.to(device) for n, t in tensors.items()})), tensors, device)
    with Store("cpu") as store:
        assert_same(leased(store.find("key", name="again")), tensors)
        with pytest.raises(tierstore.NotFoundError, match="misspelt"):
            store.find("key", groups=[Group("g", ["misspelt"])])


def test_draft(layers_file, device):
    extra = torch.arange(8.0, device=device)
    with Store(device) as store:
        with store.draft("extra", [TensorInfo("extra", "F32", (8,), 32)]) as draft:
            draft.write("extra", extra[4:], offset=16)
            with pytest.raises(tierstore.ArgumentError, match="never written"):
                draft.commit()
            assert store.find("extra") is None
            draft.write("extra", extra[:4])
            draft.commit()
        model = store.load(layers_file, published=["extra"])
        assert torch.equal(leased(model)["extra"], extra)


def test_a_full_cache_folder(layers, tmp_path):
    with Store("cpu", cache_dir=tmp_path, cache_size="1MiB") as store, pytest.raises(tierstore.CacheError):
        store.publish("key", layers)
