"""Who is asking. A library's own code needs less of a weight than a program may, and offers no hook to say so."""

from __future__ import annotations

import sys
from types import FrameType

_BETWEEN = ("copy", "torch", "tierstore")


def caller() -> str | None:
    """Return the package whose code has called into PyTorch, and so into this one."""
    frame: FrameType | None = sys._getframe()
    while frame:
        package: str = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _BETWEEN and frame.f_code.co_name not in ("state_dict", "_save_to_state_dict"):
            return package
        frame = frame.f_back
    return None
