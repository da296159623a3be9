import json
import os
import select
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

ROOT = Path(__file__).parents[2]


def write_model(folder, seed):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        num_hidden_layers=4, hidden_size=128, intermediate_size=256, num_attention_heads=4, vocab_size=64
    )
    model = transformers.LlamaForCausalLM(config).eval()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tokens = model.generate(torch.tensor([[5, 9]]), max_new_tokens=6, do_sample=False)
    return tokenizer.decode(tokens[0, 2:], skip_special_tokens=True)


def test_two_models_share_a_budget_that_holds_neither(tmp_path):
    want = {str(tmp_path / name): write_model(tmp_path / name, seed) for seed, name in enumerate("ab")}
    command = [sys.executable, ROOT / "examples/server/server.py", "--device=cpu", "--ram=2MiB", "--port=0", *want]
    env = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert select.select([server.stdout], [], [], 180)[0], "the server did not start"
            url = server.stdout.readline().split()[2]

            def ask(path, **body):
                with opener.open(url + path, json.dumps(body).encode() if body else None, timeout=60) as reply:
                    return json.load(reply)

            for name in [*want, *want]:
                assert ask("/generate", model=name, prompt="w5 w9", max_new_tokens=6) == {"text": want[name]}
            with pytest.raises(urllib.error.HTTPError, match="400"):
                ask("/generate", model="other", prompt="w5")
            stats = ask("/stats")
            assert stats["ram_evictions"] > 0
            assert stats["ram_peak_bytes"] <= 2 << 20
            server.send_signal(signal.SIGTERM)
            assert server.wait(timeout=60) == 0
        finally:
            server.kill()
