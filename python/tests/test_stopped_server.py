"""Ctrl-C ends every call to a server that has stopped."""

import pytest

SCRIPT = """
import os, signal, subprocess, sys, threading
import tierstore

socket, path = sys.argv[1:]
serve = "import sys, tierstore; s = tierstore.Store('cpu', socket=sys.argv[1]); print(flush=True); sys.stdin.read()"
with subprocess.Popen([sys.executable, "-c", serve, socket], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
    try:
        server.stdout.readline()
        store = tierstore.connect(socket)
        model = store.load(path)
        server.send_signal(signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        CALL
    except KeyboardInterrupt:
        print("interrupted")
    finally:
        server.kill()
"""


@pytest.mark.parametrize(
    "call",
    [
        "store.stats()",
        "store._top_budget()",
        "model.prefetch('layers.1')",
        "model.unpin()",
        "model.set_priority(1)",
        "tierstore.connect(socket)",
    ],
)
def test_ctrl_c_ends_a_call(run_python, layers_file, tmp_path_factory, call):
    socket = tmp_path_factory.mktemp("s") / "s"
    assert run_python(SCRIPT.replace("CALL", call), socket, layers_file).stdout == "interrupted\n"
