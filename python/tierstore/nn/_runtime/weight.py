"""A streamed weight, and the tensor that shows it while it is leased."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from ... import Part, Store, UnsupportedError
from ..._torch import borrow
from .. import _compat
from .._convert.recipe import Read, Recipe
from .._slots import Form


def written(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"writing to {name} is not supported: it is streamed, and eviction would lose the change. "
        "Change an ordinary copy of the model, and pass that to tierstore.attach"
    )


def _kept(name: str) -> str:
    return f"a view of {name} was kept after its lease ended: keep a clone() of it instead"


class Leased(torch.nn.Parameter):
    """A parameter over leased memory. Operators take it for a plain one."""

    weight_name: str

    @property
    def data(self) -> torch.Tensor:
        return self.detach()  # unlike the real `data`, this counts writes with its parameter

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """A call may put other values here for a while. One that leaves them is taken to have written."""
        if value is self:
            return
        if value.dtype != self.dtype or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise written(self.weight_name)
        own = vars(self).get("_displaced", (self.detach(),))[0]
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        vars(self)["_displaced"] = own, self  # so that the call is seen to hold it
        if self.is_set_to(own):
            del vars(self)["_displaced"]

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.detach().__dlpack__(*args, **kwargs)  # so that the export counts as a view

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Parameter:
        return torch.nn.Parameter(self.detach().clone(), self.requires_grad)


class Revoked(Leased):
    """What a kept parameter becomes, where its storage cannot be made to raise."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        kept = next(leaf for leaf in _compat.tree_leaves((args, kwargs)) if isinstance(leaf, Revoked))
        raise RuntimeError(_kept(kept.weight_name))


class Loan:
    """A weight's view of its dense address. It serves every lease, unless it is misused."""

    def __init__(self, weight: Weight, store: Store, address: int) -> None:
        with outside_inference_mode():
            self.tensor = weight.parameter(borrow(store, address, weight.shape, weight.dtype), Leased)
            self.alias = self.tensor.detach()  # shares the count of writes, which a plain tensor gives faster
        self._name = self.tensor.weight_name = weight.name
        self.address = address
        weight.loans.add(self)
        self._storage = self.tensor.untyped_storage()
        self.storage_id = _compat.storage_id(self.tensor)
        self._viewers = _compat.storage_users(self.storage_id)

    def is_viewed(self) -> bool:
        return _compat.storage_users(self.storage_id) > self._viewers

    def holders(self) -> int:
        """Return a count that rises with each reference to the parameter, and each view of it."""
        return sys.getrefcount(self.tensor) + _compat.storage_users(self.storage_id)

    def was_written(self) -> bool:
        return _compat.write_count(self.alias) != 0 or "_displaced" in vars(self.tensor)

    def revoke(self, keeper: Callable[[], object]) -> None:
        """Make what was kept raise, as its memory may soon hold other bytes. A view that cannot keeps the lease."""
        # NumPy reads by address, so its views cannot be made to raise, nor told from PyTorch's.
        if self.is_viewed() and (self._storage.device.type == "cpu" or not _compat.forbid_access):
            vars(self._storage)["lease"] = keeper()
        if _compat.forbid_access:
            _compat.forbid_access(self.storage_id, _kept(self._name))
        else:
            _compat.forbid_writes(self.alias)
            self.tensor.__class__ = Revoked


class Weight:
    """One parameter, however many modules share it."""

    def __init__(self, name: str, recipe: Recipe, form: Form | None = None) -> None:
        self.name, self.recipe, self.form = name, recipe, form
        self.shape, self.dtype, self.nbytes = recipe.shape, recipe.dtype, recipe.nbytes
        self.group: str | None = None  # stays None for a stack of experts
        self.loan: Loan | None = None  # the latest
        self.loans: weakref.WeakSet[Loan] = weakref.WeakSet()  # a lease and a schedule each have theirs
        # Kernels are chosen by this flag even under no_grad, so the loan has the parameter's.
        self.requires_grad = False
        self.saved_as: tuple[str, Callable[[], torch.Tensor | None]] = "", lambda: None  # in the latest state_dict

    def arranged(self, values: torch.Tensor) -> torch.Tensor:
        """Return the weight, given its values as they lie in memory."""
        return values.permute(self.form.order) if self.form else values

    def meta(self) -> torch.Tensor:
        return self.arranged(self.recipe.meta())

    def parameter(self, values: torch.Tensor, kind: type[torch.nn.Parameter]) -> Any:
        if self.form:
            return self.form.dress(values, kind).requires_grad_(self.requires_grad)
        return kind(values, self.requires_grad)

    def set_requires_grad(self, value: bool) -> None:
        self.requires_grad = value
        for loan in self.loans:
            with contextlib.suppress(RuntimeError):  # it was revoked
                loan.tensor.requires_grad = value

    def reads(self) -> list[Read]:
        """Return the runs of file bytes that make the weight. A stack of experts may have them only row by row."""
        return self.recipe.reads() or [read for row in range(self.shape[0]) for read in self._reads(row)]

    def parts(self, row: int | None = None) -> list[Part]:
        """Return what a group must hold, in order, for the weight or for one row of it."""
        return [read.part for read in (self.reads() if row is None else self._reads(row))]

    def _reads(self, row: int) -> list[Read]:
        recipe = self.recipe.narrow(0, row, row + 1)
        reads = recipe and recipe.reads()
        if not reads:
            raise AssertionError(f"{self.name} should have been converted")
        return reads


def outside_inference_mode() -> contextlib.AbstractContextManager[object]:
    """Leave that mode, and only if it is on: interrupted, PyTorch's context sets the modes back at some later time."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()


def shares(tensor: torch.Tensor, storage_ids: set[int]) -> bool:
    return tensor.layout is torch.strided and _compat.storage_id(tensor) in storage_ids


def starts(addresses: Sequence[int], part_counts: Sequence[int]) -> Iterator[int]:
    """Yield where each weight begins, given where each of its parts does."""
    at = 0
    for count in part_counts:
        yield addresses[at]
        at += count
