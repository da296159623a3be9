"""Calling the library: arguments, errors, waits that Ctrl-C can end, and handles that free themselves."""

from __future__ import annotations

import ctypes
import json
import operator
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from ._abi import ERRORS, OK, TOO_LARGE, WAITING, Wait, library
from ._errors import ArgumentError, Error, TooLargeError

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
T = TypeVar("T")

# How long a wait stays in the library before Python gets to run signal handlers.
_PATIENCE_MS = 50


def check(status: int) -> None:
    if status == OK:
        return
    lib = library()
    message = lib.tierstore_error().decode(errors="replace")
    if status == TOO_LARGE:
        raise TooLargeError(message, lib.tierstore_error_needed())
    raise ERRORS.get(status, Error)(message)


def call(function: Callable[..., int], *arguments: object, out: object = None) -> None:
    """Call a function that may wait, whose last parameters are the wait and perhaps an output."""
    outputs = () if out is None else (out,)
    if threading.get_ident() != threading.main_thread().ident:  # which alone runs signal handlers
        check(function(*arguments, None, *outputs))
        return
    wait = Wait(_PATIENCE_MS)
    try:
        finish(function(*arguments, wait, *outputs), wait)
    except BaseException:
        cancel(wait)
        if isinstance(out, Handle):  # the call may have succeeded meanwhile
            out.drop()
        raise


def aside(work: Callable[[], T]) -> T:
    """Do what may wait for a server, but takes no wait, where Ctrl-C can leave it. The library bounds it."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="tierstore-call", daemon=True).start()
    except RuntimeError:  # the interpreter is ending
        return work()
    try:
        return outcome.result()
    finally:
        outcome = Future()  # or an error would hold itself, and the caller's frames, in a cycle


def finish(status: int, wait: Wait) -> None:
    """See a call to its end. If that raises, the caller must cancel it."""
    while status == WAITING:
        status = library().tierstore_resume(wait.pending, _PATIENCE_MS)
    check(status)


def cancel(wait: Wait) -> None:
    """End a call, if it still runs. After this, it touches none of its arguments."""
    if wait.pending:
        library().tierstore_cancel(wait.pending)


def receive(fill: Callable[[ctypes.c_char_p], None]) -> Any:
    """Return the JSON value that fill has the library write."""
    text = ctypes.c_char_p()
    try:
        fill(text)
        return json.loads(text.value or b"")
    finally:
        library().tierstore_free(text)


def query(function: Callable[..., int], handle: Handle) -> Any:
    return receive(lambda text: check(function(handle, text)))


class Handle(ctypes.c_uint64):
    """Where the library writes a handle. It has an owner from the start, so no exception can leak it."""

    def drop(self) -> None:
        """Free what it stands for, now or as soon as leases allow. A stale handle is harmless."""
        if self.value:
            library().tierstore_drop(self)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.value and not exiting():  # the system frees everything faster
            self.drop()


def encode(name: str) -> bytes:
    if not isinstance(name, str):
        raise ArgumentError(f"a name must be a str, not {type(name).__name__}")
    try:
        return _terminable(name.encode())
    except UnicodeEncodeError as error:
        raise ArgumentError(f"names and options must be valid Unicode: {error}") from None


def is_url(path: Path) -> bool:
    return re.match(r"[A-Za-z0-9+]+://", os.fsdecode(path)) is not None


def encode_path(path: Path) -> bytes:
    name = os.fsdecode(path)
    if re.match(r"(hf|s3):/[^/]", name) and not os.path.exists(name):
        raise ArgumentError("the URL has one slash after its scheme, as pathlib leaves it: pass a str, with two")
    return _terminable(os.fsencode(path))


def _terminable(text: bytes) -> bytes:
    if 0 in text:
        raise ArgumentError(f"{text!r} holds a NUL character")
    return text


def encode_names(names: Sequence[str]) -> tuple[ctypes.Array[ctypes.c_char_p], int]:
    return (ctypes.c_char_p * len(names))(*map(encode, names)), len(names)


def listed(option: str, names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise ArgumentError(f"{option} must be a sequence of names, such as [{names!r}]")
    return list(names)


def encode_json(value: object) -> bytes:
    try:
        return encode(json.dumps(value, ensure_ascii=False, allow_nan=False, default=operator.index))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"invalid argument: {error}") from None


def integer(name: str, value: int, bits: int = 64) -> int:
    """Refuse what ctypes would truncate in silence."""
    value = operator.index(value)
    if value.bit_length() >= bits:
        raise ArgumentError(f"{name} is out of range: {value}")
    return value
