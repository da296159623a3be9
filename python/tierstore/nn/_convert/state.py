"""A module's own `load_state_dict`, run on tensors that only record it."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ... import Error
from .._compat import tree_leaves, tree_map_only
from .._slots import SMALL, form_of, is_quantized, slots_of
from .aliases import Memories
from .fit import listed, misshapen, refuse_modifiers, unbound, uncomputed, warn_of_unused
from .memory import Blank, Held, Written
from .recipe import Recipe
from .repack import stored_recipe
from .snapshot import containers, entries
from .trace import Trace, Traced

State = dict[str, torch.Tensor]


@dataclass
class Outcome:
    """The names that `load_state_dict` found on one side only."""

    missing: set[str]
    unused: set[str]


def load_module(root: nn.Module, trace: Trace, source: str, prepare: Callable[[nn.Module, State], None]) -> None:
    """Load a module that no library loads in a way of its own. `prepare` may compute buffers, and rename tensors."""
    stand_in(root, trace)
    state = readable(trace, trace.info.tensors)
    unreadable = trace.info.tensors.keys() - state.keys()
    with torch.no_grad():
        prepare(root, state)
    outcome = load_state(root, state, source)
    outcome.unused |= unreadable
    for name in outcome.missing & outcome.unused:
        trace.read(name)  # raises, and says why it was not readable
    for name, buffer in root.named_buffers(remove_duplicate=False):
        if is_blank(buffer) and name in outcome.unused and name in state and state[name].shape == buffer.shape:
            buffer.copy_(state[name])  # one that is not persistent, but was saved all the same
            outcome.unused.remove(name)

    parameters = dict(root.named_parameters(remove_duplicate=False))
    refuse_modifiers(source, trace.info, outcome.unused, parameters)
    blank = {name for name, tensor in named_tensors(root) if is_blank(tensor)}
    if absent := (blank | outcome.missing) & parameters.keys() | blank & outcome.missing:
        raise unbound(source, [f"{name} is missing" for name in absent])
    if blank:
        raise uncomputed(blank)
    warn_of_missing(source, outcome.missing)
    warn_of_unused(source, outcome.unused)


def warn_of_missing(source: str, names: Collection[str]) -> None:
    if names:
        warnings.warn(f"{source} lacks {listed(names, most=20)}, so the module keeps its own", stacklevel=2)


def readable(trace: Trace, names: Collection[str]) -> dict[str, torch.Tensor]:
    """Return the tensors whose dtypes PyTorch has. The others may well go unused."""
    state: dict[str, torch.Tensor] = {}
    for name in names:
        with contextlib.suppress(Error):
            state[name] = trace.tensor(trace.read(name))
    return state


def named_tensors(root: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from root.named_parameters(remove_duplicate=False)
    yield from root.named_buffers(remove_duplicate=False)


def is_blank(tensor: torch.Tensor) -> bool:
    return tensor.recipe.is_blank() if isinstance(tensor, Traced) else tensor.is_meta


def assign(root: nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(root.get_submodule(path), attribute, tensor)


def stand_in(root: nn.Module, trace: Trace) -> None:
    """Put recording tensors in place of the parameters, their views, and the buffers on the meta device."""
    slots: dict[int, torch.Tensor] = {}
    memories = Memories()
    tensors = list(named_tensors(root))  # which keeps their ids from being reused
    for name, tensor in tensors:
        is_parameter = isinstance(tensor, nn.Parameter)
        if id(tensor) in slots or nn.parameter.is_lazy(tensor) or not (is_parameter or tensor.is_meta):
            continue
        recipe = Blank(tuple(tensor.shape), tensor.dtype, name) if tensor.is_meta else Held.of(tensor)
        slot: torch.Tensor = trace.tensor(recipe)
        if tensor.is_meta and name.rpartition(".")[2] == "num_batches_tracked":
            slot.zero_()  # as batch norms do for an older file, once they see the meta device
        if is_parameter:
            slot = nn.Parameter(slot, tensor.requires_grad)
            memories.add(name, tensor, slot)
        vars(slot).update(vars(tensor) | vars(slot))
        slots[id(tensor)] = slot
    _replace(root, lambda tensor: slots[id(tensor)] if id(tensor) in slots else memories.follow(tensor))


def load_state(root: nn.Module, state: Mapping[str, torch.Tensor], source: str) -> Outcome:
    """Call `load_state_dict`, with its overrides and hooks. What was filled under another name is not missing."""
    before = {id(t): (t, t.recipe) for _, t in named_tensors(root) if isinstance(t, Traced)}
    outcome = Outcome(set(), set())

    def note(_: nn.Module, keys: Any) -> None:  # an override need not return them
        outcome.missing, outcome.unused = set(keys.missing_keys), set(keys.unexpected_keys)

    options = inspect.signature(root.load_state_dict).parameters.values()
    lenient = {"strict": False} if any(o.name == "strict" or o.kind is o.VAR_KEYWORD for o in options) else {}
    try:
        with root.register_load_state_dict_post_hook(note), torch.no_grad():  # type: ignore[no-untyped-call]
            root.load_state_dict(dict(state), **lenient)
    except RuntimeError as error:
        if not str(error).startswith("Error(s) in loading state_dict"):
            raise
        faults = [
            misshapen(name, state[name].shape, tensor.shape)
            for name, tensor in named_tensors(root)
            if name in state and f"size mismatch for {name}:" in str(error) and state[name].shape != tensor.shape
        ]
        raise unbound(source, faults or str(error).split("\n\t")[1:]) from error

    tensors = list(named_tensors(root))
    filled = {id(tensor) for name, tensor in tensors if name in state and name not in outcome.missing}
    for name, tensor in tensors:
        changed = isinstance(tensor, Traced) and tensor.recipe is not before.get(id(tensor), (None, None))[1]
        if (changed or id(tensor) in filled) and not is_blank(tensor):
            outcome.missing.discard(name)
    return outcome


def settle(root: nn.Module) -> dict[int, Recipe]:
    """Return the recipes of the weights that come from the files, by their ids. Other tensors get their values."""
    recipes: dict[int, Recipe] = {}
    for name, parameter in root.named_parameters():
        if isinstance(parameter, Traced) and (recipe := stored_recipe(parameter)).nbytes and recipe.is_from_files():
            recipes[id(parameter)] = recipe.trimmed(name) if isinstance(recipe, Written) else recipe
    for module in filter(is_quantized, root.modules()):
        for slot in slots_of(module):
            if isinstance(tensor := slot.tensor, Traced) and (tensor.nbytes > SMALL or form_of(tensor)):
                recipes[id(tensor)] = stored_recipe(tensor)
    _replace(root, lambda tensor: tensor if id(tensor) in recipes else ordinary(tensor))
    return recipes


def ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor with its values in memory, or on the meta device if it has none."""
    if not isinstance(tensor, Traced):
        return tensor
    recipe = tensor.recipe
    values = recipe.meta() if recipe.is_blank() else tensor.make()
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _replace(root: nn.Module, replacement: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace tensors wherever the modules hold them. What was one tensor stays one."""
    done: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def once(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in done:
            done[id(tensor)] = tensor, replacement(tensor)
        return done[id(tensor)][1]

    for container in containers(root):
        for key, value in entries(container):
            if isinstance(value, torch.Tensor | tuple) and not isinstance(container, set):
                tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
                if any(once(tensor) is not tensor for tensor in tensors):
                    container[key] = tree_map_only(torch.Tensor, once, value)
