"""tierstore.h, in ctypes."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from . import _errors

NATIVE = Path(__file__).parent / "_native"

OK, WAITING, CLOSED, TOO_LARGE = 0, 1, 3, 6
ERRORS: dict[int, type[_errors.Error]] = {
    2: _errors.ArgumentError,
    CLOSED: _errors.ClosedError,
    4: _errors.NotFoundError,
    5: _errors.PathNotFoundError,
    7: _errors.BusyError,
    8: _errors.LeasedError,
    9: _errors.CheckpointError,
    10: _errors.ChangedError,
    11: _errors.DamagedError,
    12: _errors.CacheError,
    13: _errors.DeviceError,
    15: _errors.ForkError,
    17: _errors.DeviceLostError,
    18: _errors.OriginError,
    19: _errors.DisconnectedError,
}


class Wait(ctypes.Structure):
    _fields_ = (("timeout_ms", c_int64), ("pending", c_uint64))


class Buffer(ctypes.Structure):
    _fields_ = (("host", c_void_p), ("device", c_size_t), ("bytes", c_int64))


class Target(ctypes.Structure):
    _fields_ = (
        ("tensor", c_char_p),
        ("buffer", Buffer),
        ("sliced", c_int32),
        ("dim", c_int32),
        ("start", c_int64),
        ("stop", c_int64),
    )


class Choices(ctypes.Structure):
    _fields_ = (("experts", c_size_t), ("slots", c_size_t), ("count", c_int64), ("wide", c_int32))


class Weight(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("shape", POINTER(c_int64)),
        ("rank", c_size_t),
        ("buffer", Buffer),
    )


_HANDLE, _TEXT, _WAIT = c_uint64, c_char_p, POINTER(Wait)
_NEW_HANDLE, _NEW_JSON = POINTER(c_uint64), POINTER(c_char_p)
_GROUPS = (POINTER(c_char_p), c_size_t)

_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "free": (_TEXT,),
    "resume": (_HANDLE, c_int64),
    "cancel": (_HANDLE,),
    "open": (_TEXT, _NEW_HANDLE),
    "connect": (_TEXT, _NEW_HANDLE),
    "connect_to": (_TEXT, _TEXT, _NEW_HANDLE),
    "on": (_HANDLE, _TEXT, _NEW_HANDLE),
    "close": (_HANDLE,),
    "store_info": (_HANDLE, _NEW_JSON),
    "stats": (_HANDLE, _NEW_JSON),
    "budget": (_HANDLE, _WAIT, POINTER(c_int64)),
    "set_budget": (_HANDLE, _TEXT, _WAIT),
    "drop": (_HANDLE,),
    "inspect": (_TEXT, _WAIT, _NEW_JSON),
    "load": (_HANDLE, _TEXT, _TEXT, _WAIT, _NEW_HANDLE),
    "unload": (_HANDLE, _WAIT),
    "model_info": (_HANDLE, _NEW_JSON),
    "pin": (_HANDLE, *_GROUPS, _WAIT),
    "unpin": (_HANDLE, *_GROUPS),
    "sleep": (_HANDLE, _TEXT, _WAIT),
    "pack": (_HANDLE, _WAIT),
    "pull": (_HANDLE, _WAIT),
    "save_files": (_HANDLE, _TEXT, *_GROUPS, _WAIT),
    "wake": (_HANDLE, _WAIT),
    "set_priority": (_HANDLE, c_int32),
    "consumer_open": (_HANDLE, c_size_t, _NEW_HANDLE),
    "sync": (_HANDLE, _WAIT),
    "prefetch": (_HANDLE, _HANDLE, *_GROUPS),
    "copy": (_HANDLE, _HANDLE, POINTER(Target), c_size_t, _WAIT),
    "acquire": (_HANDLE, _HANDLE, *_GROUPS, _WAIT, _NEW_HANDLE),
    "release": (_HANDLE,),
    "addresses": (_HANDLE, POINTER(c_size_t), c_size_t, POINTER(c_size_t)),
    "lease_info": (_HANDLE, _NEW_JSON),
    "share": (_HANDLE, c_size_t, _NEW_HANDLE),
    "schedule_open": (_HANDLE, _HANDLE, _TEXT, _WAIT, _NEW_HANDLE),
    "schedule_info": (_HANDLE, _NEW_JSON),
    "step": (_HANDLE, c_size_t, c_int32),
    "join": (_HANDLE,),
    "schedule_close": (_HANDLE,),
    "table_open": (_HANDLE, _HANDLE, _TEXT, _WAIT, _NEW_HANDLE),
    "table_info": (_HANDLE, _NEW_JSON),
    "waves": (_HANDLE, c_int32, c_int64, POINTER(c_int32)),
    "fetch": (_HANDLE, c_size_t, c_int32, c_int32, POINTER(Choices)),
    "table_close": (_HANDLE,),
    "publish": (_HANDLE, _TEXT, POINTER(Weight), c_size_t, _WAIT, _NEW_HANDLE),
    "find": (_HANDLE, _TEXT, _TEXT, _WAIT, _NEW_HANDLE),
    "draft_begin": (_HANDLE, _TEXT, _TEXT, _WAIT, _NEW_HANDLE),
    "draft_write": (_HANDLE, _TEXT, c_int64, POINTER(Buffer), _WAIT),
    "draft_commit": (_HANDLE, _WAIT),
    "draft_close": (_HANDLE,),
}


@cache
def library() -> ctypes.CDLL:
    """Load the library, at first use: a process that forks before then can use it in each child."""
    try:
        lib = ctypes.CDLL(str(NATIVE / "libtierstore.so"))
    except OSError as error:
        remedy = "install the package with pip, or run `make lib` in its checkout"
        raise _errors.Error(f"cannot load tierstore's library: {error}; {remedy}") from None
    for name, parameters in _PARAMETERS.items():
        getattr(lib, f"tierstore_{name}").argtypes = parameters
    lib.tierstore_free.restype = None
    lib.tierstore_version.restype = lib.tierstore_error.restype = c_char_p
    lib.tierstore_error_needed.restype = c_int64
    return lib


@cache
def capsule_maker() -> Any:
    """Return capsule.c's function, which unlike the rest is called with the GIL held."""
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, _NEW_HANDLE, c_void_p, c_int32, c_int32, c_uint8, c_uint8, POINTER(c_int64), c_int32, c_bool
    )
    return signature(("tierstore_python_capsule", library()))
