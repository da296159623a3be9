"""The experts of one layer."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from .... import Group, UnsupportedError
from ..cleanup import ensure
from ..guards import Method
from ..lender import Lender
from ..swap import Binding
from .leased import Leased, Leases, Views
from .slotted import Slots, Slotted
from .stack import Stack, Supply


class Experts(Protocol):
    """What an adapter knows of a module of experts."""

    @property
    def stacks(self) -> Collection[str]:
        """The parameters that have a matrix for each expert."""

    @property
    def products(self) -> Collection[Callable[..., Any]]:
        """The functions `(rows, stack, offs=)` that multiply each expert's rows by its matrix.

        With `torch.bmm` among them, the choices are distinct and may be padded with -1.
        """

    def choices(self, module: Any, args: Any, kwargs: Any) -> torch.Tensor:
        """Find the numbers of the chosen experts from the arguments of `forward`."""

    def is_loop(self, module: Any) -> bool:
        """Whether `run` finishes with one expert before it takes the next."""

    def run(self, module: Any, args: Any, kwargs: Any, may_gather: bool) -> Any:
        """Do what `forward` does. Unless it may gather, it does not index a stack with a tensor of choices."""


class Layer:
    def __init__(
        self,
        path: str,
        module: nn.Module,
        experts: Experts,
        lender: Lender,
        bindings: Mapping[str, Binding],
        views: Views,
    ) -> None:
        self._module, self._experts, self._lender, self._bindings = weakref.ref(module), experts, lender, bindings
        self.weights = [binding.weight for binding in bindings.values()]
        self.names = [f"{path}.{expert}" for expert in range(self.weights[0].shape[0])]
        self._leases = Leases(lender, self.names, self.weights, views)
        self._stacks = {
            name: Stack.pair(position, binding.placeholder, experts.products)
            for position, (name, binding) in enumerate(bindings.items())
        }
        self.slots: Slots | None = None  # if its model has a table

    def groups(self) -> list[Group]:
        return [
            Group(name, [part for weight in self.weights for part in weight.parts(expert)], expert=True)
            for expert, name in enumerate(self.names)
        ]

    def follow_recipes(self) -> None:
        self._leases.count_parts()

    def joined(self) -> list[int]:
        """Return how many parts an expert has in each stack."""
        return self._leases.part_counts[0]

    def is_running(self) -> bool:
        return any(stack.supply for stack in self._stacks.values())

    def hook(self, hooked: bool) -> None:
        if (module := self._module()) is not None and hooked:
            vars(module)["forward"] = Method(self._forward, module)
        elif module is not None:
            vars(module).pop("forward", None)

    def _forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._lender.scoped(self._run, module, args, kwargs)

    def _run(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        lender, experts = self._lender, self._experts
        parameters: dict[str, Any] = module._parameters
        # A schedule has them all, or an adapter has taken copies.
        if not any(parameters.get(name) is binding.placeholder for name, binding in self._bindings.items()):
            return type(module).forward(module, *args, **kwargs)
        for name, binding in self._bindings.items():
            if parameters.get(name) is not binding.placeholder:
                raise UnsupportedError(f"replacing {binding.weight.name} is not supported: its experts are streamed")
        choices, is_loop = experts.choices(module, args, kwargs), experts.is_loop(module)
        slots = self.slots if lender.in_pass() else None
        supply: Supply = (
            Slotted(slots, choices) if slots else Leased(self._leases, choices, torch.bmm in experts.products)
        )

        def run() -> Any:
            for name, stack in self._stacks.items():
                stack.serve(supply, at_once=not is_loop)
                parameters[name] = stack
            with torch.no_grad():
                for _ in supply.waves():
                    output = experts.run(module, args, kwargs, supply.may_gather())
                    if is_loop:
                        break
            return output

        def leave() -> None:
            for name, stack in self._stacks.items():
                parameters[name] = self._bindings[name].placeholder
                stack.serve(None)

        return ensure(run, leave)
