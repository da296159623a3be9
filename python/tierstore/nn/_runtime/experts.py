"""Mixtures of experts that fetch only the experts that the router chose.

The model's own code runs on `Stack`s, which look like the whole parameters. So the experts keep
their numbers, and whatever else their module holds or does is left as it is.
"""

from __future__ import annotations

import operator
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import nn

from ... import Group, Lease, UnsupportedError
from ..._torch import borrow
from .._compat import tree_leaves, tree_map_only
from .cleanup import ensure
from .guards import Method
from .hold import LeaseHold
from .lender import NO_ROOM, Lender
from .streamer import Streamer
from .swap import Binding
from .weight import starts

_MOST_VIEWS = 1 << 14

# Matrices, by their address, shape and dtype, and whether they are transposed.
Views = dict[tuple[int, tuple[int, ...], torch.dtype, bool], torch.Tensor]


class Experts(Protocol):
    """What an adapter knows of a module of experts."""

    @property
    def stacks(self) -> Collection[str]:
        """The parameters that have a matrix for each expert."""

    @property
    def grouped_products(self) -> Collection[Callable[..., Any]]:
        """The functions `(rows, stack, offs=)` that multiply each expert's rows by its matrix."""

    def choices(self, args: Any, kwargs: Any) -> torch.Tensor:
        """Find the numbers of the chosen experts among the arguments of `forward`."""

    def is_grouped(self, module: Any) -> bool:
        """Whether `run` reads the stacks by grouped products. If not, it finishes with one expert before the next."""

    def run(self, module: Any, args: Any, kwargs: Any) -> Any:
        """Do what `forward` does."""


