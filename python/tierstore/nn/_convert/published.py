"""A module's tensors as they are published, and their way back into a module on the meta device.

They are what loading left behind, so load hooks do not see them a second time.
"""

from __future__ import annotations

import torch
from torch import nn

from .._slots import Form, is_quantized, is_wrapper, slots_of
from .fit import misshapen, refuse_modifiers, unbound, warn_of_unused
from .recipe import Read, Recipe
from .repack import weights_in
from .state import is_blank, named_tensors, stand_in, warn_of_missing
from .trace import Trace


def tensors_of(root: nn.Module) -> dict[str, torch.Tensor]:
    tensors = dict([*root.named_parameters(), *root.named_buffers()])
    for name, module in _with_extra_state(root).items():
        if isinstance(state := module.get_extra_state(), torch.Tensor):
            tensors[name] = state
    return tensors


def weights_of(root: nn.Module) -> tuple[dict[str, torch.Tensor], dict[int, Recipe], dict[int, Form]]:
    """Return all that is to be published. For what is then streamed, return recipes and forms by the tensors' ids."""
    tensors = {name: tensor for name, tensor in tensors_of(root).items() if not is_wrapper(tensor)}
    recipes: dict[int, Recipe] = {
        id(tensor): Read(tuple(tensor.shape), tensor.dtype, name)
        for name, tensor in root.named_parameters()
        if name in tensors and tensor.nbytes
    }
    forms = {}
    for path, module in root.named_modules():
        for places, form, values in weights_in(path, slots_of(module)) if is_quantized(module) else ():
            name, first = f"{path}.{places[0].name}".removeprefix("."), places[0].tensor
            for slot in places:
                slot.holder[slot.key] = first
            tensors[name], recipes[id(first)] = values, Read(tuple(values.shape), values.dtype, name)
            if not form.is_plain:
                forms[id(first)] = form
    return tensors, recipes, forms


def load_published(root: nn.Module, trace: Trace, source: str) -> None:
    stand_in(root, trace)
    unused, faults = set(trace.info.tensors), []
    for name, tensor in named_tensors(root):
        if name in unused:
            unused.remove(name)
            if (read := trace.read(name)).shape == tensor.shape:
                tensor.detach().copy_(trace.tensor(read))
            else:
                faults.append(misshapen(name, read.shape, tensor.shape))
    faults += [f"{n} is missing" for n, t in named_tensors(root) if is_blank(t) and n not in trace.info.tensors]
    if faults:
        raise unbound(source, faults)

    stateful = _with_extra_state(root)
    for name in unused & stateful.keys():
        stateful[name].set_extra_state(trace.make(trace.read(name)))
    refuse_modifiers(source, trace.info, unused - stateful.keys())
    warn_of_missing(source, stateful.keys() - unused)
    warn_of_unused(source, unused - stateful.keys())


def _with_extra_state(root: nn.Module) -> dict[str, nn.Module]:
    return {
        f"{path}._extra_state".removeprefix("."): module
        for path, module in root.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }
