"""`vllm serve`, and the example that puts several behind one address, as the `openai` client sees them."""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from socket import create_server

import engines
import openai
import pytest
from engines import PROMPTS, close_to, run, wait_until

EXAMPLE = Path(__file__).parents[3] / "examples/vllm/serve.py"
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in engines.SMALL.items()]
FLAGS += ["--enforce-eager", '--compilation-config={"custom_ops": ["none"]}']


def complete(client, model):
    """Return what `engines.answer` does."""
    how = {"temperature": 0, "max_tokens": 4, "logprobs": 3}
    how["extra_body"] = {"ignore_eos": True, "return_tokens_as_token_ids": True}
    prompts = [prompt["prompt_token_ids"] for prompt in PROMPTS]
    return [
        (number(token), {number(other): logprob for other, logprob in likeliest.items()})
        for choice in client.completions.create(model=str(model), prompt=prompts, **how).choices
        for token, likeliest in zip(choice.logprobs.tokens, choice.logprobs.top_logprobs, strict=True)
    ]


def number(token):
    return int(token.removeprefix("token_id:"))


def free_ports(count):
    servers = [create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports


def get(port, path):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=60) as response:
        return response.read().decode()
    return None


@contextmanager
def vllm(*arguments):
    """Run vLLM's command line in a fork of this process, which spares it the imports."""

    def main():
        from vllm.entrypoints.cli.main import main

        os.setsid()
        os.environ |= {"TORCH_COMPILE_DISABLE": "1"}
        engines.torch._dynamo.config.disable = True
        sys.argv = ["vllm", *map(str, arguments)]
        main()

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


@pytest.mark.essential
def test_the_openai_client_is_served_while_prometheus_and_top_watch(llama, program, socket):
    folder, size, want = llama
    port, metrics = free_ports(2)
    settings = engines.sim(size, 0.5, socket=str(socket), metrics=f"127.0.0.1:{metrics}")
    ours = ["--load-format", "tierstore", "--model-loader-extra-config", json.dumps(settings)]
    with vllm(
        "serve", folder, *ours, "--host=127.0.0.1", f"--port={port}", "--served-model-name=tiny", *FLAGS
    ) as server:
        wait_until(lambda: get(port, "/health") is not None, server.is_alive)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        assert complete(client, "tiny") == close_to(want)

        assert int(re.search(r"(?m)^tierstore_schedule_passes_total\S* (\d+)", get(metrics, "/metrics"))[1]) >= 4
        frame = subprocess.check_output([program, "top", "--once", f"--socket={socket}"], text=True, timeout=60)
        assert re.search(r"(?m)^\W*tiny\b", frame), frame


@pytest.mark.timeout(600)
def test_the_example_serves_three_models_from_room_for_one(child, llama, program, socket, tmp_path):
    first, size, want = llama
    wants = {str(first): want}
    for seed in (1, 2):
        child(engines.write_model, folder := tmp_path / str(seed), seed=seed)
        wants[str(folder)] = child(run, folder)[0]
    flags = ["--device=none", f"--ram={size * 3 // 2}", f"--socket={socket}", "--port=0"]
    command = [sys.executable, EXAMPLE, *wants, *flags, "--", *FLAGS]
    path = os.pathsep.join([os.path.dirname(program), os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "TORCH_COMPILE_DISABLE": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as example:
        try:
            address = example.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:")
            client = openai.OpenAI(base_url=address, api_key="none", max_retries=0)
            assert [model.id for model in client.models.list()] == list(wants)

            asked = [*wants, *reversed(wants)]
            with ThreadPoolExecutor(len(asked)) as pool:
                got = list(pool.map(lambda model: complete(client, model), asked))
            assert got == [close_to(wants[model]) for model in asked]

            how = {"model": str(first), "prompt": "w5 w17", "temperature": 0, "max_tokens": 4}
            pieces = [chunk.choices[0].text for chunk in client.completions.create(**how, stream=True)]
            assert "".join(pieces) == client.completions.create(**how).choices[0].text != ""
            with pytest.raises(openai.NotFoundError, match="must be one of"):
                complete(client, "absent")
            with pytest.raises(openai.BadRequestError, match="max_"):  # the engine's own refusal
                client.completions.create(**how | {"max_tokens": 1000})
        finally:
            example.terminate()
    assert example.returncode == 0
    assert not socket.exists()
