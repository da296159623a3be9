import gc
import json
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tierstore
from tierstore import Group, Part, Store, _abi, _torch

MIB = 1 << 20


@pytest.fixture(params=["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def store(request):
    """A store with room for one layer. Closing it proves that no lease was leaked."""
    budget = {"ram": "6MiB"} if request.param == "cpu" else {"vram": "6MiB", "ram": "64MiB"}
    store = Store(request.param, **budget)
    yield store
    store.close()


@pytest.fixture
def model(store, layers_file):
    return store.load(layers_file)


def test_streams_more_than_the_budget(store, model, layers):
    for _ in range(2):
        for group in model.info.groups:
            with model.acquire(group.name) as lease:
                (name,) = lease
                assert lease[name].address % 256 == 0
                assert torch.equal(lease[name].torch().cpu(), layers[name])
    assert store.stats()["nvme_bytes"] >= 16 * MIB


def test_info(model, layers_file):
    assert model.info == tierstore.inspect(layers_file)
    assert (model.name, model.info.nbytes, model.least_budget) == ("layers", 16 * MIB, 4 * MIB)
    assert model.info.tensors["layers.2.w"] == tierstore.TensorInfo("layers.2.w", "F32", (1024, 1024), 4 * MIB)
    assert model.info.groups[1] == tierstore.GroupInfo("layers.1", 4 * MIB, False)


def test_defined_groups(layers_file, layers, device):
    store = Store(device)
    rows = [Part("layers.1.w", 0, i, i + 1) for i in range(300)]
    groups = [Group("columns", [Part("layers.0.w", dim=1, start=1000)]), Group("rows", rows, expert=True)]
    model = store.load(layers_file, name="sliced", groups=groups)
    with model.select("columns", "rows").acquire() as lease:
        assert torch.equal(lease["layers.0.w"].torch().cpu(), layers["layers.0.w"][:, 1000:])
        assert len(lease.addresses()) == 301
        last = _torch.borrow(store, lease.addresses()[-1], (1024,), torch.float32)
        assert torch.equal(last.cpu(), layers["layers.1.w"][299])
        with pytest.raises(tierstore.ArgumentError, match="more than once"):
            lease["layers.1.w"]


def test_an_exported_tensor_holds_its_memory(model, layers):
    with model.acquire("layers.0") as lease:
        tensor = lease["layers.0.w"]
        row = tensor.torch()[3]
    with pytest.raises(tierstore.ClosedError, match="released"):
        tensor.torch()
    with pytest.raises(tierstore.BusyError, match=r"layers\.0"):
        model.acquire("layers.1")
    with pytest.raises(tierstore.LeasedError, match=r"layers\.0"):
        model.unload()
    assert torch.equal(row.cpu(), layers["layers.0.w"][3])
    del row
    model.acquire("layers.1").release()


def test_leaving_with_frees_after_the_last_tensor(layers_file, layers):
    def mapped():
        return Path("/proc/self/maps").read_text().count("memfd:tierstore")

    gc.collect()
    before = mapped()
    with Store("cpu") as store, store.load(layers_file) as model, model.acquire("layers.0") as lease:
        tensor = lease["layers.0.w"].torch()
    assert store.closed
    assert torch.equal(tensor, layers["layers.0.w"])
    assert mapped() > before
    del tensor
    assert mapped() == before


def test_forgotten_objects_are_freed(store, layers_file):
    store.load(layers_file, name="once").acquire("layers.0")["layers.0.w"].__dlpack__()
    assert store.load(layers_file, name="once").name == "once"


def test_sleep_wake_pin_and_budgets(layers_file):
    with Store("sim", vram="50%", ram="64MiB") as store, store.load(layers_file, priority=1) as model:

        def used():
            return store.stats()["vram_used_bytes"]

        model.pin("layers.0")
        model.wake()
        assert used() == 16 * MIB
        store.set_budget(vram=8 * MIB)
        assert used() == 8 * MIB
        model.sleep()
        assert used() == 4 * MIB
        model.unpin()
        model.set_priority(0)
        model.sleep("nvme")
        assert used() == 0
        model.prefetch("layers.3")
        assert store.stats()["prefetch_requests"] == 1


def test_a_miss_after_many_hits(model, layers):
    for name in ["layers.0"] * 100 + ["layers.1"] * 100:
        with model.acquire(name) as lease:
            assert lease[f"{name}.w"].torch()[-1, -1].item() == layers[f"{name}.w"][-1, -1].item()


def test_threads_take_turns(model, layers):
    def work(first):
        for i in range(first, first + 6):
            with model.acquire(f"layers.{i % 4}") as lease:
                assert torch.equal(lease.tensors[0].torch().cpu(), layers[f"layers.{i % 4}.w"])

    with ThreadPoolExecutor(3) as pool:
        others = pool.map(work, range(3))
        work(3)
        list(others)


def test_a_lease_outlives_its_thread(model, layers):
    leases = []
    thread = threading.Thread(target=lambda: leases.append(model.acquire("layers.2")))
    thread.start()
    thread.join(timeout=60)
    with leases.pop() as lease:
        assert torch.equal(lease["layers.2.w"].torch().cpu(), layers["layers.2.w"])


def test_copy(store, model, layers):
    whole, columns = torch.empty(1024, 1024, device=_torch.torch_device(store)), torch.empty(1024, 8)
    model.copy([("layers.0.w", whole), (Part("layers.1.w", 1, 8, 16), columns)])
    assert torch.equal(whole.cpu(), layers["layers.0.w"])
    assert torch.equal(columns, layers["layers.1.w"][:, 8:16])
    for target, words in [(columns, "takes 4194304 bytes"), (whole.T, "contiguous"), (whole.to("meta"), "is on meta")]:
        with pytest.raises(tierstore.ArgumentError, match=words):
            model.copy([("layers.0.w", target)])


def test_errors(store, model, tmp_path):
    with pytest.raises(tierstore.TooLargeError) as large:
        model.acquire("layers.0", "layers.1")
    assert pickle.loads(pickle.dumps(large.value)).needed == 8 * MIB
    with pytest.raises(tierstore.NotFoundError, match="which has"):
        model.acquire("layers.9")
    with pytest.raises(ValueError, match="NUL"):
        model.acquire("layers.0\0")
    with pytest.raises(ValueError, match="out of range"):
        model.set_priority(1 << 32)
    with pytest.raises(FileNotFoundError, match="absent"):
        store.load(tmp_path / "absent")
    with pytest.raises(tierstore.CheckpointError, match="empty"):
        store.load(tmp_path)
    store.close()
    with pytest.raises(tierstore.ClosedError):
        model.acquire("layers.0")


@pytest.mark.parametrize(
    ("size", "want"),
    [("8MiB", 8 * MIB), (" 8 mib\r\n", 8 * MIB), ("8388608", 8 * MIB), (8.0 * MIB, 8 * MIB), ("0.5GiB", 512 * MIB)],
)
def test_sizes_read_as_people_type_them(size, want):
    with Store("cpu", ram=size, cache_size=size) as store:
        assert store.stats()["ram_budget_bytes"] == want


@pytest.mark.parametrize(("size", "cause"), [("1,5GiB", "comma"), ("8 gigs", "unit"), ("", "no number"), (0.5, "byte")])
def test_a_bad_size_is_refused_by_its_cause(size, cause):
    with pytest.raises(tierstore.ArgumentError, match=cause):
        Store("cpu", ram=size)


@pytest.mark.parametrize(
    "options", [{"ram": "lots"}, {"ram": 0}, {"vram": -1}, {"ram": True}, {"ram": object()}, {"device": "mps"}]
)
def test_bad_options(options):
    with pytest.raises(tierstore.ArgumentError):
        Store(**options)


def test_trace(layers_file, tmp_path):
    with pytest.raises(tierstore.ArgumentError, match="not a trace"):
        Store("cpu", trace=layers_file)
    with Store(torch.device("cpu"), trace=tmp_path / "trace") as store:
        store.load(layers_file).acquire("layers.1").release()
    records = map(json.loads, (tmp_path / "trace").read_text().splitlines())
    assert [record["acquire"] for record in records if "acquire" in record] == [["layers/layers.1"]]


def test_the_binding_matches_the_header():
    header = (Path(__file__).parents[2] / "cmd/libtierstore/tierstore.h").read_text()
    assert _abi.library().tierstore_version().decode() == tierstore.__version__
    for name, parameters in _abi._PARAMETERS.items():
        assert len(re.search(rf"^\w+ tierstore_{name}\((.*?)\);", header, re.S | re.M)[1].split(",")) == len(parameters)
    codes = {int(code): name.replace("_", "") for name, code in re.findall(r"TIERSTORE_ERR_(\w+) = (\d+)", header)}
    for code, error in _abi.ERRORS.items():
        assert error.__name__.upper() == codes[code].replace("NOFILE", "PATHNOTFOUND") + "ERROR"
