"""What a child that was forked from a store's process keeps, and what it loses."""

import signal

import pytest

LEASED = """
import ctypes, mmap, os, subprocess, sys, tempfile
import tierstore

device, connected = sys.argv[2], sys.argv[3] == "connected"
folder = tempfile.TemporaryDirectory()
store = server = tierstore.Store(device, vram="16MiB", ram="16MiB", socket=folder.name + "/s")
if connected:
    store = tierstore.connect(folder.name + "/s")
lease = store.load(sys.argv[1]).acquire("layers.0")
address = lease["layers.0.w"].address
first = lambda: ctypes.c_float.from_address(address).value
"""


@pytest.mark.parametrize("how", ["embedded", "connected"])
@pytest.mark.parametrize("name", ["cpu", "sim"])
def test_a_childs_view_of_a_lease_faults(run_python, layers_file, layers, name, how):
    script = """
if not (child := os.fork()):
    others = [mmap.mmap(-1, 1 << 20) for _ in range(1000)]  # these would fill a hole
    first()
    os._exit(0)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), first())
lease.release()
"""
    status, value = run_python(LEASED + script, layers_file, name, how).stdout.split()
    assert int(status) == -signal.SIGSEGV
    assert float(value) == layers["layers.0.w"][0, 0].item()


def test_workers_and_subprocesses_still_work(run_python, layers_file, layers):
    script = """
import torch
copy = torch.from_dlpack(lease["layers.0.w"])[0, :4].clone()
loaded = tierstore.load_file(sys.argv[1], device="cpu")["layers.1.w"][0, :4]
loader = torch.utils.data.DataLoader(
    torch.utils.data.TensorDataset(copy, loaded), num_workers=2, multiprocessing_context="fork", timeout=60
)
print([(a.item(), b.item()) for a, b in loader])
subprocess.run(["true"], check=True, preexec_fn=os.getpid, timeout=60)
lease.release()
"""
    want = zip(layers["layers.0.w"][0, :4].tolist(), layers["layers.1.w"][0, :4].tolist(), strict=True)
    assert run_python(LEASED + script, layers_file, "cpu", "embedded").stdout.strip() == str(list(want))


def test_a_worker_that_outlives_its_server_holds_no_socket(run_python, layers_file):
    script = """
        import os, socket, sys, tempfile
        import tierstore

        folder = tempfile.TemporaryDirectory()
        path = folder.name + "/s"
        here, there = socket.socketpair()
        here.settimeout(60)
        if not (server := os.fork()):
            here.close()
            store = tierstore.Store("cpu", ram="16MiB", socket=path)
            there.send(b"listening")
            there.recv(1)
            if not os.fork():
                there.send(b"forked")
                there.recv(1)  # until the test ends
            os._exit(0)
        here.recv(16)
        client = tierstore.connect(path)
        here.send(b"x")
        here.recv(16)
        os.waitpid(server, 0)
        try:
            client.load(sys.argv[1])
        except tierstore.DisconnectedError:
            print("disconnected")
        with tierstore.Store("cpu", ram="32MiB", socket=path), tierstore.connect(path) as second:
            print(second.stats()["ram_budget_bytes"])
    """
    assert run_python(script, layers_file).stdout.split() == ["disconnected", str(32 << 20)]


def test_a_child_keeps_files_that_took_a_closed_stores_descriptors(run_python):
    script = """
        import os, tempfile
        import tierstore

        with tempfile.TemporaryDirectory() as folder:
            tierstore.Store("cpu", ram="16MiB", socket=folder + "/s").close()
        pipes = [os.pipe() for _ in range(20)]
        if not (child := os.fork()):
            os._exit(sum(os.write(w, b"x") + len(os.read(r, 1)) for r, w in pipes))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(script).stdout.strip() == "40"
