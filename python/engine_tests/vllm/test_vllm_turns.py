"""The steps' operators under Inductor, without an engine."""

import itertools
from types import SimpleNamespace

import torch
from torch import nn


class Layer(nn.Linear):
    def forward(self, hidden):
        return hidden + super().forward(hidden.tanh())


def steps_of_a_stack_that_runs_twice():
    from torch._inductor import config, memory

    from tierstore.vllm import _turns

    # Inductor keeps the written order unless another saves memory, so each that it tries is made to seem better.
    peaks, estimate = itertools.count(1000, -1), memory.estimate_peak_memory
    memory.estimate_peak_memory = lambda *args: (next(peaks), estimate(*args)[1])
    config.force_disable_caches = True
    taken = []

    class Stepper:
        step = taken.append

        def end(self):
            taken.append("end")

    layers = nn.Sequential(*(Layer(64, 64, bias=False) for _ in range(3))).requires_grad_(False)
    turns = [_turns.Turn("", {"weight": SimpleNamespace(parameter=layer.weight)}, layer) for layer in layers]
    _turns.install(layers, turns, Stepper())
    options = {"enable_auto_functionalized_v2": False}  # as vLLM has it
    with torch.inference_mode():
        torch.compile(lambda hidden: layers(layers(hidden)), fullgraph=True, options=options)(torch.randn(8, 64))
    return taken


def test_steps_keep_their_order_when_the_layers_run_twice(child):
    assert child(steps_of_a_stack_that_runs_twice) == [0, 1, 2, "end"] * 2
