"""`gguf_file=`. For most architectures transformers dequantizes the whole file in one call, which is made to yield."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from ...._torch import layout
from ..._convert.recipe import Read
from ..._convert.shelf import Shelf, digest
from ..._convert.trace import Trace, Traced
from ..patching import replacing
from .quantizers import versions

_MODULE = "transformers.modeling_gguf_pytorch_utils"
READER = f"{_MODULE}:load_gguf_checkpoint"
_LAST = "the last entry"


def as_stored(trace: Trace, name: str) -> Traced:
    """Return a tensor of the file, with its blocks as bytes."""
    dtype, shape = layout(trace.info.tensors[name])
    return trace.tensor(Read(shape, dtype, name))


def dequantized(trace: Trace, shelf: Shelf, read: Callable[[], Any], *facts: object) -> dict[str, torch.Tensor]:
    """Return the tensors that `read` makes, from the cache folder. It runs only if they are not all there."""
    search, labels = itertools.tee(digest(trace.info.version, versions(), facts, n) for n in itertools.count())
    found: dict[str, torch.Tensor] = {}
    while entry := shelf.get(next(search)):
        found |= {name: trace.tensor(recipe) for name, recipe in entry.items()}
        if found.pop(_LAST, None) is not None:
            return found

    def shelve(tensors: dict[str, torch.Tensor], keeps: Callable[[torch.Tensor], bool]) -> None:
        if ready := {name: t for name, t in tensors.items() if not isinstance(t, Traced) and not keeps(t)}:
            tensors |= {name: trace.tensor(recipe) for name, recipe in shelf.put(next(labels), ready).items()}

    with replacing(f"{_MODULE}:get_gguf_hf_weights_map", functools.partial(_watch, shelve)):
        tensors: dict[str, torch.Tensor] = read()["tensors"]
    shelve(tensors, lambda _: False)
    if all(isinstance(tensor, Traced) and isinstance(tensor.recipe, Read) for tensor in tensors.values()):
        shelf.put(next(labels), {_LAST: torch.ones(1, device="cpu")})  # none was changed after it had gone
    return tensors


def _watch(
    shelve: Callable[..., None], original: Callable[..., Any], model: Any, processor: Any, *args: Any, **kwargs: Any
) -> Any:
    """The processor sees each tensor, and all that has been made before it."""
    block: list[str] = []

    def process(**given: Any) -> Any:
        # Experts are stacked from several tensors of their block.
        same_block, block[:] = block == (this := given["name"].split(".")[:2]), this
        shelve(given["parsed_parameters"]["tensors"], lambda tensor: same_block and (tensor.ndim != 2))
        return type(processor).process(processor, **given)

    vars(processor).setdefault("process", process)
    return original(model, processor, *args, **kwargs)
