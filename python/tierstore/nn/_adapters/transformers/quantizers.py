"""transformers' quantizers, each step of which is given one module's weights at a time."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .... import Error
from ..._compat import tree_leaves, tree_map_only
from ..._convert.quantized import first_calls, post_init_by_module
from ..._convert.repack import Bench, stored_recipe
from ..._convert.shelf import Shelf, digest
from ..._convert.trace import Trace, Traced
from ..._slots import SMALL, slots_in, slots_of
from ..patching import replacing

# These only compute. What they make is found again by their inputs, and others run at every load.
_PURE = re.compile("Dequantize|Decompress")
_LIBRARIES = ("torch", "transformers", "compressed-tensors", "gguf")


def versions() -> list[str | None]:
    def version(name: str) -> str | None:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
        return None

    return [version(name) for name in _LIBRARIES]


class Quantizing:
    def __init__(self, model: Any, load_config: Any, trace: Trace, shelf: Shelf, device: torch.device) -> None:
        self._model, self._config, self._trace, self._shelf, self._device = model, load_config, trace, shelf, device
        self._settings = load_config.hf_quantizer.quantization_config
        described = json.dumps([model.config.to_dict() | {"_name_or_path": None}], sort_keys=True, default=str)
        self._identity = digest(trace.info.version, versions(), described, load_config.dtype, device.type)
        self._errors: list[Error] = []

    def _bench(self) -> Bench:
        return Bench(self._trace, self._shelf, self._device)

    @contextlib.contextmanager
    def converting(self) -> Iterator[None]:
        """Stand between transformers' loading and the quantizer's operations."""
        quantizer = self._config.hf_quantizer
        converters = [each for each in self._config.weight_mapping or () if hasattr(each, "operations")]
        originals = [list(converter.operations) for converter in converters]
        for converter in converters:
            converter.operations[:] = [
                _Operation(each, self._convert) if hasattr(each, "hf_quantizer") or _is_pure(each) else each
                for each in converter.operations
            ]
        quantize = quantizer.get_quantize_ops
        vars(quantizer)["get_quantize_ops"] = lambda: _Operation(quantize(), self._convert)
        try:
            yield
        finally:
            del quantizer.get_quantize_ops
            for converter, operations in zip(converters, originals, strict=True):
                converter.operations[:] = operations
        for error in self._errors:  # transformers only notes them
            raise error

    def _convert(self, operation: Any, inputs: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        if self._errors:
            raise self._errors[0]
        try:
            return (self._compute if _is_pure(operation) else self._install)(operation, inputs, options)
        except Error as error:
            self._errors.append(error)
            raise

    def _compute(self, operation: Any, inputs: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        recipes = tree_map_only(Traced, lambda tensor: tensor.recipe, dict(inputs))
        label = digest(self._identity, type(operation).__name__, options["full_layer_name"], recipes)
        if (found := self._shelf.get(label)) is None:
            bench = self._bench()
            outputs = operation.convert(tree_map_only(Traced, bench.real, dict(inputs)), **options)
            if all(map(bench.recipe_of, tree_leaves(outputs))):  # as for a norm, which is not quantized
                return tree_map_only(torch.Tensor, lambda t: self._trace.tensor(bench.recipe_of(t)), outputs)  # type: ignore[arg-type, no-any-return]
            flat = {
                json.dumps([name, at if isinstance(value, list) else None]): tensor
                for name, value in outputs.items()
                for at, tensor in enumerate(tree_leaves(value))
            }
            found = self._shelf.put(label, flat)
        outputs = {}
        for place, recipe in found.items():
            name, at = json.loads(place)
            tensor = self._trace.tensor(recipe)
            outputs[name] = tensor if at is None else [*outputs.get(name, ()), tensor]
        return outputs

    def _install(self, operation: Any, inputs: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        """It may return parameters of a class of its own, and leave other tensors on the module."""
        bench, path = self._bench(), options["full_layer_name"].rpartition(".")[0]
        outputs: dict[str, Any] = operation.convert(tree_map_only(Traced, bench.real, dict(inputs)), **options)
        flat = {(name, at): t for name, value in outputs.items() for at, t in enumerate(tree_leaves(value))}
        slots = [slot._replace(name=slot.name.replace("/", ".")) for slot in slots_in(flat, "", set())]
        with contextlib.suppress(AttributeError):  # its name may be a pattern
            slots += slots_of(self._model.get_submodule(path))
        bench.empty(path, slots)
        return {
            name: [flat[name, at] for at in range(len(value))] if isinstance(value, list) else flat[name, 0]
            for name, value in outputs.items()
        }

    @contextlib.contextmanager
    def postprocessing(self) -> Iterator[None]:
        """Be ready for the steps that a quantizer takes on all layers, once they are loaded."""
        paths = {module: path for path, module in self._model.named_modules()}

        def decompress(original: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
            self._decompress(paths[module], module, functools.partial(original, module, *args, **kwargs))

        with post_init_by_module(self._model, self._bench), contextlib.ExitStack() as undo:
            if compressor := getattr(self._config.hf_quantizer, "compressor", None):
                home = sys.modules[type(compressor).__module__]
                undo.enter_context(replacing(f"{home.__name__}:decompress_module", decompress))
                if hasattr(home, "from_accelerate"):  # which would have the library place the weights
                    undo.enter_context(replacing(f"{home.__name__}:from_accelerate", lambda *_: None))
            yield
            if compressor and hasattr(self._model, "ct_decompress_hook"):  # which the first call would run
                compressor.decompress_model(self._model)

    def _decompress(self, path: str, module: nn.Module, step: Callable[[], None]) -> None:
        given = {slot.name: stored_recipe(t) for slot in slots_of(module) if isinstance(t := slot.tensor, Traced)}
        label = digest(self._identity, "decompress", path, given)
        if (found := self._shelf.get(label)) is None or not self._decompress_shapes(module, step):
            self._bench().work(path, module, step, label)
            return
        for name, recipe in found.items():
            setattr(module, name, nn.Parameter(self._trace.tensor(recipe), requires_grad=False))

    def _decompress_shapes(self, module: nn.Module, step: Callable[[], None]) -> bool:
        """Have the module take its decompressed form, with no values."""
        before = dict(module._parameters)
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(parameter, Traced) and parameter.dtype is torch.int64 and parameter.nbytes <= SMALL:
                values = parameter.make()  # a shape
            else:
                values = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            module._parameters[name] = nn.Parameter(values, requires_grad=False)
        try:
            step()
        except RuntimeError:  # it needs the values
            module._parameters.update(before)
            return False
        return True

    def finish(self, name: str) -> None:
        first_calls(self._model, self._bench, name, self._settings.quant_method)


def _is_pure(operation: object) -> bool:
    return bool(_PURE.search(type(operation).__name__))


class _Operation:
    """transformers copies a converter for each parameter. An operation has no state, so they may share it."""

    def __init__(self, operation: Any, convert: Callable[[Any, dict[str, Any], dict[str, Any]], Any]) -> None:
        self._operation, self._convert = operation, convert

    def convert(self, inputs: dict[str, Any], **options: Any) -> Any:
        return self._convert(self._operation, inputs, options)

    def __deepcopy__(self, memo: object) -> _Operation:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._operation, name)
