"""The steps by which a store comes to hold the weights of a model that vLLM builds."""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from .. import Store, UnsupportedError
from . import _compat
from ._layers import Layers, size_of
from ._memory import Memory, memories
from ._placement import Placement, Published, place, weights_of
from ._publishing import Publisher, identity
from ._settings import Settings, refuse_writers, room_for_weights
from ._writes import Recorder

_SLEEP_BACKEND = "tierstore"


class Holding:
    def __init__(self, settings: Settings, config: Any, device: torch.device) -> None:
        self._settings, self._config, self._device = settings, config, device
        asked, offload = settings.asks_to_hold(device), config.offload_config
        sizes: tuple[int | None, int | None] = (not asked and room_for_weights(config, device)) or (None, None)
        self._most, self._budget = sizes
        room = -1 if asked or config.model_config.enable_sleep_mode else self._most
        if not asked and (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size):
            room = None  # vLLM's own offloader is to see to it
        self._layers = Layers(room, lambda: refuse_writers(config))
        self.recorder = Recorder(self._layers)
        self.store: Store
        self._publisher: Publisher | None = None
        self._until_loaded = contextlib.ExitStack()
        self._offloader = _offloader(self._layers, _compat.get("get_offloader")())

    def build(self, load: Callable[[], nn.Module]) -> nn.Module:
        """Have vLLM build, load and process the model."""
        if not self._layers.may_hold:  # models ask which offloader is set, and must then see vLLM's own
            return load()

        def run() -> nn.Module:
            theirs = _compat.get("get_offloader")()
            _compat.get("set_offloader")(self._offloader)
            with self._until_loaded:
                self._until_loaded.callback(_compat.get("set_offloader"), theirs)
                return load()

        if self._device.type != "cuda" or not self._config.model_config.enable_sleep_mode:
            return run()

        # This thread allocates from vLLM's pool for weights, where what has been freed upsets its sum for the KV cache.
        def run_aside() -> nn.Module:
            with torch.cuda.device(self._device):
                model = run()
                torch.cuda.synchronize()
            return model

        with ThreadPoolExecutor(1) as aside:
            return aside.submit(contextvars.copy_context().run, run_aside).result()

    def takes(self, model: nn.Module) -> bool:
        """Decide, now that the model is built, whether a store is to hold it."""
        self._layers.hold_if_over(size := size_of(model))
        if not self._layers.are_held:
            return False
        paths = {module: path for path, module in model.named_modules()}
        self._layers.stacks = [[layer for layer in stack if layer.module in paths] for stack in self._layers.stacks]
        for layer in self._layers.all:
            layer.path = paths[layer.module]
        fits = self._most is not None and size <= self._most
        self.store = self._settings.open(self._config, self._device, self._most if fits else self._budget)
        return True

    def process(self, model: nn.Module, versions: list[str]) -> None:
        config = self._config
        self._publisher = Publisher(self.store, identity(config, versions, self._device), self._layers, self.recorder)
        for layer in self._layers.all:
            self._publisher.process(layer, config.model_config, self._device)
        # vLLM goes on to process the whole model, of which only the rest is left.
        self._until_loaded.enter_context(_processed(layer.module for layer in self._layers.all))
        self._until_loaded.enter_context(self.recorder)

    def finish(self, model: nn.Module) -> Placement | None:
        if self._publisher is None:
            return None
        published = self._publish_rest(model, self._publisher)
        config = self._config
        name = str(config.model_config.served_model_name)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        placement = place(published, name, config, self._settings.packs)
        self._layers.forget_scratch()
        self._tell_vllm(placement)
        _compat.logger.info(
            "tierstore holds %d MiB of weights, and found %d of their %d entries in the cache folder: %s",
            sum(memory.nbytes for group in published.groups().values() for memory in group.values()) >> 20,
            len(published.keys) - self._publisher.published,
            len(published.keys),
            placement.summary,
        )
        return placement

    def _publish_rest(self, model: nn.Module, publisher: Publisher) -> Published:
        """Only the largest stack of layers streams. The other weights may be used at any time."""
        stacks = self._layers.stacks
        streamed = max(stacks, key=lambda stack: sum(m.nbytes for layer in stack for m in layer.weights), default=[])
        fixed = {layer.path: weights_of(layer) for layer in self._layers.all if layer.weights and layer not in streamed}
        inside = {id(parameter) for layer in self._layers.all for parameter in layer.module.parameters()}
        outside = [(name, parameter) for name, parameter in model.named_parameters() if id(parameter) not in inside]
        rest = [m for m in memories(model, outside) if m.is_large and m.is_accounted_for()]
        if rest:
            publisher.adopt("rest", model, rest)
        if not rest and not any(layer.weights for layer in self._layers.all):
            raise UnsupportedError(
                "vLLM's kernels keep this model's weights in memory of their own, so tierstore cannot hold them: "
                "leave out 'vram', 'ram', 'connect' and --enable-sleep-mode"
            )
        fixed |= {memory.name: {memory.name: memory} for memory in rest}
        tables = [memory.name for memory in rest if _is_only_looked_up(model, memory)]
        return Published(
            self.store, publisher.keys, model, [layer for layer in streamed if layer.weights], fixed, tables
        )

    def _tell_vllm(self, placement: Placement) -> None:
        config = self._config
        self._offloader.placement = placement
        _compat.get("set_offloader")(self._offloader)
        if not placement.allows_graphs:
            config.compilation_config.cudagraph_mode = _compat.get("CUDAGraphMode").NONE
        # The cache of compiled graphs knows nothing of loaders, and a plain run's would take no steps.
        if not isinstance(config.additional_config, dict):
            raise UnsupportedError("tierstore needs --additional-config to be a JSON object, to keep its graphs apart")
        config.additional_config["tierstore"] = hashlib.sha256(repr(placement.shape).encode()).hexdigest()
        if config.model_config.enable_sleep_mode:
            with contextlib.suppress(ValueError):  # an earlier engine of this process has
                _compat.get("SleepBackends").register_backend(_SLEEP_BACKEND, f"{__package__}._sleep", "Backend")
            config.model_config.sleep_mode_backend = _SLEEP_BACKEND

    def close(self) -> None:
        self._offloader.layers = None
        if self._publisher:
            self._publisher.close()


