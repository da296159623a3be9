"""Every private name of PyTorch that we use. Importing this checks them, so a build that lacks one is refused at once.

Builds differ, and not only by version: two of these names were long compiled into CUDA builds alone.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from .. import UnsupportedError


def _unsupported(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"PyTorch {torch.__version__} lacks torch.{name}, which streaming a module needs: "
        "install a release of PyTorch from 2.4 to 2.16, or a newer tierstore"
    )


def _require(name: str, owner: object = torch) -> Any:
    try:
        return attrgetter(name)(owner)
    except AttributeError:
        raise _unsupported(name if owner is torch else f"{type(owner).__name__}.{name}") from None


tree_leaves: Callable[[Any], list[Any]] = _require("utils._pytree.tree_leaves")
tree_flatten: Callable[[Any], tuple[list[Any], Any]] = _require("utils._pytree.tree_flatten")
tree_unflatten: Callable[[list[Any], Any], Any] = _require("utils._pytree.tree_unflatten")
tree_map_only: Callable[[Any, Callable[[Any], Any], Any], Any] = _require("utils._pytree.tree_map_only")

DispatchMode: Any = _require("utils._python_dispatch.TorchDispatchMode")

# For subclasses of Tensor that have no memory, and see operators only in `__torch_dispatch__`.
disabled_torch_function: Any = _require("_C._disabled_torch_function_impl")
make_wrapper_subclass: Callable[..., Any] = _require("Tensor._make_wrapper_subclass")
# A tensor of another class over the same memory, with no say for either class.
make_subclass: Callable[..., Any] = _require("Tensor._make_subclass")
# Given a tensor that holds others, and a function of each one's name and itself, makes one that holds the results.
transform_subclass: Callable[..., Any] = _require("utils._python_dispatch.transform_subclass")

# How often a tensor, or any view of it, was written to.
write_count: Callable[[torch.Tensor], int] = attrgetter("_version")
# An operator's signature.
schema: Callable[[Any], Any] = attrgetter("_schema")


def storage_id(tensor: torch.Tensor) -> int:
    """Return the address of the object behind a tensor's storage, which its views share."""
    address: int = tensor.untyped_storage()._cdata
    return address


def _read_storage_users(storage: int) -> int:
    """Read the count where `c10::intrusive_ptr_target` has it, after the pointer to its virtual table."""
    return ctypes.c_uint32.from_address(storage + ctypes.sizeof(ctypes.c_void_p)).value


# How many refer to a storage, given its id. CPU builds up to 2.6 have no function for it.
storage_users: Callable[[int], int] = getattr(torch._C, "_storage_Use_Count", _read_storage_users)

# Given a storage's id and a message, makes every use of it raise. No build before 2.6 has it, nor most CPU builds.
forbid_access: Callable[[int, str], None] | None = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
# What is left for those: makes writes to a tensor's storage raise.
forbid_writes: Callable[[torch.Tensor], None]
if forbid_access is None:
    forbid_writes = _require("_C._set_throw_on_mutable_data_ptr")


def end_graph_pool(device: int, pool: object) -> None:
    """Stop allocating from a capture's pool. Only CUDA builds can, and the older ones by another name."""
    end = getattr(torch._C, "_cuda_endAllocateToPool", None) or _require("_C._cuda_endAllocateCurrentStreamToPool")
    end(device, pool)


def _check_members() -> None:
    """Check what is used or overridden as a member of PyTorch's objects."""
    for name in ("_parameters", "_buffers", "_call_impl", "_apply", "_save_to_state_dict", "_load_from_state_dict"):
        _require(name, torch.nn.Module())
    _require("ops.aten._to_copy.default._schema")
    _require("Tensor._version")
    _require("UntypedStorage._cdata")


def _check_storage_users() -> None:
    """A count that missed views would let them outlive their lease unseen."""
    # Whatever mode or default device the first use comes under, this gives a plain tensor.
    tensor = torch.frombuffer(bytearray(1), dtype=torch.uint8)
    storage = storage_id(tensor)
    alone = storage_users(storage)
    views = [tensor.detach(), tensor.detach()]
    if storage_users(storage) != alone + len(views):
        raise _unsupported("_C._storage_Use_Count")


_check_members()
_check_storage_users()
