"""A module's tensors as they are published, and their way back into a module on the meta device.

They are what loading left behind, so load hooks do not see them a second time.
"""

from __future__ import annotations

import torch
from torch import nn

from .fit import misshapen, refuse_modifiers, unbound, warn_of_unused
from .state import is_blank, named_tensors, stand_in, warn_of_missing
from .trace import Trace


def tensors_of(root: nn.Module) -> dict[str, torch.Tensor]:
    tensors = dict([*root.named_parameters(), *root.named_buffers()])
    for name, module in _with_extra_state(root).items():
        if isinstance(state := module.get_extra_state(), torch.Tensor):
            tensors[name] = state
    return tensors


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
