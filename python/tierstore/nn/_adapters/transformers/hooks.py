"""The adapter for transformers: what its models must do another way when they are streamed."""

from __future__ import annotations

import sys
from functools import partial

from torch import nn

from ..._runtime.controls import Controls
from ..._runtime.guards import Method
from ..._runtime.mixture.layer import Experts
from ..bitsandbytes import refuse_dequantizing
from ..saving import save_by_shards
from . import experts, llama4
from .decoding import keep_one_lease
from .graphs import get_compiled_call
from .resizing import allow_resizing


def find_experts(module: nn.Module, parent: nn.Module) -> Experts | None:
    return experts.find_experts(module) or llama4.find_experts(module, parent)


def install(module: nn.Module, controls: Controls) -> None:
    modeling = sys.modules.get("transformers.modeling_utils")  # slow to import, and there if a model is
    if modeling is None or not isinstance(module, modeling.PreTrainedModel):
        return
    vars(module)["get_compiled_call"] = Method(partial(get_compiled_call, controls), module)
    allow_resizing(module, controls)
    refuse_dequantizing(module)
    save_by_shards(modeling.PreTrainedModel)
    if hasattr(module, "generate") and hasattr(module, "prepare_inputs_for_generation"):
        keep_one_lease(module, controls)
