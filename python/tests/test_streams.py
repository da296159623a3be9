"""Ordering on real CUDA streams."""

import threading

import pytest
import torch

import tierstore
from tierstore import Store, _torch

pytestmark = pytest.mark.gpu


def stall():
    """Keeps the current stream busy for about a tenth of a second."""
    torch.cuda._sleep(200_000_000)


@pytest.fixture
def model(layers_file):
    """A model with room for one layer."""
    store = Store("cuda", vram="4MiB", ram="64MiB")
    yield store.load(layers_file)
    store.close()


def test_queued_work_sees_all_of_a_released_layer(model, layers):
    copies = {name: torch.empty(1024, 1024, device="cuda") for name in layers}
    with torch.cuda.stream(torch.cuda.Stream()):
        for name in [*layers, *layers]:
            with model.acquire(name.removesuffix(".w")) as lease:
                stall()
                copies[name].copy_(lease[name].torch())
    torch.cuda.synchronize()
    assert all(torch.equal(copies[name].cpu(), layers[name]) for name in layers)


@pytest.mark.parametrize("export", [torch.from_dlpack, tierstore.Tensor.torch])
def test_a_tensor_exported_to_another_stream(model, layers, export):
    home, other = torch.cuda.Stream(), torch.cuda.Stream()
    early, late = torch.empty(2, 1024, 1024, device="cuda")
    model.sleep("ram")
    with torch.cuda.stream(home), model.acquire("layers.0"):
        stall()  # which the next layer's copy has to wait for
    with model.acquire("layers.1", stream=home) as lease, torch.cuda.stream(other):
        tensor = export(lease["layers.1.w"])
        early.copy_(tensor)
        stall()
        late.copy_(tensor)
        del tensor
    model.acquire("layers.2", stream=home).release()
    torch.cuda.synchronize()
    assert torch.equal(early.cpu(), layers["layers.1.w"])
    assert torch.equal(late.cpu(), layers["layers.1.w"])


def test_copy_and_publish_come_after_queued_work(model, layers):
    target, made = torch.zeros(2, 1024, 1024, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        target.fill_(1)
        model.copy([("layers.0.w", target)])
        stall()
        made.fill_(7)
        published = model.store.publish("made", {"layers.0.made": made})
    assert torch.equal(target.cpu(), layers["layers.0.w"])
    with published.acquire("layers.0") as lease:
        assert lease["layers.0.made"].torch().eq(7).all()


def test_a_graph_survives_prefetch_eviction_and_reload(layers_file, layers):
    x, graph = torch.ones(1024, device="cuda"), torch.cuda.CUDAGraph()
    with Store("cuda", vram="12MiB", ram="64MiB") as store, store.load(layers_file) as model:

        def disturb():
            model.prefetch("layers.2", "layers.3", stream=side)
            for name in ("layers.2", "layers.3", "layers.1"):
                model.acquire(name, stream=side).release()

        side = torch.cuda.Stream()
        with model.acquire("layers.0") as lease:
            (address,) = lease.addresses()
            weight = _torch.borrow(store, address, (1024, 1024), torch.float32)
            with torch.cuda.graph(graph):
                y = weight * x
                thread = threading.Thread(target=disturb)
                thread.start()
                thread.join(timeout=60)
                assert not thread.is_alive()

        model.sleep("nvme")
        assert store.stats()["nvme_bytes"] >= 16 << 20
        assert store.stats()["vram_used_bytes"] == 0
        x.fill_(2)
        with model.acquire("layers.0") as lease:
            assert lease.addresses() == [address]
            graph.replay()
        assert torch.equal(y.cpu(), 2 * layers["layers.0.w"])


def test_a_release_during_a_capture_is_refused_or_put_off(model):
    stream, x = torch.cuda.Stream(), torch.ones(1, device="cuda")
    lease = model.acquire("layers.0", stream=stream)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream), lease:
        x += 1
        with pytest.raises(tierstore.DeviceError, match="capturing"):
            lease.release()
    model.acquire("layers.1", stream=stream).release()
