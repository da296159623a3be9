"""A tiered weight store for model inference: VRAM, pinned RAM and disk under one set of budgets.

Importing this package loads neither PyTorch nor the native library.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ._draft import Draft
from ._errors import (
    ArgumentError,
    BusyError,
    CacheError,
    ChangedError,
    CheckpointError,
    ClosedError,
    DamagedError,
    DeviceError,
    DeviceLostError,
    DisconnectedError,
    Error,
    ForkError,
    LeasedError,
    NotFoundError,
    OriginError,
    TooLargeError,
    UnsupportedError,
)
from ._holding import Address
from ._info import Group, GroupInfo, Info, Part, TensorInfo, inspect
from ._lease import Lease, Selection, Tensor
from ._model import Model
from ._schedule import Schedule
from ._store import Store, connect
from ._table import ExpertTable

__version__ = "0.1.0"

# The names that need PyTorch are left out, so that a star import works without it.
__all__ = [
    "Address",
    "ArgumentError",
    "BusyError",
    "CacheError",
    "ChangedError",
    "CheckpointError",
    "ClosedError",
    "DamagedError",
    "DeviceError",
    "DeviceLostError",
    "DisconnectedError",
    "Draft",
    "Error",
    "ExpertTable",
    "ForkError",
    "Group",
    "GroupInfo",
    "Info",
    "Lease",
    "LeasedError",
    "Model",
    "NotFoundError",
    "OriginError",
    "Part",
    "Schedule",
    "Selection",
    "Store",
    "Tensor",
    "TensorInfo",
    "TooLargeError",
    "UnsupportedError",
    "connect",
    "inspect",
]

if TYPE_CHECKING:
    from ._loader import iter_tensors as iter_tensors
    from ._loader import load_file as load_file
    from .nn import attach as attach
    from .nn import from_pretrained as from_pretrained
else:
    _NEED_TORCH = {"attach": ".nn", "from_pretrained": ".nn", "iter_tensors": "._loader", "load_file": "._loader"}

    def __getattr__(name):
        if name not in _NEED_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(_NEED_TORCH[name], __name__), name)
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "transformers"):
                raise
            message = f"tierstore.{name} needs {error.name}: pip install {error.name}"
            raise ModuleNotFoundError(message, name=error.name) from None
