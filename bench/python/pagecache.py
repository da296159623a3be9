"""Putting files in and out of the page cache, and reading past it."""

from __future__ import annotations

import ctypes
import mmap
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy

_libc = ctypes.CDLL(None, use_errno=True)


def cached_share(files: Sequence[Path]) -> float:
    cached = pages = 0
    for path in files:
        if not path.stat().st_size:
            continue
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
            address = numpy.frombuffer(mapping, numpy.uint8).ctypes.data
            flags = numpy.zeros(-(-len(mapping) // mmap.PAGESIZE), numpy.uint8)
            if _libc.mincore(*map(ctypes.c_void_p, (address, len(mapping), flags.ctypes.data))):
                raise OSError(ctypes.get_errno(), f"mincore of {path}")
        cached, pages = cached + int(numpy.count_nonzero(flags & 1)), pages + len(flags)
    return cached / pages


def make_warm(files: Sequence[Path]) -> None:
    if cached_share(files) == 1:
        return
    read(files, threads=8, block=8 << 20, direct=False)
    if (share := cached_share(files)) < 0.99:
        raise RuntimeError(f"the page cache keeps only {share:.0%} of the files")


def make_cold(files: Sequence[Path], patience: float = 5) -> None:
    """It tries for some seconds, since a worker that was just killed keeps its mappings until it has gone."""
    deadline = time.monotonic() + patience
    while True:
        for path in files:
            with path.open("rb") as file:
                os.fdatasync(file.fileno())  # dirty pages would stay
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if (share := cached_share(files)) <= 0.01:
            return
        if time.monotonic() >= deadline:
            raise RuntimeError(f"{share:.0%} of the files stays in the page cache: they are mapped, or not on a disk")
        time.sleep(0.1)


def read(files: Sequence[Path], *, threads: int, block: int, direct: bool) -> None:
    """Read the files in parallel, and keep nothing."""
    blocks = [(path, offset) for path in files for offset in range(0, path.stat().st_size, block)]
    waiting = iter(blocks)
    opened = {path: os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0)) for path in files}

    def drain(_: int) -> int:
        with mmap.mmap(-1, block, flags=mmap.MAP_PRIVATE) as buffer:  # aligned, as direct reads need
            buffer.madvise(mmap.MADV_HUGEPAGE)  # fewer and larger requests to the disk
            return sum(os.preadv(opened[path], [buffer], offset) for path, offset in waiting)

    try:
        with ThreadPoolExecutor(threads) as pool:
            if sum(pool.map(drain, range(threads))) != sum(path.stat().st_size for path in files):
                raise OSError("a read was short")
    finally:
        for descriptor in opened.values():
            os.close(descriptor)
