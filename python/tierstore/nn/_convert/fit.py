"""What is said of a checkpoint that does not fit its module."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterable, Sequence

from ... import CheckpointError, Info, UnsupportedError

# Words in the name of a tensor that says how to read a weight, or what to add to it.
_MODIFIER = re.compile(
    r"(?<![a-z])([qw]?(scales?|zeros?)|scaling|zeropoints?|zp|absmax|quant|scb|g_idx|offsets?|mins?|biases|"
    r"codebooks?|lora)(?![a-z])"
)
# Such a name may have these words too, and still be about no tensor but the weight beside it.
_QUALIFIER = re.compile(
    r"(?<![a-z])(w|inv(erse)?|points?|factor|global|block|pre|[ab]|up|down|default|weight)(?![a-z])"
)
_OF_ACTIVATIONS = re.compile(r"(?<![a-z])(input|output|act|activation|q|k|v|kv|prob|logit)_(scale|zero)|scale_input")
_NARROW = ("F8", "F6", "F4", "I8", "U8")


def unbound(source: str, faults: Sequence[str]) -> CheckpointError:
    return CheckpointError(
        f"{source} does not fit the module: {listed(faults, '; ')}. "
        "Check that the checkpoint was saved from this class and configuration"
    )


def misshapen(name: str, there: Sequence[int], here: Sequence[int]) -> str:
    return f"{name} is {tuple(there)} there, and {tuple(here)} here"


def uncomputed(names: Collection[str]) -> CheckpointError:
    return CheckpointError(
        f"no file holds {listed(names)}, which the module's constructor left on the meta device: build the module "
        "under accelerate.init_empty_weights(), which computes buffers, or assign them before you attach it"
    )


def warn_of_unused(source: str, unused: Collection[str]) -> None:
    if unused:
        warnings.warn(
            f"the module has no place for these tensors of {source}, which are ignored: {listed(unused, most=20)}",
            stacklevel=2,
        )


def refuse_modifiers(source: str, info: Info, unused: Collection[str], loaded: Iterable[str] = ()) -> None:
    """Refuse to ignore a scale, a zero point or the like, without which a weight that is used has other values.

    `loaded` gives the module's names for its weights, where the unused tensors may have been renamed.
    """
    used = info.tensors.keys() - set(unused)
    beside: dict[str, list[str]] = {}
    for name in {*used, *loaded}:
        holder, _, leaf = name.lower().rpartition(".")
        beside.setdefault(holder, []).append(leaf)
    narrow = {name for name in used if len((t := info.tensors[name]).shape) > 1 and t.dtype.startswith(_NARROW)}
    if modifiers := [
        name for name in unused if _modifies(name.lower(), beside, bool(narrow)) or _extends(name, narrow)
    ]:
        raise UnsupportedError(
            f"{source} has {listed(modifiers)}, which the module does not load, and its weights are wrong without "
            "them: use a module that applies them, or a checkpoint in which they have been applied"
        )


def _extends(name: str, weights: Collection[str]) -> bool:
    """Tell whether a name is one of these and a suffix, as in `weight_sf`."""
    return any(name[: suffix.start()] in weights for suffix in re.finditer("[._A-Z]", name))


def _modifies(name: str, beside: dict[str, list[str]], narrow: bool) -> bool:
    if not _MODIFIER.search(name) or _OF_ACTIVATIONS.search(name):
        return False
    parts = name.split(".")
    for at in reversed(range(len(parts))):
        rest = ".".join(parts[at:])
        for weight in beside.get(".".join(parts[:at]), ()):
            words, named = re.subn(rf"(?<![a-z]){re.escape(weight)}(?![a-z])", "", rest, count=1)
            if not _MODIFIER.search(words):
                continue
            if named and rest.startswith(weight):
                return True
            unexplained = re.search("[a-z]", _QUALIFIER.sub("", _MODIFIER.sub("", words)))
            if not unexplained and (named or "weight" in weight):
                return True
    # Weights of a byte or less are seldom whole by themselves, wherever their scales are kept.
    return narrow


def listed(items: Iterable[str], separator: str = ", ", most: int = 5) -> str:
    ordered = sorted(items)
    more = [f"and {len(ordered) - most} more"] if len(ordered) > most else []
    return separator.join([*ordered[:most], *more])


def warn_of_unfilled(model: object, names: Collection[str], path: str) -> None:
    if names:
        warnings.warn(
            f"{path} lacks {listed(names)}, which the initialiser of {type(model).__name__} does not fill: "
            "floats there are NaN, and other values zero, so assign them if the model uses them",
            stacklevel=2,
        )
