"""The HTTP server that speaks OpenAI's chat completions, on loopback."""

import asyncio
import json
import logging
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from aiohttp import web

from nibble.core.errors import InputError
from nibble.rollout.play.agents import openai_forms
from nibble.rollout.play.agents.conversation import Answer
from nibble.rollout.play.agents.openai_forms import ApiError, ChatRequest, Choice

Accept = Callable[[ChatRequest], Answer]

HOST = "127.0.0.1"
_MOST_REQUESTS, _MOST_BYTES = 4096, 2**28
_BEAT_SECONDS = 1.0
"""A client that hears nothing for long gives up, so a slow answer is preceded by spaces, or by comments in a stream."""

log = logging.getLogger("nibble")


class Endpoint:
    """It runs on a thread of its own. A request's key says who answers it."""

    def __init__(self, port: int = 0) -> None:
        self._clients: dict[str, Accept] = {}
        self._threads, self._loop = ThreadPoolExecutor(_MOST_REQUESTS, "endpoint"), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="endpoint", daemon=True)
        self._thread.start()
        try:
            self._runner = asyncio.run_coroutine_threadsafe(self._start(port), self._loop).result()
        except OSError as error:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise InputError(f"cannot listen on port {port} ({error.strerror}): choose another") from None
        self.url = f"http://{HOST}:{self._runner.addresses[0][1]}/v1"

    @contextmanager
    def admitting(self, key: str, accept: Accept) -> Iterator[None]:
        self._clients[key] = accept
        try:
            yield
        finally:
            del self._clients[key]

    def close(self) -> None:
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._threads.shutdown(wait=False)

    async def _start(self, port: int) -> web.AppRunner:
        app = web.Application(middlewares=[_in_openai_form], client_max_size=_MOST_BYTES)
        app.add_routes([web.post("/v1/chat/completions", self._complete), web.get("/v1/models", self._list_models)])
        await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.1)).setup()
        await web.TCPSite(runner, HOST, port, backlog=_MOST_REQUESTS).start()
        return runner

    async def _stop(self) -> None:
        await self._runner.cleanup()
        for task in (unanswered := asyncio.all_tasks() - {asyncio.current_task()}):  # Those whose client has gone.
            task.cancel()
        await asyncio.gather(*unanswered, return_exceptions=True)

    def _client_of(self, http: web.Request) -> Accept:
        if accept := self._clients.get(http.headers.get("Authorization", "").removeprefix("Bearer ")):
            return accept
        raise ApiError(
            401, "the API key is wrong, or its episode has ended: use the key that nibble gave", "invalid_api_key"
        )

    async def _list_models(self, http: web.Request) -> web.Response:
        self._client_of(http)
        model = {"id": "nibble", "object": "model", "created": 0, "owned_by": "nibble"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        accept, request = self._client_of(http), openai_forms.read_request(await http.read())
        answer = await self._loop.run_in_executor(self._threads, accept, request)

        def is_heard() -> bool:
            return not ((transport := http.transport) is None or transport.is_closing())

        choices = self._loop.run_in_executor(self._threads, _choices_or_error, answer, is_heard)
        await asyncio.wait([choices], timeout=_BEAT_SECONDS)
        if choices.done() and isinstance(error := choices.result(), ApiError):
            raise error
        if choices.done() and not request.streams:
            return web.Response(body=_written(request, choices.result()), content_type="application/json")
        response = web.StreamResponse()
        response.content_type = "text/event-stream" if request.streams else "application/json"
        with suppress(ConnectionError):
            await response.prepare(http)
            while not choices.done():
                await response.write(b": sampling\n\n" if request.streams else b" ")
                await asyncio.wait([choices], timeout=_BEAT_SECONDS)
            await response.write_eof(_written(request, choices.result()))
        return response


def _choices_or_error(answer: Answer, is_heard: Callable[[], bool]) -> list[Choice] | ApiError:
    """Whoever serves the engine's queue reports an error of the engine's."""
    try:
        return answer(is_heard)
    except InputError as error:
        return ApiError(400, str(error))
    except BaseException as error:
        return ApiError(503, f"the policy has stopped answering ({type(error).__name__}: {error})")


def _written(request: ChatRequest, result: list[Choice] | ApiError) -> bytes:
    if not request.streams:
        return json.dumps(
            result.body if isinstance(result, ApiError) else openai_forms.completion(request, result)
        ).encode()
    events = [result.body] if isinstance(result, ApiError) else openai_forms.chunks(request, result)
    return "".join(f"data: {text}\n\n" for text in [*map(json.dumps, events), "[DONE]"]).encode()


@web.middleware
async def _in_openai_form(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        refusal = error
    except web.HTTPException as error:
        refusal = ApiError(error.status, f"{request.path}: {error.reason}. nibble serves POST /v1/chat/completions")
    return web.json_response(refusal.body, status=refusal.status, headers={"x-should-retry": "false"})


class IgnoredKeys:
    """Says once that clients' sampling keys have no effect."""

    def __init__(self, honoured: frozenset[str] = frozenset()) -> None:
        self._told, self._lock = set(honoured), threading.Lock()

    def note(self, request: ChatRequest) -> None:
        with self._lock:
            new = sorted(request.sampling_keys - self._told)
            self._told.update(new)
        if new:
            log.warning(f"sampling is the recipe's, so the client's {', '.join(new)} will be ignored")
