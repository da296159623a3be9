"""The `tierctl` command, which hands the process over to the program inside the package."""

import os
import signal
import sys

from ._abi import NATIVE


def main() -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(NATIVE / "tierctl", ["tierctl", *sys.argv[1:]])
