"""The real vLLM, on a GPU if there is one. This process imports it once, and forks for each engine."""

import importlib.metadata
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
import tomllib

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
HAS_GPU = Path("/dev/nvidiactl").exists()  # asking the driver would rule out forking

_plugins = tempfile.TemporaryDirectory()


def _install_plugins():
    """Declare the package's own entry points and the CPU's, as installing would."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    if not HAS_GPU:
        groups["vllm.general_plugins"]["cpu_kernels"] = "vllm_on_cpu:kernels"
        groups["vllm.platform_plugins"] = {"cpu_platform": "vllm_on_cpu:platform"}
    info = Path(_plugins.name, "tierstore-0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Name: tierstore\nVersion: 0\n")
    lines = [line for group, points in groups.items() for line in (f"[{group}]", *map(" = ".join, points.items()))]
    (info / "entry_points.txt").write_text("\n".join(lines))
    paths = [_plugins.name, str(HERE), str(ROOT / "python")]
    sys.path[:0], os.environ["PYTHONPATH"] = (
        paths,
        os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])]),
    )


_install_plugins()
sys.path.append(str(ROOT / "python/tests/nn"))  # for its bucket
# Even on a machine that is set not to, Python is to keep what it compiles: importing vLLM is most of an engine's start.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ |= {
    # Left alone, vLLM reports its use, and probes for an outside address.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CACHE_ROOT": f"{_plugins.name}/vllm",
    "OMP_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
if not HAS_GPU and not importlib.metadata.version("vllm").startswith("0.26."):
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if bool(item.get_closest_marker("gpu")) != HAS_GPU:
        pytest.skip("needs a machine with no GPU" if HAS_GPU else "needs an NVIDIA GPU")


def _begin(work):
    """Start a function in a forked process, and return one that gives its result or raises its error's text."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        try:
            theirs.send((True, work()))
        except BaseException:
            theirs.send((False, traceback.format_exc()))
        finally:
            for child in multiprocessing.active_children():
                child.kill()
            os._exit(0)  # vLLM's teardown is slow

    process = context.Process(target=run)
    process.start()
    theirs.close()

    def finish():
        try:
            succeeded, result = ours.recv()
        finally:
            process.kill()
            process.join()
        if not succeeded:
            raise RuntimeError(result)
        return result

    return finish


@pytest.fixture(scope="session")
def begin():
    import vllm.v1.engine.llm_engine

    if not HAS_GPU:  # what every engine would import for itself
        vllm.plugins.load_general_plugins()

    return lambda work, *args, **kwargs: _begin(lambda: work(*args, **kwargs))


@pytest.fixture(scope="session")
def child(begin):
    """Runs a function in a process of its own."""
    return lambda *args, **kwargs: begin(*args, **kwargs)()


@pytest.fixture(scope="session")
def llama(child, tmp_path_factory):
    """Return a model's folder, its size, and the default loader's answer."""
    import engines

    folder = tmp_path_factory.mktemp("llama")
    return folder, child(engines.write_model, folder), child(engines.run, folder)[0]


@pytest.fixture(scope="session")
def program():
    path = ROOT / os.environ.get("TIERCTL", "build/pie/tierctl")
    assert path.exists(), "build tierctl with `make pie`"
    return str(path)


@pytest.fixture
def socket():
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket
        yield Path(folder, "s")


@pytest.fixture
def serve(program, socket):
    """Starts `tierctl serve` with some budgets, and returns the settings that connect to it."""
    from engines import wait_until

    servers = []

    def start(**budgets):
        flags = {"socket": socket, "device": "cuda:0" if HAS_GPU else "none"} | budgets
        servers.append(subprocess.Popen([program, "serve", *(f"--{name}={value}" for name, value in flags.items())]))
        wait_until(socket.exists, lambda: servers[-1].poll() is None)
        return {"connect": str(socket)}

    yield start
    for server in servers:
        server.kill()
        server.wait()


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIERSTORE_CACHE_DIR", str(tmp_path / "cache"))
