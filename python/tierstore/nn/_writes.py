"""Which of its arguments an operator changes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ._compat import schema, tree_leaves


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    """Yield the arguments that an operator writes to."""
    if not schema(func).is_mutable:
        return
    for at, argument in enumerate(schema(func).arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from tree_leaves(args[at] if at < len(args) else kwargs.get(argument.name))
