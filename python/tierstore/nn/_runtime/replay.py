"""A call that is captured in a CUDA graph, and replayed for as long as its arguments keep their form."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._compat import end_graph_pool, tree_flatten, tree_map_only, tree_unflatten


def form_of(arguments: Mapping[str, Any]) -> object:
    """Return what two calls must have in common for one graph to serve both."""
    leaves, structure = tree_flatten(dict(arguments))
    return structure, [
        (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, torch.Tensor) else _identity(leaf) for leaf in leaves
    ]


def _identity(value: object) -> object:
    return value if isinstance(value, int | float | str | None) else id(value)


class Replay:
    """Capturing runs nothing on the device, so the first call too is a replay."""

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any], device: torch.device) -> None:
        leaves, structure = tree_flatten(dict(arguments))
        self._inputs = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        with torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)), _capture() as self._graph:
            self._output = function(**tree_unflatten(self._inputs, structure))

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        for own, given in zip(self._inputs, tree_flatten(dict(arguments))[0], strict=True):
            if isinstance(own, torch.Tensor):
                own.copy_(given)
        self._graph.replay()
        return tree_map_only(torch.Tensor, torch.clone, self._output)  # the next replay overwrites it


@contextlib.contextmanager
def _capture() -> Iterator[torch.cuda.CUDAGraph]:
    """Unlike `torch.cuda.graph`, this neither collects garbage nor empties the allocator's cache."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield graph
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            _leave_failed_capture(graph, pool)
            raise


_failed: list[torch.cuda.CUDAGraph] = []  # PyTorch's allocators may still point to them


def _leave_failed_capture(graph: torch.cuda.CUDAGraph, pool: object) -> None:
    """PyTorch 2.11 goes on as if it were capturing: random numbers raise, and cached memory is never given back."""
    _failed.append(graph)
    with contextlib.suppress(RuntimeError):  # a later version has ended it
        end_graph_pool(torch.cuda.current_device(), pool)
    whole = torch.cuda.CUDAGraph()  # its end is what frees the random generator
    whole.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device="cuda")
    whole.capture_end()


_streams: dict[torch.device, torch.cuda.Stream] = {}


def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Keep to one stream, since cuBLAS keeps a workspace for each."""
    if device not in _streams:
        _streams[device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    return _streams[device]
