"""A text-generation server for several models on one device, under one budget.

    python examples/server/server.py --vram 8GiB openai-community/gpt2 HuggingFaceTB/SmolLM2-135M-Instruct
    curl localhost:8000/generate -d '{"model": "openai-community/gpt2", "prompt": "Once upon"}'
    curl localhost:8000/stats

The models need not fit, together or alone: the store swaps and streams them. This shows how to embed the store.
For a server that the `openai` client can talk to, see examples/vllm/serve.py.
"""

from __future__ import annotations

import argparse
import json
import signal
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import transformers

import tierstore

MAX_REQUEST_BYTES = 1 << 20


class Generator:
    def __init__(self, path: str, store: tierstore.Store) -> None:
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(path)
        self.model = tierstore.from_pretrained(path, store=store)

    def generate(self, prompt: str, max_new_tokens: int) -> str:
        inputs = self.tokenizer(prompt, return_tensors="pt").to(self.model.device)
        length = inputs.input_ids.shape[1]
        limit = getattr(self.model.config, "max_position_embeddings", 4096)
        if length == 0 or not 0 < max_new_tokens <= limit - length:
            raise ValueError(f"give a prompt and max_new_tokens that take at most {limit} tokens together")
        tokens = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)[0]
        new = tokens if self.model.config.is_encoder_decoder else tokens[length:]
        return str(self.tokenizer.decode(new, skip_special_tokens=True))


class Server(HTTPServer):
    """Answers one request at a time, so that the model that runs has the whole budget."""

    def __init__(self, port: int, store: tierstore.Store, paths: list[str]) -> None:
        self.store = store
        self.generators = {path: Generator(path, store) for path in paths}
        super().__init__(("127.0.0.1", port), Handler)


class Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10

    def do_GET(self) -> None:
        if self.path == "/stats":
            self.reply(HTTPStatus.OK, self.server.store.stats())
        else:
            self.reply(HTTPStatus.NOT_FOUND, {"error": "GET /stats, or POST /generate"})

    def do_POST(self) -> None:
        if self.path != "/generate":
            return self.reply(HTTPStatus.NOT_FOUND, {"error": "GET /stats, or POST /generate"})
        try:
            self.reply(HTTPStatus.OK, {"text": self.generate()})
        except ValueError as error:
            self.reply(HTTPStatus.BAD_REQUEST, {"error": str(error)})
        except tierstore.Error as error:
            self.reply(HTTPStatus.INTERNAL_SERVER_ERROR, {"error": str(error)})

    def generate(self) -> str:
        size = int(self.headers.get("Content-Length", 0))
        if not 0 < size <= MAX_REQUEST_BYTES:
            raise ValueError(f"send a JSON body of at most {MAX_REQUEST_BYTES} bytes")
        match json.loads(self.rfile.read(size)):
            case {"model": str(name), "prompt": str(prompt), **rest} if name in self.server.generators:
                tokens = rest.get("max_new_tokens", 32)
                if isinstance(tokens, int):
                    return self.server.generators[name].generate(prompt, tokens)
        raise ValueError(f'send "prompt", perhaps "max_new_tokens", and a "model" of {list(self.server.generators)}')

    def reply(self, status: HTTPStatus, value: object) -> None:
        body = json.dumps(value).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="folders or hub ids")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--vram")
    parser.add_argument("--ram")
    parser.add_argument("--port", type=int, default=8000, help="on 127.0.0.1; 0 picks a free one")
    args = parser.parse_args()
    # Stop for `kill` as for Ctrl-C, which a job in the background ignores.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tierstore.Store(args.device, args.vram, args.ram) as store, Server(args.port, store, args.models) as server:
        print(f"serving on http://127.0.0.1:{server.server_port} from {store.device}", flush=True)
        with suppress(KeyboardInterrupt):
            server.serve_forever()


if __name__ == "__main__":
    main()
