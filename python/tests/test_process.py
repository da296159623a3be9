"""Signals, forks and exits, each in an interpreter of its own."""

import signal

import pytest

# Leaves no room for a second layer until `held` is released.
CROWDED = """
import os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import tierstore

store = tierstore.Store("cpu", ram="6MiB")
model = store.load(sys.argv[1])
for _ in range(100):
    model.acquire("layers.0").release()
other = ThreadPoolExecutor(1)
held = other.submit(model.acquire, "layers.0").result()
"""


def test_needs_neither_torch_nor_an_early_library(run_python, layers_file, layers):
    script = """
        import sys
        sys.modules["torch"] = None
        from tierstore import *
        assert "libtierstore" not in open("/proc/self/maps").read()
        import numpy, tierstore
        print(float(numpy.from_dlpack(Store("cpu").load(sys.argv[1]).acquire("layers.0")["layers.0.w"])[1, 2]))
        try:
            tierstore.load_file
        except ImportError as error:
            print(error)
    """
    value, message = run_python(script, layers_file).stdout.splitlines()
    assert float(value) == layers["layers.0.w"][1, 2].item()
    assert "pip install torch" in message


def test_the_library_reads_the_environment_as_it_is_when_loaded(run_python, tmp_path):
    script = """
import os, sys, tierstore, torch
del os.environ["TIERSTORE_CACHE_DIR"]
os.environ["XDG_CACHE_HOME"] = sys.argv[1]
tierstore.Store("cpu").publish("key", {"w": torch.ones(4)})
"""
    run_python(script, tmp_path / "late")
    assert (tmp_path / "late/tierstore").is_dir()


def test_imports_neither_engine(run_python, tmp_path):
    for engine in ("sglang", "vllm"):  # so that even an import that may fail would show
        (tmp_path / f"{engine}.py").touch()
    script = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import tierstore, tierstore.sglang, tierstore.vllm
        print(sorted({"sglang", "vllm"} & sys.modules.keys()))
    """
    assert run_python(script, tmp_path).stdout == "[]\n"


def test_ctrl_c_ends_a_wait_and_leaks_nothing(run_python, layers_file):
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    model.acquire("layers.1")
except KeyboardInterrupt:
    print("interrupted")
held.release()
model.acquire("layers.2").release()
store.close()
"""
    assert run_python(CROWDED + script, layers_file).stdout == "interrupted\n"


def test_a_waiter_keeps_its_place_while_handlers_run(run_python, layers_file):
    script = """
order = []

def take(name):
    with model.acquire(name):
        order.append(name)

def while_waiting(*_):
    threading.Thread(target=take, args=["layers.2"]).start()
    threading.Timer(0.3, held.release).start()

signal.signal(signal.SIGALRM, while_waiting)
signal.setitimer(signal.ITIMER_REAL, 0.5)
take("layers.1")
print(order[0])
"""
    assert run_python(CROWDED + script, layers_file).stdout == "layers.1\n"


def test_interrupts_at_any_moment_leak_no_lease(run_python, layers_file):
    script = """
        import gc, random, signal, sys, tierstore
        sys.unraisablehook = lambda _: None  # an interrupt can land in a finalizer
        store = tierstore.Store("sim", vram="6MiB")
        model = store.load(sys.argv[1])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                for _ in range(20):
                    with model.acquire(random.choice(["layers.0"] * 9 + ["layers.1"])):
                        pass
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
        gc.collect()
        print(store.stats()["vram_leased_bytes"])
    """
    assert run_python(script, layers_file).stdout == "0\n"


def test_fork(run_python, layers_file):
    script = """
        import os, sys, numpy, tierstore

        def in_child(do):
            if os.fork() == 0:
                try:
                    do()
                    print("worked")
                except tierstore.ForkError:
                    print("refused")
                globals().pop("array", None)
                sys.exit()
            assert os.wait()[1] == 0

        in_child(lambda: tierstore.Store("cpu").load(sys.argv[1]).acquire("layers.0"))
        model = tierstore.Store("cpu").load(sys.argv[1])
        array = numpy.from_dlpack(model.acquire("layers.0")["layers.0.w"])
        in_child(lambda: model.acquire("layers.1"))
        model.acquire("layers.1")
    """
    assert run_python(script, layers_file).stdout.split() == ["worked", "refused"]


def test_exit_with_everything_in_use(run_python, layers_file, tmp_path):
    script = """
import numpy
array = numpy.from_dlpack(held["layers.0.w"])
capsule = held["layers.0.w"].__dlpack__()
threading.Thread(target=model.acquire, args=["layers.1"], daemon=True).start()
traced = tierstore.Store("sim", trace=sys.argv[2]).load(sys.argv[1])
traced.acquire("layers.3").release()
"""
    assert run_python(CROWDED + script, layers_file, tmp_path / "trace").stderr == ""
    assert '"acquire"' in (tmp_path / "trace").read_text()


@pytest.mark.parametrize("steps", ["enable(); Store('cpu')", "Store('cpu'); enable()"])
def test_faulthandler_still_reports(run_python, steps):
    script = f"""
        import ctypes, resource
        from faulthandler import enable
        from tierstore import Store
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        {steps}
        ctypes.string_at(0)
    """
    assert "Fatal Python error: Segmentation fault" in run_python(script, status=-signal.SIGSEGV).stderr


def test_files_are_mapped_only_while_a_fault_is_survivable(run_python, layers_file, monkeypatch):
    monkeypatch.setenv("GOMAXPROCS", "2")  # with cores to spare, nothing this long is mapped
    script = """
        import faulthandler, sys, tierstore

        def mapped_bytes():
            with tierstore.Store("cpu") as store, store.load(sys.argv[1]) as model:
                model.wake()
                return store.stats()["nvme_mapped_bytes"]

        open(sys.argv[1], "rb").read()
        print(mapped_bytes())
        faulthandler.enable()
        print(mapped_bytes())
    """
    before, after = map(int, run_python(script, layers_file).stdout.split())
    assert before > 0
    assert after == 0


def test_a_broken_driver_is_a_warning(run_python, tmp_path, monkeypatch):
    (tmp_path / "libcuda.so.1").write_text("not a library")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    result = run_python("import tierstore; print(tierstore.Store().device)")
    assert result.stdout == "none\n"
    assert "RuntimeWarning: going on without a GPU" in result.stderr
