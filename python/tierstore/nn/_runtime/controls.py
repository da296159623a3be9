"""What an adapter's hooks may ask of the runtime."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from .guards import Override
from .lender import Lender, T
from .streamer import Streamer
from .swap import Binding


class Controls(Override):
    def __init__(self, lender: Lender, streamer: Streamer, bindings: Iterable[Binding], owns_store: bool) -> None:
        self._lender, self._streamer, self._owns_store = lender, streamer, owns_store
        self._bindings = {id(binding.placeholder): binding for binding in bindings}

    def keep_resident(self) -> AbstractContextManager[None]:
        """Let the calls in a block share one lease, if the model fits and no other can be waiting for the room."""
        return self._streamer.keep_resident() if self._owns_store else nullcontext()

    @property
    def graphs(self) -> bool:
        return self._streamer.graphs

    def is_plain(self) -> bool:
        """Tell whether the modules have ordinary parameters, and no hooks, whenever they are awake."""
        return self._streamer.resident is not None

    def can_capture(self) -> bool:
        """Tell whether the last call could have been captured."""
        scheduler = self._streamer.scheduler
        return scheduler is not None and scheduler.turns is not None and scheduler.is_steady

    def exclusively(self, work: Callable[[], T]) -> T:
        """Do some work while no other thread calls the model, or puts it to sleep."""
        return self._lender.scoped(work)

    def wake(self) -> None:
        self._streamer.wake()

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
                    binding.replace(binding.placeholder, ordinary)
                yield
            finally:
                for binding, ordinary in copies:
                    if ordinary.shape == binding.placeholder.shape and torch.equal(ordinary, binding.placeholder):
                        binding.replace(ordinary, binding.placeholder)
