"""`--model-loader-extra-config`."""

from __future__ import annotations

import difflib
import json
from typing import Any

from .. import ArgumentError

_KEYS: dict[str, tuple[tuple[type, ...], str]] = {
    "pack": ((bool,), "true or false"),
    "cache_dir": ((str,), "a folder's path"),
    "cache_size": ((int, str), 'bytes, or a size such as "100GiB"'),
    "reads": ((str,), '"auto", "nomap" or "buffered"'),
}


def parse(given: object) -> dict[str, Any]:
    """Return arguments for a `Store`, which checks their values."""
    try:
        settings = json.loads(given) if isinstance(given, str) else given
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        raise ArgumentError(
            f'--model-loader-extra-config must be a JSON object, such as {{"pack": true}}, and not {given!r}'
        )
    for key, value in settings.items():
        if key not in _KEYS:
            near = "".join(f" (did you mean {name!r}?)" for name in difflib.get_close_matches(key, _KEYS, 1))
            raise ArgumentError(
                f"tierstore has no setting {key!r} in SGLang{near}, where it only loads the weights: "
                f"--model-loader-extra-config may give {', '.join(_KEYS)}"
            )
        types, wanted = _KEYS[key]
        if value is not None and type(value) not in types:
            raise ArgumentError(f"{key!r} is {value!r} in --model-loader-extra-config: give {wanted}")
    return {key: value for key, value in settings.items() if value is not None}
