"""One lease for the whole of `generate`, or a static cache for its graphs, by way of public methods alone."""

from __future__ import annotations

import functools
import inspect
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..._runtime.controls import Controls
from ..._runtime.guards import Method
from .graphs import with_static_cache


@dataclass
class _Generation:
    """A call of `generate`."""

    model: object
    until_return: ExitStack
    steps: int = 0


_current: ContextVar[_Generation | None] = ContextVar("generation", default=None)


def keep_one_lease(model: Any, controls: Controls) -> None:
    if "prepare_inputs_for_generation" in vars(model):
        return  # the program's own, which stays: each step then takes a lease
    _surround_generate(type(model))
    step = Method(functools.partial(_step, controls), model)
    vars(step)["__signature__"] = inspect.signature(model.prepare_inputs_for_generation)  # `generate` reads it
    vars(step)["graphs"] = controls.graphs
    vars(model)["prepare_inputs_for_generation"] = step


def _step(controls: Controls, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    generation = _current.get()
    if generation is not None and generation.model is model:
        generation.steps += 1
        if generation.steps == 2:  # the first has shown whether the model fits
            generation.until_return.enter_context(controls.keep_resident())
    return type(model).prepare_inputs_for_generation(model, *args, **kwargs)


def _surround_generate(cls: Any) -> None:
    """Mark where `generate` begins and ends, which changes nothing for a model that is not streamed.

    This is set on the class. On the model, it would either keep the model's memory until the cycle
    collector ran, or lose the model in `from_pretrained(path).generate(ids)`.
    """
    if getattr(cls.generate, "marks_generation", False):
        return
    own = vars(cls).get("generate")

    @functools.wraps(cls.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(vars(self).get("prepare_inputs_for_generation"), "graphs", False):
            kwargs = dict(with_static_cache(self, args, kwargs))
        with ExitStack() as until_return:
            until_return.callback(_current.reset, _current.set(_Generation(self, until_return)))
            return (own.__get__(self) if own else super(cls, self).generate)(*args, **kwargs)

    vars(generate)["marks_generation"] = True
    cls.generate = generate
