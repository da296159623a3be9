"""How tensors are described in DLPack."""

import ctypes
import math
from collections.abc import Sequence

from ._abi import capsule_maker
from ._calls import Handle
from ._info import TensorInfo

CPU, CUDA = 1, 2

# Type codes and bits. FP8 has had codes since DLPack 1.1.
_TYPES = {
    "I8": (0, 8),
    "I16": (0, 16),
    "I32": (0, 32),
    "I64": (0, 64),
    "U8": (1, 8),
    "U16": (1, 16),
    "U32": (1, 32),
    "U64": (1, 64),
    "F16": (2, 16),
    "F32": (2, 32),
    "F64": (2, 64),
    "BF16": (4, 16),
    "C64": (5, 64),
    "BOOL": (6, 8),
    "F8_E4M3": (10, 8),
    "F8_E4M3FNUZ": (11, 8),
    "F8_E5M2": (12, 8),
    "F8_E5M2FNUZ": (13, 8),
    "F8_E8M0": (14, 8),
}


def layout(info: TensorInfo) -> tuple[str, tuple[int, ...]]:
    """Return the dtype and shape that a tensor goes out as. Packed types, such as GGUF's blocks, are rows of bytes."""
    if info.dtype in _TYPES:
        return info.dtype, info.shape
    outer = info.shape[:-1]
    rows = math.prod(outer)
    if rows == 0:
        return "U8", (*outer, 0)
    if info.nbytes % rows:
        return "U8", (info.nbytes,)
    return "U8", (*outer, info.nbytes // rows)


def capsule(
    lease: Handle | None, address: int, device: tuple[int, int], dtype: str, shape: Sequence[int], versioned: bool
) -> object:
    """Describe contiguous memory. The capsule takes over the lease."""
    sizes = (ctypes.c_int64 * len(shape))(*shape)
    return capsule_maker()(lease, address, *device, *_TYPES[dtype], sizes, len(shape), versioned)
