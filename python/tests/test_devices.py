"""Several devices in one store, and quotas."""

import gc

import pytest
import torch

import tierstore

MIB = 1 << 20


@pytest.fixture(params=["sim:0,sim:1", pytest.param("cuda:0,cuda:0", marks=pytest.mark.gpu)])
def store(request, tmp_path_factory):
    socket = tmp_path_factory.mktemp("run") / "s"
    with tierstore.Store(request.param, vram="32MiB", ram="64MiB", socket=socket, client_vram="8MiB") as store:
        store.socket = socket
        yield store


def read(model, layer):
    with model.acquire(f"layers.{layer}") as lease:
        tensor = lease[f"layers.{layer}.w"].torch()
        assert str(tensor.device) == ("cpu" if model.store.device.startswith("sim") else model.store.device)
        return tensor.to("cpu", copy=True)


@pytest.mark.parametrize(
    ("given", "devices"),
    [
        ("sim:0, sim:1", ("sim:0", "sim:1")),
        (["sim:1", "sim:0"], ("sim:1", "sim:0")),
        (("sim", "sim"), ("sim", "sim#2")),
        ([torch.device("cpu")], ("none",)),
    ],
)
def test_devices_are_named_in_order(given, devices):
    with tierstore.Store(given) as store:
        assert (store.device, store.devices) == (devices[0], devices)
        assert [store.on(name).devices for name in devices] == [(name,) for name in devices]


def test_all_is_every_gpu():
    with tierstore.Store("all") as store:
        assert store.devices == (tuple(f"cuda:{i}" for i in range(torch.cuda.device_count())) or ("none",))


@pytest.mark.parametrize("given", [[], "sim:0,", "sim:0,cpu", ["all", "sim"]])
def test_a_wrong_list_is_refused(given):
    with pytest.raises(tierstore.ArgumentError, match="device"):
        tierstore.Store(given)


def test_a_view_works_on_its_own_device(store, layers, layers_file):
    first, second = map(store.on, store.devices)
    assert torch.equal(read(second.load(layers_file), 1), layers["layers.1.w"])
    assert first.stats()["bytes_uploaded"] == 0
    assert store.stats()["bytes_uploaded"] == second.stats()["bytes_uploaded"] >= 4 * MIB
    second.set_budget(vram="16MiB")
    assert [s.stats()["vram_budget_bytes"] for s in (first, second, store)] == [32 * MIB, 16 * MIB, 48 * MIB]
    assert first.on(store.devices[1]) is second
    with pytest.raises(tierstore.DeviceError, match=",".join(store.devices)):
        store.on("sim:7")
    with pytest.raises(tierstore.ArgumentError, match="name one"):
        store.on("all")


def test_a_view_keeps_the_store_and_can_close_it(layers, layers_file):
    view = tierstore.Store("sim:0,sim:1").on("sim:1")
    other = view.on("sim:0")
    view.on("sim:0").load(layers_file)
    gc.collect()
    assert torch.equal(read(view.load(layers_file), 0), layers["layers.0.w"])
    view.close()
    assert other.closed
    with pytest.raises(tierstore.ClosedError):
        other.load(layers_file)


def test_a_client_gets_its_device_and_its_quota(store, layers, layers_file):
    with tierstore.connect(store.socket, device=store.devices[1]) as client:
        assert client.devices == store.devices[1:]
        model = client.load(layers_file)
        for layer in range(4):
            assert torch.equal(read(model, layer), layers[f"layers.{layer}.w"])
        with pytest.raises(tierstore.TooLargeError, match="quota"):
            model.acquire("layers.0", "layers.1", "layers.2")
    assert store.on(store.devices[0]).stats()["bytes_uploaded"] == 0
    with pytest.raises(tierstore.DeviceError, match="sim:7"):
        tierstore.connect(store.socket, device="sim:7")
