"""What is particular to each library of models. The runtime imports none of it."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Protocol

from torch import nn

from .._runtime.controls import Controls
from .._runtime.mixture.layer import Experts


class Adapter(Protocol):
    """The hooks that a library needs in a streamed module, which may hold its models at any depth."""

    def find_experts(self, module: nn.Module, parent: nn.Module) -> Experts | None:
        """Describe a module whose experts can be leased one by one."""

    def install(self, module: nn.Module, controls: Controls) -> None:
        """Adapt a module, if it is the library's, once the weights are streamed."""


def adapters() -> list[Adapter]:
    """Return the adapters of the libraries that the program has imported, and peft's, which it may import later."""
    from . import peft

    libraries = [name for name in ("transformers", "diffusers") if name in sys.modules]
    return [*(import_module(f".{name}.hooks", __package__) for name in libraries), peft]