def _is_only_looked_up(model: nn.Module, memory: Memory) -> bool:
    """A head is an embedding too, of a class of its own, and reads all of its rows."""
    users = [
        module for module in model.modules() if any(p is memory.parameter for p in module.parameters(recurse=False))
    ]
    is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    return not is_tied and all(type(module) is _compat.get("Embedding") for module in users)


@contextlib.contextmanager
def _processed(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Keep vLLM from processing some layers a second time."""
    method = "process_weights_after_loading"
    owners = [each for layer in layers for m in layer.modules() for each in (m, getattr(m, "quant_method", None))]
    shadowed = {id(owner): vars(owner) for owner in owners if hasattr(owner, method) and method not in vars(owner)}
    for attributes in shadowed.values():
        attributes[method] = lambda *_, **__: None
    try:
        yield
    finally:
        for attributes in shadowed.values():
            del attributes[method]


def _offloader(layers: Layers, theirs: Any) -> Any:
    """vLLM hands an offloader each layer as it builds it, and tells it where captures begin and end."""

    class Tierstore(_compat.get("Offloader")):  # type: ignore[misc]
        layers: Layers | None = None
        placement: Placement | None = None

        def wrap_modules(self, modules: Iterable[nn.Module], *args: Any, **kwargs: Any) -> Any:
            if self.layers is not None:
                return self.layers.build(modules)
            return theirs.wrap_modules(modules, *args, **kwargs)

        def sync_prev_onload(self) -> None:
            if self.placement:
                self.placement.join()

        join_after_forward = sync_prev_onload

    offloader = Tierstore()
    offloader.layers = layers
    return offloader
