"""The last step of any load: a module's parameters give way to placeholders."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import nn

from .. import ArgumentError, Store
from ._adapters import adapters
from ._convert.origin import Origin
from ._convert.recipe import Recipe
from ._runtime.caller import level_of_program
from ._runtime.controls import Controls
from ._runtime.guards import guard
from ._runtime.handle import Handle
from ._runtime.lender import Lender
from ._runtime.mixture.layer import Layer
from ._runtime.mixture.layers import Layers
from ._runtime.mixture.leased import Views
from ._runtime.placeholder import Placeholder
from ._runtime.plan import survey
from ._runtime.streamer import Streamer
from ._runtime.swap import Binding
from ._runtime.weight import Weight
from ._slots import Form, Slot, form_of, is_wrapper, weight_slots

# Given a weight's name, its recipe and whether it is leased by row, returns a servable recipe.
Serve = Callable[[str, Recipe, bool], Recipe]


class How(NamedTuple):
    store: Store
    owns_store: bool = False
    graphs: bool = False


@contextlib.contextmanager
def opened(store: Store | None, **options: Any) -> Iterator[Store]:
    """Yield the chosen device's view of the store that was given, or else a new store, which a failure closes."""
    options = {name: value for name, value in options.items() if value is not None}
    if store is not None:
        device = options.pop("device", "auto")
        if options:
            raise ArgumentError(
                f"store= was passed with {', '.join(options)}, which shape a new store: "
                "pass them to tierstore.Store instead"
            )
        yield store.on(device)
        return
    with contextlib.ExitStack() as on_failure:
        store = on_failure.enter_context(Store(**options))
        if len(store.devices) > 1:
            raise ArgumentError(
                "a module runs on one device: give the list to tierstore.Store, and pass store= and device="
            )
        yield store
        on_failure.pop_all()


def bind(
    root: nn.Module,
    recipes: Mapping[int, Recipe],
    how: How,
    origin: Origin,
    serve: Serve,
    forms: Mapping[int, Form] = MappingProxyType({}),
    *,
    route: bool = True,
) -> None:
    """Stream the tensors that have a recipe, which is found by their id.

    Other parameters, and buffers, move to the store's device and stay there. With `route`,
    experts are leased one by one.
    """
    if not recipes:
        raise ArgumentError(f"{type(root).__name__} has no parameters to stream")
    libraries = adapters()
    found = {
        path: experts
        for path, module in root.named_modules()
        for library in libraries
        if route and (experts := library.find_experts(module, root.get_submodule(path.rpartition(".")[0])))
    }
    stacks = {
        path: {name: id(root.get_submodule(path).get_parameter(name)) for name in experts.stacks}
        for path, experts in found.items()
    }
    routed = {path: keys for path, keys in stacks.items() if all(key in recipes for key in keys.values())}
    by_row = {key for keys in routed.values() for key in keys.values()}
    if route:  # before any change, since a filter can make it raise
        _warn_of_whole_layers(root, routed)
    lender = Lender(how.store, origin)

    bindings: dict[int, Binding] = {}
    slots = {module: weight_slots(module) for module in root.modules()}
    dense: dict[nn.Module, list[Weight]] = {}
    for path, module in root.named_modules():
        for slot in (slot for slot in slots[module] if id(slot.tensor) in recipes):
            tensor, name = slot.tensor, f"{path}.{slot.name}".removeprefix(".")
            if (key := id(tensor)) not in bindings:
                weight = Weight(name, serve(name, recipes[key], key in by_row), forms.get(key, form_of(tensor)))
                bindings[key] = Binding(weight, Placeholder.parameter(lender, weight, tensor.requires_grad), [])
            if key not in by_row and bindings[key].weight not in dense.setdefault(module, []):
                dense[module].append(bindings[key].weight)

    views: Views = {}
    layers = [
        Layer(path, root.get_submodule(path), found[path], lender, {n: bindings[k] for n, k in keys.items()}, views)
        for path, keys in routed.items()
    ]
    try:
        streamer = Streamer(
            lender,
            survey(root, dense),
            {binding.weight: binding for binding in bindings.values()},
            Layers(lender, layers),
            how.graphs,
        )
    except BaseException:
        lender.close()
        raise

    _replace_tensors(root, slots, bindings, lender)
    root.eval()
    guard(root)
    streamer.install()
    controls = Controls(streamer, bindings.values(), how.owns_store)
    for module in root.modules():
        if "_apply" in vars(module):
            controls.claim(module)
        for library in libraries:
            library.install(module, controls)
    vars(root)["tierstore"] = Handle(how.store, [streamer], how.owns_store)


def _warn_of_whole_layers(root: nn.Module, routed: Container[str]) -> None:
    for path, module in root.named_modules():
        named_so = path.rpartition(".")[2] == "experts" or type(module).__name__.endswith("Experts")
        chosen = named_so and "shared" not in path  # every token uses a shared expert
        if chosen and path not in routed and any(True for _ in module.parameters()):
            warnings.warn(
                f"{path or type(module).__name__} does not use transformers' ExpertsInterface in a way that tierstore "
                "knows, so this mixture streams whole layers, whichever experts the router chooses",
                stacklevel=level_of_program(),
            )
            return


def _replace_tensors(
    root: nn.Module, slots: Mapping[nn.Module, list[Slot]], bindings: Mapping[int, Binding], lender: Lender
) -> None:
    # Holding the old tensors to the end keeps their ids from being reused.
    for module, slot, tensor in [(module, slot, slot.tensor) for module, own in slots.items() for slot in own]:
        is_parameter = slot.holder is module._parameters
        if binding := bindings.get(id(tensor)):
            slot.holder[slot.key] = binding.placeholder
            binding.slots.append((slot.holder, slot.key))
            if is_parameter:  # a module may keep a list of them
                setattr(module, slot.key, binding.placeholder)
        elif is_parameter and not is_wrapper(tensor):
            tensor.data = tensor.data.to(lender.device)
    moved = {buffer: buffer.to(lender.device) for buffer in root.buffers()}
    for module in root.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[name] = moved[buffer]
