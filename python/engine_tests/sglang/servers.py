"""Random models, and servers that answer with them."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import requests
import torch
import transformers

PROMPTS = [[5, 17, 230, 40], [9, 3, 3, 77, 120, 8, 64]]
ADMIN_KEY = secrets.token_hex()  # SGLang updates no weights without one


def write_model(folder, seed=0):
    """Write a model in several shards, and return its tensors."""
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4))
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="1MB")
    return model.state_dict()


class Server:
    def __init__(self, port, log):
        self.log, self._url = log, f"http://127.0.0.1:{port}"

    def post(self, path, **body):
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            reply = session.post(self._url + path, json=body, headers={"Authorization": f"Bearer {ADMIN_KEY}"})
        assert reply.ok, reply.text
        return reply.json()

    def answer(self):
        """Return each step's token, and the likeliest ones with their log-probabilities."""
        how = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        replies = [
            self.post("/generate", input_ids=prompt, sampling_params=how, return_logprob=True, top_logprobs_num=3)
            for prompt in PROMPTS
        ]
        return [
            step
            for reply in replies
            for step in zip(reply["output_ids"], reply["meta_info"]["output_top_logprobs"], strict=True)
        ]


@contextlib.contextmanager
def serve(folder, *flags, **variables):
    """Run SGLang's own command. If it ends before it listens, raise its log."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", str(folder), *flags]
    command += f"--host 127.0.0.1 --port {port} --skip-tokenizer-init --skip-server-warmup --dtype float32".split()
    command += ["--device", "cpu", "--attention-backend", "torch_native", "--sampling-backend", "pytorch"]
    command += ["--context-length", "64", "--max-total-tokens", "256", "--admin-api-key", ADMIN_KEY]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, start_new_session=True, **output) as process:
        log = ""
        try:
            while "Uvicorn running on" not in log:
                if not (line := process.stdout.readline()):
                    raise RuntimeError(log)
                log += line
            while process.poll() is None and not _listens(port):  # it says so a little early
                time.sleep(0.05)
            yield Server(port, log)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            print(log, process.stdout.read())  # pytest shows it if the test fails


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
