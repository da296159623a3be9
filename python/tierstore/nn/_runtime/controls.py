"""What an adapter's hooks may ask of the runtime."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from ... import UnsupportedError
from .guards import Override
from .lender import T
from .placeholder import Placeholder
from .rewriting import rewriting
from .streamer import Streamer
from .swap import Binding
from .weight import outside_inference_mode


class Controls(Override):
    def __init__(self, streamer: Streamer, bindings: Iterable[Binding], owns_store: bool) -> None:
        self._lender, self._streamer, self._owns_store = streamer.lender, streamer, owns_store
        self._bindings = {binding.weight: binding for binding in bindings}
        self.failed_captures = 0

    @staticmethod
    def of(module: nn.Module) -> Controls | None:
        return vars(module).get("_tierstore")

    def claim(self, module: nn.Module) -> None:
        """Note that a module has streamed weights in or under it."""
        vars(module)["_tierstore"] = self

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
            bindings = self._bindings_in(modules)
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

    def rewrite(self, modules: Sequence[nn.Module], work: Callable[[], T]) -> T:
        """Do some work that changes the modules' own weights for good. Inside a call, it can change only copies."""
        if self._streamer.is_calling():
            return work()
        if self.graphs:
            raise UnsupportedError(
                "changing the weights of a model that was loaded with graphs=True is not supported: "
                "change one that was loaded without, save it, and load that"
            )

        def run() -> T:
            with outside_inference_mode(), torch.no_grad(), rewriting(modules, self._streamer, self._bindings):
                return work()

        return self._streamer.alone(run)

    def before_next_call(self, chore: Callable[[nn.Module], None]) -> None:
        """Have a function called once with the streamed module, while none of its weights is held."""
        self._streamer.chores.add(chore)

    def widen(self, module: nn.Module, dtype: torch.dtype) -> None:
        """Have operators see a module's weights in a dtype, where that holds all their values. None is read now."""
        for binding in self._bindings_in([module]):
            own = binding.weight.dtype
            if own.is_floating_point and torch.promote_types(own, dtype) == dtype:
                placeholder: Any = binding.placeholder
                shown = placeholder if own == dtype else placeholder.widened(dtype)
                for parameters, name in binding.slots:
                    if isinstance(parameters.get(name), Placeholder):
                        parameters[name] = shown

    def files(self) -> Sequence[str]:
        return self._lender.model.info.files

    def exceeds_ram(self) -> bool:
        return bool(self._streamer.nbytes > self._lender.store.stats()["ram_budget_bytes"])

    def _bindings_in(self, modules: Iterable[nn.Module]) -> list[Binding]:
        weights = (p.weight for module in modules for p in module.parameters() if isinstance(p, Placeholder))
        return [self._bindings[weight] for weight in dict.fromkeys(weights) if weight in self._bindings]
