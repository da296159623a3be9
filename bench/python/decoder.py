"""Decoding at batch 1, timed and checked."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import Comparison, Setup, timed

PROMPT = [[1, 15, 230, 40, 17, 92, 66, 31]]


def plain_model(setup: Setup, folder: Path | None = None) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder or setup.folder, device_map=setup.device)


def accelerate_model(setup: Setup, budget: int, *, disk: bool) -> Any:
    if not setup.on_gpu and not disk:
        raise RuntimeError("offloading to the CPU needs a GPU")
    return transformers.AutoModelForCausalLM.from_pretrained(
        setup.folder,
        device_map="auto",
        max_memory={0: budget, "cpu": 0 if disk else 1 << 40} if setup.on_gpu else {"cpu": budget},
        offload_folder=setup.scratch / "offload" if disk else None,
    )


class Decoder:
    """Goes on from one prompt, a few tokens at a time.

    It is fed random tokens. Left to its own, a random model repeats one, and a mixture then keeps to the same experts.
    """

    def __init__(self, setup: Setup, model: Any, tokens: int, warm_up: int) -> None:
        self.model, self.tokens, self._device = model, setup.tokens(tokens), setup.device
        self.logits: list[torch.Tensor] = []
        self.uploads: list[float] = []  # bytes a token, in each round
        self._input, self._cache = torch.tensor(PROMPT, device=self._device), self._new_cache()
        self._random = torch.Generator(self._device).manual_seed(0)
        self._steps(1 + setup.tokens(warm_up))

    def _new_cache(self) -> Any:
        return None

    def _forward(self) -> torch.Tensor:
        out = self.model(self._input, past_key_values=self._cache, use_cache=True)
        self._cache = out.past_key_values
        return out.logits[0, -1]

    @torch.inference_mode()
    def _steps(self, count: int) -> None:
        for _ in range(count):
            self.logits.append(logits := self._forward())
            self._input = torch.randint(len(logits), (1, 1), generator=self._random, device=self._device)
            logits.argmax().item()  # as a server would, to send it

    def speed(self) -> float:
        """Return tokens a second."""
        return self.tokens / timed(lambda: self._steps(self.tokens))[0]

    def streaming_speed(self) -> float:
        """Return the tokens a second of a model in a store, and note what that uploads."""
        self._steps(1)  # takes up what was fetched ahead while the others ran
        before = self.model.tierstore.stats()["bytes_uploaded"]
        speed = self.speed()
        self.uploads.append((self.model.tierstore.stats()["bytes_uploaded"] - before) / self.tokens)
        return speed

    def generate_speed(self) -> float:
        """Return the tokens a second of `generate`, the prompt's pass included."""
        prompt, count = torch.tensor(PROMPT, device=self._device), self.tokens
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return count / timed(lambda: self.model.generate(prompt, attention_mask=torch.ones_like(prompt), **options))[0]

    def differences(self, reference: Decoder) -> list[float]:
        """Return each step's distance from the reference's logits, as a share of their length."""
        reference._steps(len(self.logits) - len(reference.logits))
        pairs = zip(self.logits, reference.logits, strict=False)
        return [float((got.float() - want.float()).norm() / want.float().norm()) for got, want in pairs]


class GraphDecoder(Decoder):
    """Captures its third step, and replays that. A dry run has no graphs."""

    _graph: torch.cuda.CUDAGraph | None = None

    def _new_cache(self) -> Any:
        return transformers.StaticCache(self.model.config, max_cache_len=256)

    def _forward(self) -> torch.Tensor:
        if len(self.logits) < 2 or not self._input.is_cuda:
            return super()._forward()
        if self._graph is None:
            self._graph, self._token = torch.cuda.CUDAGraph(), self._input
            with torch.cuda.graph(self._graph):
                self._output = super()._forward()
        self._token.copy_(self._input)
        self._graph.replay()
        return self._output.clone()


def check(result: Comparison, decoders: dict[str, Decoder], reference: Decoder, tolerance: float = 0) -> None:
    """Void the figures of a decoder whose logits are not the reference's.

    A tolerance bounds the median step, since rounding now and then sends a token to another expert.
    """
    for name, decoder in decoders.items():
        with result.attempt(name):
            differences = decoder.differences(reference)
            result.note(name, largest_logit_difference=max(differences))
            if decoder.uploads and any(decoder.uploads):
                result.note(name, uploaded_bytes_a_token=statistics.median(decoder.uploads))
            if not all(d <= tolerance for d in ([statistics.median(differences)] if tolerance else differences)):
                raise RuntimeError(f"the logits differ from plain transformers' by up to {max(differences):.2g}")
