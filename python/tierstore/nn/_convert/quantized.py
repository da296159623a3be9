"""What follows the loading of a quantized model, whichever library's quantizer made it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ... import Error, UnsupportedError
from .._slots import SMALL, is_quantized, slots_of
from .rehearsal import dtype_of_inputs, kind_of, rehearse
from .repack import Bench, stored_recipe
from .trace import Traced


def cannot_run(name: str, method: object, why: object) -> UnsupportedError:
    method = getattr(method, "value", method)
    return UnsupportedError(f"{name} is quantized with {method}, which cannot run here: {why}")


@contextlib.contextmanager
def post_init_by_module(model: nn.Module, bench: Callable[[], Bench]) -> Iterator[None]:
    """Give each layer its weights for its `post_init`, which a quantizer calls once all are loaded."""
    paths = {module: path for path, module in model.named_modules()}
    waiting = [module for module in paths if hasattr(module, "post_init") and is_quantized(module)]

    def post_init(module: Any, *args: Any, **kwargs: Any) -> Any:
        step = functools.partial(type(module).post_init, module, *args, **kwargs)
        return bench().work(paths[module], module, step)

    with contextlib.ExitStack() as undo:
        for module in waiting:
            vars(module)["post_init"] = functools.partial(post_init, module)
            undo.callback(vars(module).pop, "post_init", None)
        yield


def first_calls(model: nn.Module, new_bench: Callable[[], Bench], name: str, method: object) -> None:
    """Let each layer do what it does at its first call, and take the memory of whatever is left."""
    settled, dtype = set(), dtype_of_inputs(model)
    for path, module in model.named_modules():
        if not is_quantized(module):
            continue
        bench = new_bench()
        if (kind := kind_of(module)) in settled:
            bench.empty(path, slots_of(module))
            continue
        before = _recipes(module)
        try:
            bench.work(path, module, functools.partial(rehearse, path, module, dtype, bench.device))
        except (RuntimeError, ImportError, AssertionError, ValueError) as error:
            if isinstance(error, Error):
                raise
            raise cannot_run(name, method, f"{path} fails with {error!r}") from error
        if _recipes(module) == before:
            settled.add(kind)


def _recipes(module: nn.Module) -> dict[str, object]:
    return {
        slot.name: stored_recipe(t)
        for slot in slots_of(module)
        if isinstance(t := slot.tensor, Traced) and (t.nbytes > SMALL or isinstance(t, nn.Parameter))
    }
