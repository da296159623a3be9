"""Decoding at batch 1: resident, with half the model in VRAM, and of a mixture."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import Comparison, Link, free_memory, timed

import tierstore

PROMPT = [[1, 15, 230, 4000, 17, 902, 66, 3100]]


class Decoder:
    """Goes on from one prompt, a few tokens at a time.

    It is fed random tokens. Left to its own, a random model repeats one, and a mixture then keeps to the same experts.
    """

    def __init__(self, model: Any, tokens: int, warm_up: int) -> None:
        self.model, self.tokens = model, tokens
        self.logits: list[torch.Tensor] = []
        self._input, self._cache = torch.tensor(PROMPT, device="cuda"), None
        self._random = torch.Generator("cuda").manual_seed(0)
        self._steps(1 + warm_up)

    @torch.inference_mode()
    def _steps(self, count: int) -> None:
        for _ in range(count):
            out = self.model(self._input, past_key_values=self._cache, use_cache=True)
            self.logits.append(out.logits[0, -1])
            self._input = torch.randint(out.logits.shape[-1], (1, 1), generator=self._random, device="cuda")
            self._cache = out.past_key_values
            out.logits[0, -1].argmax().item()  # as a server would, to send it

    def speed(self) -> float:
        """Return tokens a second."""
        return self.tokens / timed(lambda: self._steps(self.tokens))

    def generate_speed(self) -> float:
        """Return the tokens a second of `generate`, the prompt's pass included."""
        prompt, count = torch.tensor(PROMPT, device="cuda"), self.tokens
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return count / timed(lambda: self.model.generate(prompt, attention_mask=torch.ones_like(prompt), **options))

    def check(self, reference: Decoder) -> None:
        if not all(torch.equal(a, b) for a, b in zip(self.logits, reference.logits, strict=False)):
            raise SystemExit("the logits differ from plain transformers'")


class Streamed(Decoder):
    """A decoder that notes what its store uploads."""

    def __init__(self, model: Any, tokens: int, warm_up: int) -> None:
        super().__init__(model, tokens, warm_up)
        self.uploaded_a_token = self.upload_speed = 0.0

    def speed(self) -> float:
        self._steps(1)  # takes up what was fetched ahead while the others ran
        before = self.model.tierstore.stats()["bytes_uploaded"]
        speed = super().speed()
        self.uploaded_a_token = (self.model.tierstore.stats()["bytes_uploaded"] - before) / self.tokens
        self.upload_speed = self.uploaded_a_token * speed / 1e9
        return speed


def _plain(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cuda")


def _accelerate(folder: Path, vram: int) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map="auto", max_memory={0: vram, "cpu": 1 << 40}
    )


def dense(folder: Path, rounds: int) -> list[Comparison]:
    size = tierstore.inspect(folder).nbytes
    plain = Decoder(_plain(folder), tokens=40, warm_up=8)
    whole = Decoder(tierstore.from_pretrained(folder, device="cuda", vram=size * 5 // 4), tokens=40, warm_up=8)
    generating = Comparison("generate(), all resident", "tokens/s")
    generating.measure({"transformers": plain.generate_speed, "tierstore": whole.generate_speed}, rounds)
    resident = Comparison("a loop of forward calls, all resident", "tokens/s")
    resident.measure({"transformers": plain.speed, "tierstore": whole.speed}, rounds)
    whole.check(plain)
    whole.model.tierstore.close()

    link = Link()
    offloaded = Decoder(_accelerate(folder, size // 2), tokens=1, warm_up=0)
    streamed = Streamed(tierstore.from_pretrained(folder, device="cuda", vram=size // 2), tokens=10, warm_up=3)
    half = Comparison("decoding, VRAM half the model", "tokens/s")
    moved = Comparison("bytes moved while decoding, VRAM half the model", "GB/s")

    def stream() -> float:
        moved.samples.setdefault("link", []).append(link.speed())
        speed = streamed.speed()
        moved.samples.setdefault("tierstore", []).append(streamed.upload_speed)
        return speed

    with tempfile.TemporaryDirectory() as cache:
        model = tierstore.from_pretrained(folder, device="cuda", vram=size // 2, pack=True, cache_dir=cache)
        model.tierstore.model.pack()
        packed = Streamed(model, tokens=10, warm_up=3)
        half.measure({"accelerate": offloaded.speed, "tierstore": stream, "tierstore, packed": packed.speed}, rounds)
        packed.check(plain)
        model.tierstore.close()
    half.notes["uploaded_bytes_a_token"] = streamed.uploaded_a_token
    streamed.check(plain)
    streamed.model.tierstore.close()
    return [generating, resident, half, moved]


def mixture(rounds: int) -> list[Comparison]:
    """Random weights route unlike real ones, so the hit rate says nothing of a trained model's."""
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=6,
        hidden_size=2048,
        moe_intermediate_size=1024,
        num_experts=64,
        num_experts_per_tok=8,
        vocab_size=32000,
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        # Unless the token outweighs what attention averages, every token chooses the same experts.
        model.get_input_embeddings().weight.data *= 500
        model.save_pretrained(folder)
        del model
        free_memory()
        info = tierstore.inspect(folder)
        experts = [group.nbytes for group in info.groups if group.expert]
        vram = info.nbytes - sum(experts) * 3 // 4
        offloaded = Decoder(_accelerate(folder, vram), tokens=1, warm_up=0)
        streamed = Streamed(tierstore.from_pretrained(folder, device="cuda", vram=vram), tokens=20, warm_up=60)
        before = streamed.model.tierstore.stats()
        result = Comparison("decoding a mixture, a quarter of its experts in VRAM", "tokens/s")
        result.measure({"accelerate": offloaded.speed, "tierstore": streamed.speed}, rounds)
        after = streamed.model.tierstore.stats()
        streamed.model.tierstore.close()
    result.notes = {
        "model_bytes": info.nbytes,
        "uploaded_bytes_a_token": streamed.uploaded_a_token,
        "chosen_bytes_a_token": config.num_hidden_layers * config.num_experts_per_tok * experts[0],
        "groups_fetched_ahead": after["prefetch_requests"] - before["prefetch_requests"],
        "largest_logit_difference": (streamed.logits[0] - offloaded.logits[0]).abs().max().item(),
    }
    return [result]
