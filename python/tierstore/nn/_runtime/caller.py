"""Who is asking. A library's own code needs less of a weight than a program may, and offers no hook to say so."""

from __future__ import annotations

import sys
import traceback
from types import FrameType

_BETWEEN = ("copy", "torch", "tierstore")


def caller() -> str | None:
    """Return the package whose code has called into PyTorch, and so into this one."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if _package(frame) not in _BETWEEN and frame.f_code.co_name not in ("state_dict", "_save_to_state_dict"):
            return _package(frame)
    return None


def level_of_program() -> int:
    """Return the `stacklevel` at which the caller's warning names the line that called into this package."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((n for n, frame in enumerate(frames, 1) if _package(frame) not in ("tierstore", "contextlib")), 1)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
