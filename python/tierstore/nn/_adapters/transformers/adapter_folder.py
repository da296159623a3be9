"""A folder that holds only an adapter, and names its base."""

from __future__ import annotations

import importlib.util
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .... import CheckpointError
from .repository import LOCATING, find_file

# The head that each of peft's tasks is trained with.
_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}
_OF_THE_ADAPTER = ("revision", "subfolder")


@dataclass
class Adapter:
    name: str
    base: str
    auto_class: Any
    base_options: dict[str, Any]
    _adapter_name: str
    _locating: dict[str, Any]

    def adapt(self, model: Any) -> Any:
        """Return the model with the adapter: itself, unless the adapter is a learned prompt, which peft must feed."""
        import peft

        if peft.PeftConfig.from_pretrained(self.name, **self._locating).is_prompt_learning:
            return peft.PeftModel.from_pretrained(model, self.name, self._adapter_name, **self._locating)
        report = model.load_adapter(self.name, adapter_name=self._adapter_name, adapter_kwargs=dict(self._locating))
        if any(".modules_to_save." in name for name in report.missing_keys):  # transformers 5.17 leaves them random
            saved = peft.load_peft_weights(self.name, device="cpu", **self._locating)
            state = {name.removeprefix("base_model.model."): tensor for name, tensor in saved.items()}
            peft.set_peft_model_state_dict(model, state, self._adapter_name)
        return model.eval()


def find_adapter(name: str, options: Mapping[str, Any]) -> Adapter | None:
    if find_file(name, "config.json", options) or (path := find_file(name, "adapter_config.json", options)) is None:
        return None
    import transformers

    try:
        config = dict(json.loads(Path(path).read_bytes()))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is not a JSON object ({error}): save the adapter again") from None
    if not (base := config.get("base_model_name_or_path")):
        raise CheckpointError(f"{path} names no base model: load that one, and call its load_adapter({name!r})")
    if importlib.util.find_spec("peft") is None:
        raise ModuleNotFoundError(f"{name} is an adapter: pip install peft", name="peft")
    auto = _AUTO_CLASSES.get(config.get("task_type") or "")
    base_options = {option: value for option, value in options.items() if option not in _OF_THE_ADAPTER}
    if config.get("revision") and not os.path.isdir(base):
        base_options["revision"] = config["revision"]
    locating = {option: options[option] for option in LOCATING if option in options}
    locating |= base_options.pop("adapter_kwargs", None) or {}
    adapter_name = base_options.pop("adapter_name", "default")
    return Adapter(name, base, auto and getattr(transformers, auto), base_options, adapter_name, locating)
