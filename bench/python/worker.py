"""A generator in a process of its own, so that its crash or hang costs nothing else."""

from __future__ import annotations

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


class WorkerError(Exception):
    """The generator raised, its process died, or it took too long."""


def reason(error: BaseException) -> str:
    text = " ".join(str(error).split())[:300]
    return text if isinstance(error, WorkerError) else f"{type(error).__name__}: {text}"


class Worker:
    """Runs only while it is asked for its next value.

    It is forked, which spares it the imports, so its parent must not have used CUDA or tierstore. A leader takes the
    processes that it started with it when it is closed.
    """

    def __init__(self, generate: Callable[[], Iterator[Any]], timeout: float, *, leader: bool = False) -> None:
        context = multiprocessing.get_context("fork")
        self._timeout, self._leader = timeout, leader
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(generate, theirs))
        self._process.start()
        theirs.close()

    def _serve(self, generate: Callable[[], Iterator[Any]], pipe: Connection) -> None:
        self._pipe.close()
        if self._leader:
            os.setsid()
        try:
            pipe.recv()
            for value in generate():
                pipe.send(("value", value))
                pipe.recv()
            pipe.send(("end", None))
        except Exception as error:
            if not isinstance(error, ImportError):  # a peer that is not installed needs no more than its reason
                traceback.print_exc()
            pipe.send(("error", reason(error)))

    def __iter__(self) -> Worker:
        return self

    def __next__(self) -> Any:
        try:
            self._pipe.send(None)
            answered = self._pipe.poll(self._timeout)
            kind, value = self._pipe.recv() if answered else ("error", f"no answer in {self._timeout:g} s")
        except (EOFError, OSError):
            self._process.join(5)
            kind, value = "error", f"its process died with status {self._process.exitcode}"
        if kind == "value":
            return value
        self.close()
        raise StopIteration if kind == "end" else WorkerError(value)

    def close(self) -> None:
        if self._pipe.closed:
            return
        if self._leader and self._process.pid:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(30)
        self._pipe.close()
