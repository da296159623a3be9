"""What a module holds in place of a weight that is not leased."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ... import UnsupportedError
from .._compat import disabled_torch_function, make_wrapper_subclass, storage_id, tree_leaves, tree_map_only
from .._writes import written_by
from .caller import caller
from .lender import Lender
from .training import no_training
from .weight import Weight, outside_inference_mode, shares, written

View = Callable[[torch.Tensor], torch.Tensor]


class Placeholder(torch.Tensor):
    """A weight's shape, dtype and device, with no memory.

    An operator that reads it runs under a lease. A view of it is another placeholder, so that a
    write through the view is caught, and the view stays right for as long as it is kept.
    """

    lender: Lender
    weight: Weight
    views: tuple[View, ...]

    __torch_function__ = disabled_torch_function

    @classmethod
    def parameter(cls, lender: Lender, weight: Weight, requires_grad: bool) -> torch.nn.Parameter:
        def refuse(_: torch.Tensor) -> NoReturn:
            raise no_training(f"backward reached {weight.name}")

        self: Any = cls._like(weight.meta(), lender, weight, ())
        self._is_param = self._is_hf_initialized = True
        if weight.dtype.is_floating_point or weight.dtype.is_complex:
            self.requires_grad_().register_hook(refuse)
        parameter: torch.nn.Parameter = self.requires_grad_(requires_grad)
        return parameter

    @classmethod
    def _like(cls, like: torch.Tensor, lender: Lender, weight: Weight, views: tuple[View, ...]) -> Placeholder:
        with outside_inference_mode():
            self: Placeholder = make_wrapper_subclass(
                cls,
                like.shape,
                like.stride(),
                like.storage_offset(),
                dtype=like.dtype,
                device=lender.device,
            )
        self.lender, self.weight, self.views = lender, weight, views
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for target in written_by(func, args, kwargs):
            if isinstance(target, Placeholder):
                raise written(target.weight.name)
        if func.is_view:
            # Inference mode passes on `to`, `reshape` and the like whole, and they may copy.
            result = func.decompose(*args, **kwargs)
            return args[0]._view(func, args[1:], kwargs) if result is NotImplemented else result

        run: Callable[[], Any] = functools.partial(cls._run_on_values, func, args, kwargs)
        for lender in dict.fromkeys(leaf.lender for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)):
            run = functools.partial(lender.scoped, run)
        return run()

    @staticmethod
    def _run_on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        memory = set()

        def values(placeholder: Placeholder) -> torch.Tensor:
            tensor = placeholder.lender.read(placeholder.weight)
            memory.add(storage_id(tensor))
            return placeholder.through_views(tensor)

        def own(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if shares(tensor, memory) else tensor

        args, kwargs = tree_map_only(Placeholder, values, (args, kwargs))
        return tree_map_only(torch.Tensor, own, func(*args, **kwargs))

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def placeholder(like: torch.Tensor, view: View) -> Placeholder:
            return self._like(like, self.lender, self.weight, (*self.views, view))

        def nth(index: int) -> View:
            return lambda tensor: func(tensor, *args, **kwargs)[index]

        result = func(self.through_views(self.weight.meta()), *args, **kwargs)
        if func is torch.ops.aten.detach.default:
            return placeholder(result, torch.detach)
        if isinstance(result, torch.Tensor):
            return placeholder(result, lambda tensor: func(tensor, *args, **kwargs))
        return [placeholder(like, nth(index)) for index, like in enumerate(result)]

    def through_views(self, tensor: torch.Tensor) -> torch.Tensor:
        for view in self.views:
            tensor = view(tensor)
        return tensor

    def cpu(self, memory_format: torch.memory_format = torch.preserve_format) -> torch.Tensor:
        """Return the values in memory of their own, read from the files."""
        tensor = self.lender.scoped(self.lender.copy, self.weight, torch.device("cpu"))
        return self.through_views(tensor).to(memory_format=memory_format)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not (isinstance(value, Placeholder) and (value.weight, value._changes()) == (self.weight, self._changes())):
            raise written(self.weight.name)

    def widened(self, dtype: torch.dtype) -> torch.nn.Parameter:
        """Return a parameter that is this one, cast for each operator that reads it."""
        wide: Any = self._like(self.weight.meta().to(dtype), self.lender, self.weight, (lambda t: t.to(dtype),))
        wide._is_param = True
        parameter: torch.nn.Parameter = wide.requires_grad_(self.requires_grad)
        return parameter

    def _changes(self) -> list[View]:
        return [view for view in self.views if view is not torch.detach]

    def requires_grad_(self, requires_grad: bool = True) -> Placeholder:
        self.requires_grad = requires_grad
        return self

    def __getattr__(self, name: str) -> Any:
        form = vars(self).get("weight") and self.weight.form
        if form and not self.views and name in form.attributes and name != "weight_name":
            return form.attributes[name]
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "requires_grad" and not self.views:
            self.weight.set_requires_grad(value)

    def data_ptr(self) -> int:
        if caller() == "peft":  # which compares them, to find tied weights
            return id(self.weight)
        raise UnsupportedError(f"{self.weight.name} has no address outside its module's forward: use a clone() of it")

    def numpy(self, *, force: bool = False) -> Any:
        return self.cpu().numpy(force=force)

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.detach().clone().__dlpack__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._ordinary()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def _ordinary(self) -> torch.Tensor:
        copy = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"streamed({self.weight.name}, {tuple(self.shape)}, {self.dtype}, {self.device})"
