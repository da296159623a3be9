"""Mixtures of experts that fetch only the experts that the router chose."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ... import Group, UnsupportedError
from ..._torch import borrow
from .guards import Override
from .lender import NO_ROOM, Lender
from .streamer import Streamer
from .swap import Binding
from .weight import starts

IMPLEMENTATION = "tierstore"

_INTERFACE = ("config", "has_gate", "has_bias", "is_transposed", "_apply_gate")
_MOST_VIEWS = 1 << 14

# An expert's matrix and bias, as `linear` takes them.
Linear = tuple[torch.Tensor, torch.Tensor | None]
# An expert's projections, up and down, by their layout and address.
Views = dict[tuple[int, ...], tuple[Linear, Linear]]


def stacks(module: Any) -> list[str]:
    """Name the parameters with a row for each expert, if the module uses `ExpertsInterface`."""
    if not all(hasattr(module, attribute) for attribute in _INTERFACE):
        return []
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    if module.has_bias:
        names += [f"{name}_bias" for name in names]
    return names if all(module._parameters.get(name) is not None for name in names) else []


def warn_of_whole_layers(root: nn.Module) -> None:
    for path, module in root.named_modules():
        named_so = path.rpartition(".")[2] == "experts" or type(module).__name__.endswith("Experts")
        chosen = named_so and "shared" not in path  # every token uses a shared expert
        if chosen and not stacks(module) and any(True for _ in module.parameters()):
            warnings.warn(
                f"{path or type(module).__name__} does not use transformers' ExpertsInterface, so "
                "this mixture streams whole layers, whichever experts the router chooses",
                stacklevel=4,
            )
            return


class Mixture(Override):
    """The experts of one layer."""

    def __init__(self, path: str, lender: Lender, bindings: Mapping[str, Binding], views: Views) -> None:
        self._lender, self._bindings, self._views = lender, bindings, views
        self._weights = [binding.weight for binding in bindings.values()]
        count = self._weights[0].shape[0]
        self._names = [f"{path}.{expert}" for expert in range(count)]
        self._expert_bytes = sum(weight.nbytes for weight in self._weights) // count
        self._part_counts = [[len(w.parts(e)) for w in self._weights] for e in range(count)]

    def groups(self) -> list[Group]:
        return [
            Group(name, [part for w in self._weights for part in w.parts(expert)], expert=True)
            for expert, name in enumerate(self._names)
        ]

    def install(self, module: Any, streamer: Streamer) -> None:
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(IMPLEMENTATION, _forward)
        self._streamer, self._transposed = streamer, module.is_transposed
        self._layout = hash((self._transposed, *((w.shape[1:], w.dtype) for w in self._weights)))
        module._tierstore_mixture = self
        module.config._experts_implementation_internal = IMPLEMENTATION

    def forward(self, module: Any, hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        for name, binding in self._bindings.items():
            if module._parameters[name] is not binding.placeholder:
                raise UnsupportedError(f"replacing {binding.weight.name} is not supported: its experts are streamed")
        tokens, top_k = chosen.shape
        choices = chosen.reshape(-1)
        on_host: list[int] = choices.tolist()  # the layer's one wait for the device
        if tokens == 1:
            experts, inputs = on_host, [hidden] * top_k
        else:
            counts = Counter(on_host)
            experts = sorted(counts)
            order = choices.argsort()
            inputs = list(hidden[order // top_k].split_with_sizes([counts[expert] for expert in experts]))
        if not experts:
            return torch.zeros_like(hidden)

        with self._lender.lock, torch.no_grad():
            outputs = self._run(module, experts, inputs)
        rows = torch.cat(outputs)
        if tokens > 1:
            rows = torch.empty_like(rows).index_copy_(0, order, rows)
        return (rows.view(tokens, top_k, -1) * shares.unsqueeze(-1)).sum(1).to(hidden.dtype)

    def _run(self, module: Any, experts: list[int], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Run the experts in waves that fit, so that each is fetched once."""
        lender = self._lender
        depth = len(lender.holds)
        # A third of the budget leaves room for the layer, and for the next wave to be fetched.
        size = max(1, self._streamer.budget // 3 // self._expert_bytes)
        outputs: list[torch.Tensor] = []
        while (done := len(outputs)) < len(experts):
            wave = experts[done : done + size]
            try:
                try:
                    projections = self._hold(wave)
                except NO_ROOM:
                    if len(wave) == 1:
                        raise
                    size = len(wave) // 2
                    continue
                outputs += _project(module, projections, inputs[done : done + size])
            finally:
                lender.release(depth)
        return outputs

    def _hold(self, wave: list[int]) -> list[tuple[Linear, Linear]]:
        experts = list(dict.fromkeys(wave))
        if not all(0 <= expert < len(self._names) for expert in experts):
            raise UnsupportedError(
                f"the router chose among {experts}, but {self._weights[0].name} has only "
                f"{len(self._names)} experts: expert parallelism is not supported"
            )
        hold = self._lender.hold(tuple(self._names[expert] for expert in experts), experts=True)
        counts = [count for expert in experts for count in self._part_counts[expert]]
        addresses = list(starts(hold.lease.addresses(), counts))
        step = len(self._weights)
        found = {e: self._view(addresses[i * step : (i + 1) * step]) for i, e in enumerate(experts)}
        return [found[expert] for expert in wave]

    def _view(self, addresses: list[int]) -> tuple[Linear, Linear]:
        key = (self._layout, *addresses)
        if (views := self._views.get(key)) is not None:
            return views
        if len(self._views) >= _MOST_VIEWS:
            self._views.clear()
        with torch.inference_mode(False):
            up, down, *biases = (
                borrow(self._lender.store, address, weight.shape[1:], weight.dtype)
                for weight, address in zip(self._weights, addresses, strict=True)
            )
            if self._transposed:
                up, down = up.t(), down.t()
        up_bias, down_bias = biases or (None, None)
        views = self._views[key] = ((up, up_bias), (down, down_bias))
        return views


def _project(
    module: Any, projections: Sequence[tuple[Linear, Linear]], inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Run each expert on its rows, with one activation for them all."""
    dtype = projections[0][0][0].dtype
    if inputs[0].dtype != dtype:
        inputs = [rows.to(dtype) for rows in inputs]
    pairs = zip(inputs, projections, strict=True)
    inner = torch.cat([functional.linear(rows, *up) for rows, (up, _) in pairs])
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    pairs = zip(inner.split_with_sizes([rows.shape[0] for rows in inputs]), projections, strict=True)
    return [functional.linear(rows, *down) for rows, (_, down) in pairs]


def _forward(module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
    """The entry in `ExpertsInterface`."""
    if mixture := vars(module).get("_tierstore_mixture"):
        return mixture.forward(module, hidden_states, top_k_index, top_k_weights)
    # An ordinary model was built from a streamed one's config.
    return type(module).forward.__wrapped__(module, hidden_states, top_k_index, top_k_weights)
