"""What an adapter's hooks may ask of the runtime."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from .guards import Override
from .lender import Lender
from .streamer import Streamer
from .swap import Binding


class Controls(Override):
    def __init__(self, lender: Lender, streamer: Streamer, bindings: Iterable[Binding], owns_store: bool) -> None:
        self._lender, self._streamer, self._owns_store = lender, streamer, owns_store
        self._bindings = {id(binding.placeholder): binding for binding in bindings}

    def keep_resident(self) -> AbstractContextManager[None]:
        """Let the calls in a block share one lease, if the model fits and no other can be waiting for the room."""
        return self._streamer.keep_resident() if self._owns_store else nullcontext()

    @contextmanager
    def writable(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Make the modules' weights ordinary parameters, wherever they are tied. Those that change stay so."""
        with self._lender.lock:
            keys = {id(parameter) for module in modules for parameter in module.parameters()}
            bindings = [self._bindings[key] for key in keys & self._bindings.keys()]
            with torch.inference_mode(False):
                copies = [(binding, copy.deepcopy(binding.placeholder)) for binding in bindings]
            try:
                for binding, ordinary in copies:
                    _replace(binding, binding.placeholder, ordinary)
                yield
            finally:
                for binding, ordinary in copies:
                    if ordinary.shape == binding.placeholder.shape and torch.equal(ordinary, binding.placeholder):
                        _replace(binding, ordinary, binding.placeholder)


def _replace(binding: Binding, old: nn.Parameter, new: nn.Parameter) -> None:
    for parameters, name in binding.slots:
        if parameters.get(name) is old:
            parameters[name] = new
