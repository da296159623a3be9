"""Several models behind one OpenAI address, on a GPU that has room for only some of them.

    python examples/vllm/serve.py --vram 40GiB Qwen/Qwen3-8B Qwen/Qwen3-14B ibm-granite/granite-3.3-8b-instruct
    curl localhost:8000/v1/completions --json '{"model": "Qwen/Qwen3-8B", "prompt": "Once upon"}'

`tierctl serve` holds the weights, and each model has a `vllm serve` that is connected to it. One engine is awake at a
time. A request for another waits for those under way, puts that engine to sleep and wakes its own. Flags after `--` go
to every engine. The address has no authentication, so it is on loopback.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from http import HTTPStatus

import aiohttp  # vLLM brings it
from aiohttp import web

MAX_REQUEST_BYTES = 64 << 20

Engine = aiohttp.ClientSession


class Router:
    def __init__(self, engines: dict[str, Engine]) -> None:
        self._engines = engines
        self._awake: Engine | None = None
        self._queue = asyncio.Lock()  # first come, first served, so a busy model cannot starve the others
        self._under_way, self._idle = 0, asyncio.Event()
        self._idle.set()

    @asynccontextmanager
    async def _turn(self, engine: Engine) -> AsyncIterator[None]:
        async with self._queue:
            if self._awake is not engine:
                await self._idle.wait()
                previous, self._awake = self._awake, None
                if previous:
                    await tell(previous, "/sleep")
                await tell(engine, "/wake_up")
                self._awake = engine
            self._under_way += 1
            self._idle.clear()
        try:
            yield
        finally:
            self._under_way -= 1
            if not self._under_way:
                self._idle.set()

    async def models(self, _: web.Request) -> web.Response:
        data = [{"id": name, "object": "model", "created": 0, "owned_by": "vllm"} for name in self._engines]
        return web.json_response({"object": "list", "data": data})

    async def forward(self, request: web.Request) -> web.StreamResponse:
        try:
            body = await request.json()
            engine = self._engines[body["model"]]
        except (ValueError, TypeError):
            return refusal(HTTPStatus.BAD_REQUEST, "the body must be a JSON object that names a model")
        except KeyError:
            return refusal(HTTPStatus.NOT_FOUND, f"'model' must be one of {', '.join(self._engines)}")
        response = web.StreamResponse()
        try:
            async with self._turn(engine), engine.post(request.path, json=body) as answer:
                response.set_status(answer.status)
                response.content_type = answer.content_type
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
        except aiohttp.ClientError as error:
            if response.prepared:
                raise
            return refusal(HTTPStatus.BAD_GATEWAY, f"an engine has failed, and its log says why: {error}")
        return response


def refusal(status: HTTPStatus, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


async def tell(engine: Engine, path: str) -> None:
    (await engine.post(path, raise_for_status=True)).release()


@asynccontextmanager
async def running(command: list[str], probe: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Run a program, from when it first answers."""
    # vLLM serves /sleep and /wake_up only in this mode, which is why the engines listen on private sockets.
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}
    process = await asyncio.create_subprocess_exec(*command, env=environment, stdout=sys.stderr)
    try:
        while process.returncode is None:
            with suppress(OSError, aiohttp.ClientError):
                await probe()
                break
            await asyncio.sleep(0.2)
        else:
            raise RuntimeError(f"{' '.join(command[:3])} did not start, and its log says why")
        yield
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def start_store(stack: AsyncExitStack, socket: str, flags: list[str]) -> None:
    async def probe() -> None:
        (await asyncio.open_unix_connection(socket))[1].close()

    await stack.enter_async_context(running(["tierctl", "serve", f"--socket={socket}", *flags], probe))


async def start_engine(stack: AsyncExitStack, model: str, socket: str, store: str, flags: list[str]) -> Engine:
    connector, patient = aiohttp.UnixConnector(socket, limit=0, force_close=True), aiohttp.ClientTimeout()
    engine = await stack.enter_async_context(Engine("http://localhost", connector=connector, timeout=patient))
    command = [
        *("vllm", "serve", model, f"--uds={socket}", "--load-format=tierstore", "--enable-sleep-mode"),
        f"--model-loader-extra-config={json.dumps({'connect': store})}",
        # vLLM wants this share of the GPU free when it starts, and the other models' weights may still lie there.
        "--gpu-memory-utilization=0.1",
        # The weights are in another process, so vLLM cannot work out what is left for the KV cache.
        f"--kv-cache-memory-bytes={4 << 30}",
        "--max-model-len=8192",
        *flags,  # the last of a flag counts
    ]

    async def probe() -> None:
        (await engine.get("/health", raise_for_status=True)).release()

    await stack.enter_async_context(running(command, probe))
    await tell(engine, "/sleep")  # the next one needs the room
    return engine


async def serve(options: argparse.Namespace, flags: list[str]) -> None:
    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        store = options.socket or f"{folder}/store"
        given = {name: getattr(options, name) for name in ("device", "vram", "ram")}
        await start_store(stack, store, [f"--{name}={value}" for name, value in given.items() if value])
        engines = {}
        for number, model in enumerate(dict.fromkeys(options.models)):
            engines[model] = await start_engine(stack, model, f"{folder}/{number}", store, flags)

        router, app = Router(engines), web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_get("/v1/models", router.models)
        for path in ("completions", "chat/completions", "embeddings"):
            app.router.add_post(f"/v1/{path}", router.forward)
        await (runner := web.AppRunner(app)).setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", options.port).start()
        print(f"http://127.0.0.1:{runner.addresses[0][1]}/v1", flush=True)
        await asyncio.Future()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="folders or names on the hub")
    parser.add_argument("--vram", help="for weights: the largest model must fit, and a KV cache beside")
    parser.add_argument("--ram", help="for the weights that make way")
    parser.add_argument("--device", help="as for tierctl serve")
    parser.add_argument("--socket", help="where tierctl top can watch the store")
    parser.add_argument("--port", type=int, default=8000)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    try:
        with suppress(KeyboardInterrupt, asyncio.CancelledError):
            asyncio.run(serve(parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]))
    except (OSError, RuntimeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