class Mixture:
    """The experts of one layer."""

    def __init__(
        self, path: str, experts: Experts, lender: Lender, bindings: Mapping[str, Binding], views: Views
    ) -> None:
        self._experts, self._lender, self._bindings, self._views = experts, lender, bindings, views
        self._weights = [binding.weight for binding in bindings.values()]
        count = self._weights[0].shape[0]
        self._names = [f"{path}.{expert}" for expert in range(count)]
        self._expert_bytes = sum(weight.nbytes for weight in self._weights) // count
        self._part_counts = [[len(w.parts(e)) for w in self._weights] for e in range(count)]
        self._stacks = {
            name: Stack.pair(self, index, binding.placeholder) for index, (name, binding) in enumerate(bindings.items())
        }
        self._offsets_checked = False
        # Of the call in progress:
        self._counts: dict[int, int] = {}  # each chosen expert's rows, in the experts' order
        self._products: dict[int, torch.Tensor] = {}  # by stack, with the rows of the waves so far
        self._depth = 0  # how many leases are held outside it
        self._wave: list[int] = []
        self._hold: LeaseHold | None = None
        self._located: tuple[Lease, dict[int, list[int]]] | None = None

    def groups(self) -> list[Group]:
        return [
            Group(name, [part for w in self._weights for part in w.parts(expert)], expert=True)
            for expert, name in enumerate(self._names)
        ]

    def install(self, module: nn.Module, streamer: Streamer) -> None:
        self._streamer = streamer
        vars(module)["forward"] = Method(self._forward, module)

    def _forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        chosen = self._experts.choices(args, kwargs).reshape(-1).tolist()  # the layer's one wait for the device
        counts = dict(sorted(Counter(chosen).items()))
        if not all(0 <= expert < len(self._names) for expert in counts):
            raise UnsupportedError(
                f"the router chose among {list(counts)}, but {self._weights[0].name} has only "
                f"{len(self._names)} experts: expert parallelism is not supported"
            )
        return self._lender.scoped(self._run, module, counts, args, kwargs)

    def _run(self, module: nn.Module, counts: dict[int, int], args: Any, kwargs: dict[str, Any]) -> Any:
        parameters: dict[str, Any] = module._parameters
        for name, binding in self._bindings.items():
            if parameters[name] is not binding.placeholder:
                raise UnsupportedError(f"replacing {binding.weight.name} is not supported: its experts are streamed")
        self._counts, self._depth = counts, self._lender.depth()

        def run() -> Any:
            parameters.update(self._stacks)
            with torch.no_grad():
                return self._run_waves(module, args, kwargs)

        return ensure(run, lambda: self._end_call(parameters))

    def _run_waves(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Grouped code runs once a wave, and the last run finds every product whole. So no budget changes a bit."""
        rest = list(self._counts)
        while True:
            if rest:
                self._hold_wave(rest[0])
                rest = rest[len(self._wave) :]
            output = self._experts.run(module, args, kwargs)
            if not rest or not self._experts.is_grouped(module):
                return output

    def _end_call(self, parameters: dict[str, Any]) -> None:
        for name, binding in self._bindings.items():
            parameters[name] = binding.placeholder
        self._counts, self._products = {}, {}
        self._release()

    def _release(self) -> None:
        self._wave, self._hold, self._located = [], None, None
        self._lender.release(self._depth)

    def _hold_wave(self, first: int) -> None:
        """Lease an expert, and as many of the chosen ones after it as fit, in place of the last wave."""
        self._release()
        # A third of the budget leaves room for the layer, and for the next wave to be fetched.
        size = max(1, self._streamer.budget // 3 // self._expert_bytes)
        wave = [first, *(expert for expert in self._counts if expert > first)][:size]
        while self._hold is None:
            try:
                self._hold = self._lender.hold(tuple(self._names[expert] for expert in wave), experts=True)
            except NO_ROOM:
                if len(wave) == 1:
                    raise
                wave = wave[: len(wave) // 2]
        self._wave = wave

    def _matrix(self, stack: Stack, expert: int) -> torch.Tensor:
        """Return a view of a matrix in the wave, which must not be kept."""
        assert self._hold is not None
        lease = self._hold.lease  # a new one, if the lender has had to step aside
        if self._located is None or self._located[0] is not lease:
            addresses = starts(lease.addresses(), [count for e in self._wave for count in self._part_counts[e]])
            self._located = lease, {e: [next(addresses) for _ in self._weights] for e in self._wave}
        address, weight = self._located[1][expert][stack.position], self._weights[stack.position]
        key = (address, weight.shape[1:], weight.dtype, stack.transposed)
        if (view := self._views.get(key)) is None:
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            with torch.inference_mode(False):
                view = borrow(self._lender.store, address, weight.shape[1:], weight.dtype)
                view = self._views[key] = view.t() if stack.transposed else view
        return view

    def select(self, stack: Stack, expert: int) -> torch.Tensor | None:
        """Return a copy of an expert's matrix, which may outlive its wave, or None if it cannot be leased now."""
        if expert not in self._wave:
            # Leases end in order, so the wave stays while a later one is held.
            if expert not in self._counts or self._lender.depth() != self._depth + 1:
                return None
            self._hold_wave(expert)
        return self._matrix(stack, expert).clone()

    def multiply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
        """Answer a grouped product of the chosen experts' rows, or return None for any other call."""
        given = {name for name, value in kwargs.items() if value is not None}
        if func not in self._experts.grouped_products or len(args) != 2 or given != {"offs"}:
            return None
        rows, stack = args
        sizes = list(self._counts.values())
        if isinstance(rows, Stack) or not isinstance(stack, Stack) or not sizes:
            return None
        if rows.shape[:-1] != (sum(sizes),):
            return None
        if not self._offsets_checked:  # only once, since it waits for the device
            if kwargs["offs"].tolist() != list(accumulate(self._counts.get(e, 0) for e in range(len(self._names)))):
                return None
            self._offsets_checked = True
        in_waves = len(sizes) > len(self._wave)
        if (product := self._products.get(stack.position)) is None:
            product = rows.new_empty(rows.shape[0], self._matrix(stack, self._wave[0]).shape[1])
        first = list(self._counts).index(self._wave[0])
        pieces = zip(
            self._wave, rows.split_with_sizes(sizes)[first:], product.split_with_sizes(sizes)[first:], strict=False
        )
        for expert, own, out in pieces:
            torch.mm(own, self._matrix(stack, expert), out=out)
        if in_waves:
            self._products[stack.position] = product
        return product.clone() if in_waves else product  # the caller may change it in place


class Stack(torch.Tensor):
    """Stands for a parameter with a matrix for each expert, while its module runs.

    Taking one expert's matrix, and a grouped product, read only leased experts. Anything else is
    passed on to the placeholder, which reads them all.
    """

    mixture: weakref.ref[Mixture]
    position: int  # among its mixture's weights
    placeholder: torch.Tensor
    transposed: bool
    flipped: Stack | None

    @classmethod
    def pair(cls, mixture: Mixture, position: int, placeholder: torch.Tensor) -> Stack:
        """Return a stack that has its transpose ready."""
        with torch.inference_mode(False):
            straight, flipped = (torch.empty(0).as_subclass(cls) for _ in range(2))
        for stack in (straight, flipped):
            stack.mixture, stack.position, stack.placeholder = weakref.ref(mixture), position, placeholder
            stack.transposed = stack is flipped
        straight.flipped, flipped.flipped = flipped, None
        return straight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        stack = next((argument for argument in args if isinstance(argument, Stack)), None)
        if stack is not None and (answer := stack._answer(func, args, kwargs)) is not None:
            return answer
        whole_args, whole_kwargs = tree_map_only(Stack, Stack._whole, (args, kwargs))
        result = func(*whole_args, **whole_kwargs)
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
            stack = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Stack))
            warnings.warn(
                f"{getattr(func, '__name__', func)} uses all of {stack.placeholder!r}, so every call reads all "
                "of these experts, outside the budget: load the model with experts_implementation='eager' "
                "to stream whole layers instead",
                stacklevel=2,
            )
        return result

    def _whole(self) -> torch.Tensor:
        return self.placeholder.mT if self.transposed else self.placeholder

    def _answer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of a call that needs only leased experts, or else None."""
        if (mixture := self.mixture()) is None:
            return None
        if args[0] is not self:
            return mixture.multiply(func, args, kwargs)
        match getattr(func, "__name__", None), *args[1:]:
            case ("__get__",) if func.__self__ in (torch.Tensor.dtype, torch.Tensor.device):
                return func(self.placeholder)
            case ("transpose", int(one), int(other)) if {one, other} in ({-2, -1}, {1, 2}):
                return self.flipped
            case ("data_ptr",):
                return 0  # it has no address, but is asked whether its matrices are aligned
            case ("__getitem__", index):
                first, *rest = index if isinstance(index, tuple) and index else (index,)
                if _is_number(first) and (matrix := mixture.select(self, operator.index(first))) is not None:
                    return matrix[tuple(rest)] if all(isinstance(each, slice) for each in rest) else None
        return None


def _is_number(index: object) -> bool:
    if isinstance(index, torch.Tensor):
        return index.ndim == 0 and index.dtype in (torch.int32, torch.int64)
    return type(index) is int
