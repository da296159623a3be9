"""A generator in a process of its own, so that its crash or hang costs nothing else."""

from __future__ import annotations

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

Key = TypeVar("Key")

_to_parent: Connection


class WorkerError(Exception):
    """The generator raised, its process died, or it took too long."""


def reason(error: BaseException) -> str:
    text = " ".join(str(error).split())[:300]
    return text if isinstance(error, WorkerError) else f"{type(error).__name__}: {text}"


def give(value: object) -> None:
    """In a worker, do as `yield` does, from any depth of calls."""
    _to_parent.send(("value", value))
    _to_parent.recv()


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
        global _to_parent
        _to_parent = pipe
        self._pipe.close()
        if self._leader:
            os.setsid()
        try:
            pipe.recv()
            for value in generate():
                give(value)
            pipe.send(("end", None))
        except Exception as error:
            if not isinstance(error, ImportError | WorkerError):  # these need no more than their reason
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


Started = tuple[Worker, Future[Any]]


def start_all(
    workers: ExitStack, scripts: Mapping[Key, Callable[[], Iterator[Any]]], timeout: float
) -> dict[Key, Started]:
    """Take workers to their first values side by side. Each future has its value, or its error."""
    started = {key: workers.enter_context(closing(Worker(script, timeout))) for key, script in scripts.items()}
    with ThreadPoolExecutor(len(started)) as pool:
        return {key: (worker, pool.submit(next, worker)) for key, worker in started.items()}


def run_apart(work: Callable[[], Any], timeout: float) -> Any:
    """Call a function in a worker, which keeps this process clear of CUDA."""
    with closing(Worker(lambda: iter([work()]), timeout)) as worker:
        return next(worker)
