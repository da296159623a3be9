"""What a module of experts has in place of its parameters while it runs."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

import torch

from ..._compat import tree_leaves, tree_map_only

_PROPERTIES = (torch.Tensor.dtype, torch.Tensor.device, torch.Tensor.shape, torch.Tensor.requires_grad)


class Supply(Protocol):
    """The chosen experts of one call, a wave at a time. A method returns None for what it cannot do.

    Code that reads all chosen experts at once runs once a wave, and each result includes those of the
    waves before it. So the last run finds every product whole, and no budget changes a bit.
    """

    def waves(self) -> Iterator[None]:
        """Bring in one wave after another. There is at least one."""

    def select(self, stack: Stack, expert: int) -> torch.Tensor | None:
        """Return a copy of an expert's matrix, going on to its wave if need be."""

    def may_gather(self) -> bool:
        """Tell whether `gather` can answer for the choices."""

    def gather(self, stack: Stack, experts: torch.Tensor) -> torch.Tensor | None:
        """Return a copy of each of these experts' matrices."""

    def grouped(self, func: Any, rows: torch.Tensor, stack: Stack, offs: torch.Tensor) -> torch.Tensor | None:
        """Multiply each expert's run of rows by its matrix."""

    def batched(self, blocks: torch.Tensor, stack: Stack) -> torch.Tensor:
        """Multiply each expert's block by its matrix, where the blocks of those not chosen are zeros."""


class Stack(torch.Tensor):
    """Stands for a parameter with a matrix for each expert.

    Taking some experts' matrices, and a product with them, read only the chosen ones. Anything else is
    passed on to the placeholder, which reads them all.
    """

    supply: Supply | None  # of the call in progress
    at_once: bool  # whether its code is known to read all chosen experts together, and no others
    position: int  # among its layer's stacks
    placeholder: torch.Tensor
    products: Collection[Callable[..., Any]]
    transposed: bool
    flipped: Stack | None

    @classmethod
    def pair(cls, position: int, placeholder: torch.Tensor, products: Collection[Callable[..., Any]]) -> Stack:
        """Return a stack that has its transpose ready."""
        with torch.inference_mode(False):
            straight, flipped = (torch.empty(0).as_subclass(cls) for _ in range(2))
        for stack in (straight, flipped):
            stack.supply, stack.position, stack.placeholder, stack.products = None, position, placeholder, products
            stack.transposed = stack is flipped
        straight.flipped, flipped.flipped = flipped, None
        return straight

    def serve(self, supply: Supply | None, at_once: bool = False) -> None:
        self.supply, self.at_once = supply, at_once
        if self.flipped is not None:
            self.flipped.serve(supply, at_once)

    def oriented(self, matrices: torch.Tensor) -> torch.Tensor:
        return matrices.mT if self.transposed else matrices

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        stack = next((argument for argument in args if isinstance(argument, Stack)), None)
        if stack is not None and (answer := stack._answer(func, args, kwargs)) is not None:
            return answer
        whole_args, whole_kwargs = tree_map_only(Stack, lambda s: s.oriented(s.placeholder), (args, kwargs))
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

    def _answer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of a call that needs only the chosen experts, or else None."""
        if (supply := self.supply) is None:
            return None
        if args[0] is not self:
            given = {name for name, value in kwargs.items() if value is not None}
            if not self.at_once or func not in self.products or len(args) != 2 or args[1] is not self:
                return None
            if func is torch.bmm:
                return None if given else supply.batched(args[0], self)
            return supply.grouped(func, args[0], self, kwargs["offs"]) if given == {"offs"} else None
        match getattr(func, "__name__", None), *args[1:]:
            case ("__get__",) if func.__self__ in _PROPERTIES and not self.transposed:
                return func(self.placeholder)
            case ("__get__",) if func.__self__ in _PROPERTIES[:2]:
                return func(self.placeholder)
            case ("transpose", int(one), int(other)) if {one, other} in ({-2, -1}, {1, 2}):
                return self.flipped
            case ("data_ptr",):
                return 0  # it has no address, but is asked whether its matrices are aligned
            case ("__getitem__", torch.Tensor() as index) if self.at_once and index.ndim == 1 and _holds_numbers(index):
                return supply.gather(self, index)
            case ("__getitem__", index):
                first, *rest = index if isinstance(index, tuple) and index else (index,)
                if _is_number(first) and (matrix := supply.select(self, operator.index(first))) is not None:
                    return matrix[tuple(rest)] if all(isinstance(each, slice) for each in rest) else None
        return None


def _holds_numbers(index: torch.Tensor) -> bool:
    return index.dtype in (torch.int32, torch.int64)


def _is_number(index: object) -> bool:
    return index.ndim == 0 and _holds_numbers(index) if isinstance(index, torch.Tensor) else type(index) is int
