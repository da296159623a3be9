"""Between the store's terms and PyTorch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch.utils.dlpack import from_dlpack

from . import _dlpack
from ._abi import Buffer
from ._errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from ._calls import Handle
    from ._info import TensorInfo
    from ._link import Link

_NAMES = {
    "BOOL": "bool",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # one element is two of the file's
}
_TORCH_DTYPES: dict[str, torch.dtype] = {ours: getattr(torch, n) for ours, n in _NAMES.items() if hasattr(torch, n)}
_FILE_DTYPES = {dtype: name for name, dtype in _TORCH_DTYPES.items()}


def torch_dtype(dtype: str) -> torch.dtype:
    if dtype not in _TORCH_DTYPES:
        raise UnsupportedError(f"PyTorch {torch.__version__} has no dtype for {dtype}")
    return _TORCH_DTYPES[dtype]


def file_dtype(dtype: torch.dtype) -> str:
    if dtype not in _FILE_DTYPES:
        raise UnsupportedError(f"checkpoints have no dtype for {dtype}; view the tensor as another")
    return _FILE_DTYPES[dtype]


def file_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    if file_dtype(tensor.dtype) != "F4":
        return tuple(tensor.shape)
    *outer, pairs = tensor.shape or (1,)
    return (*outer, 2 * pairs)


def layout(info: TensorInfo) -> tuple[torch.dtype, tuple[int, ...]]:
    """Return a tensor's dtype and shape in PyTorch. A packed type that it lacks comes as rows of bytes."""
    return _TORCH_DTYPES.get(info.dtype, torch.uint8), _dlpack.layout(info)[1]


def torch_device(store: Link) -> torch.device:
    """Return where the store's leases lie."""
    return torch.device("cpu" if store._gpu is None else store.device)


def borrow(store: Link, address: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return a view of leased memory that holds nothing and touches no byte. The caller answers for its lifetime."""
    return wrap(None, address, store._dlpack_device, shape, dtype)


def wrap(
    lease: Handle | None, address: int, device: tuple[int, int], shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """Return a view that takes over the lease."""
    if device[0] == _dlpack.CUDA:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    if 0 in shape:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu" if device[0] == _dlpack.CPU else f"cuda:{device[1]}")
    # Not every PyTorch takes every one-byte type through DLPack.
    carrier = "U8" if dtype.itemsize == 1 else file_dtype(dtype)
    tensor = from_dlpack(_dlpack.capsule(lease, address, device, carrier, shape, versioned=False))
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def is_plain(tensor: torch.Tensor) -> bool:
    """Report whether the tensor's bytes are its elements, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, or a copy of it, for which is_plain holds."""
    _require_dense(name, tensor)
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def buffer(store: Link, name: str, tensor: torch.Tensor) -> Buffer:
    _require_dense(name, tensor)
    if tensor.device.type == "cpu":
        return Buffer(tensor.data_ptr(), 0, tensor.nbytes)
    if str(tensor.device) != store.device:
        raise ArgumentError(f"the tensor for {name!r} is on {tensor.device}, but the store is on {torch_device(store)}")
    return Buffer(None, tensor.data_ptr(), tensor.nbytes)


def wait_for_current_stream(device: torch.device) -> None:
    torch.cuda.current_stream(device).synchronize()


def _require_dense(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"{name!r} needs a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise UnsupportedError(f"the tensor for {name!r} is sparse, nested or quantized; pass its dense parts")
