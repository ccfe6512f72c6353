"""The engine that is an SGLang server, launched here or run by the user."""

import itertools
import shutil
import tempfile
from collections.abc import Buffer, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Event
from typing import Any

from nibble.core.errors import CheckFailed, InputError
from nibble.core.messages import Ids, Sample
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.prepare import prepare_base
from nibble.policy.devices import precision_of
from nibble.policy.lora.adapter import Adapter
from nibble.policy.settings import ModelSpec
from nibble.rollout.engines.interface import Aborted, EngineDown, Pause, Reply, Request, Sampling
from nibble.rollout.engines.sglang import replies
from nibble.rollout.engines.sglang.client import Client, Refused
from nibble.rollout.engines.sglang.flags import server_environment, server_flags
from nibble.rollout.engines.sglang.inspection import inspect_server
from nibble.rollout.engines.sglang.server import Server, find_python
from nibble.rollout.engines.sglang.server_setup import ServerSetup
from nibble.rollout.engines.sglang.versions import Versions
from nibble.rollout.settings import RolloutSettings

_ATTEMPTS, _FAREWELL_SECONDS = 3, 20.0
_KV_CACHE = {"tags": ["kv_cache"]}


class SglangEngine:
    """An `Engine` that sends each request to a server. Many threads may generate at once."""

    def __init__(self, model: ModelSpec, settings: RolloutSettings, setup: ServerSetup, longest: int) -> None:
        """No prompt and its reply are longer than `longest`. `model.device` must not be `auto`."""
        self._model, self._options, self._base = model, settings.sglang, Base(prepare_base(model))
        self._outline = Adapter.of(self._base, model, precision_of(model.dtype, model.device).adapter, "meta")
        self.config = self._base.config
        self.reads_back = settings.launches_servers  # The user's server shows at the first load if it has the plugin.
        self._in_flight: dict[str, Event] = {}  # Each request's id, and whether we have aborted it.
        self._numbers = itertools.count()
        with ExitStack() as stack:
            prefix = f"nibble-adapters-{setup.run_id}-{setup.index}-"
            self._folder = _private_folder(self._options.adapter_dir, prefix)
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            if self._options.urls:
                self._client = Client(self._options.urls[setup.index], setup.keys, self._options)
                self._client.wait_until_ready(self._options.start_timeout)
            else:
                server = self._launch(settings, setup, longest)
                stack.callback(server.stop)
                self._client = Client(server.url, server.keys, self._options)
                self._client.wait_until_ready(self._options.start_timeout, server.check_running)
                stack.callback(self._own_log.unlink, missing_ok=True)
            stack.callback(self._client.close)
            self.is_bf16 = inspect_server(self._client, model.lora, settings).get("dtype") not in ("float32", "float")
            self._versions = Versions(self._client, self._folder, self._base, self._outline)
            self._versions.sweep(prefix)
            self._resources = stack.pop_all()

    def _launch(self, settings: RolloutSettings, setup: ServerSetup, longest: int) -> Server:
        on_gpu, source, spec = self._model.device == "cuda", self._base.source, self._outline.spec
        flags = server_flags(source, spec, self._model, settings, on_gpu, longest, setup.cache_tokens)
        python = find_python(self._options.python)
        return Server(python, flags, server_environment(on_gpu), self._folder, setup.log or self._own_log)

    @property
    def _own_log(self) -> Path:
        """Outside a run. It is kept only if the server fails to start."""
        return Path(tempfile.gettempdir(), f"{self._folder.name}.log")

    def load_adapter(self, name: str, shards: Iterable[Buffer]) -> str:
        checksum = self._versions.load(name, shards)
        self._ask(replies.scoring_body((0, 0), 1), name)  # The plugin reports on the first pass that uses it.
        self.reads_back = self._versions.check_held(name, is_required=self.reads_back)
        return checksum

    def load_stored(self, folder: Path) -> None:
        adapter = Adapter(self._base, self._outline.spec, self._outline.dtype)
        adapter.load(adapter.read(folder), f"adapter {folder}")
        self.load_adapter(str(folder), adapter.shards())

    def keep_only(self, name: str) -> None:
        self._versions.keep_only(name)

    def score(self, ids: Ids, adapter: str | None, start: int = 1) -> list[float]:
        answer = self._ask(replies.scoring_body(ids, start), adapter)
        return replies.read_scores(answer, ids, start, self.config.vocab_size)

    def reread(self, sample: Sample, adapter: str | None) -> Sample:
        ids, start = sample.ids, sample.targets[0]
        answer = self._ask(replies.scoring_body(ids, start, with_routes=bool(sample.routes)), adapter)
        scores = replies.read_scores(answer, ids, start, self.config.vocab_size)
        routes = sample.routes and replies.read_routes(answer, len(ids) - 1, self._base)
        return Sample(ids, sample.targets, tuple(scores), routes=routes)

    def generate(self, requests: Sequence[Request], sampling: Sampling, adapter: str | None) -> list[Reply]:
        def reply(request: Request) -> Reply:
            answer = self._ask(replies.generation_body(request, sampling), adapter)
            return replies.read_reply(answer, request, sampling, self._base)

        with ThreadPoolExecutor(self._options.concurrency) as pool:
            return list((pool.map if len(requests) > 1 else map)(reply, requests))

    def advance(
        self, requests: Sequence[Request], sampling: Sampling, adapter: str | None, pause: Pause
    ) -> list[Reply]:
        """It never pauses, as each episode has a thread of its own to wait in."""
        return self.generate(requests, sampling, adapter)

    def forget(self) -> None:
        """The server's batches depend on timing anyway, so it keeps its cache."""

    def abort(self) -> None:
        """Only our own requests: the user's server may have others."""
        for request_id, aborted in list(self._in_flight.items()):
            if not aborted.is_set():
                aborted.set()
                self._client.call("/abort_request", {"rid": request_id})

    def release_cache(self) -> None:
        self._client.call("/release_memory_occupation", _KV_CACHE)

    def resume_cache(self) -> None:
        self._client.call("/resume_memory_occupation", _KV_CACHE)

    def close(self) -> None:
        with self._resources, suppress(CheckFailed, InputError):
            if self._options.urls:  # The user's server lives on.
                self._client.timeout = min(self._client.timeout, _FAREWELL_SECONDS)
                self._versions.keep_only(None)

    def _ask(self, body: dict[str, Any], adapter: str | None) -> dict[str, Any]:
        """An answer that was not aborted. What the server aborts of its own accord is asked again."""
        if not 0 <= min(body["input_ids"]) <= max(body["input_ids"]) < self._base.config.vocab_size:
            raise InputError("a prompt has an id outside the base's vocabulary: use the base's own tokenizer")
        version = None if adapter is None else self._versions[adapter]
        for _ in range(_ATTEMPTS):
            request_id = f"{self._folder.name}.{next(self._numbers)}."  # The server aborts by prefix.
            self._in_flight[request_id] = aborted = Event()
            try:
                answer = self._client.call(
                    "/generate", body | {"rid": request_id, "lora_path": version and version.served_name}
                )
            except Refused as error:
                if version and version.has_answered and "never been loaded" in str(error):
                    raise EngineDown(f"the server has lost adapter {adapter}, so it must have restarted") from None
                raise
            finally:
                del self._in_flight[request_id]
            if aborted.is_set():
                raise Aborted
            if version:
                version.has_answered = True
            if (reason := answer["meta_info"]["finish_reason"])["type"] != "abort":
                return answer
        raise EngineDown(f"the server aborted a request {_ATTEMPTS} times: {reason.get('message')}")


def _private_folder(parent: str | None, prefix: str) -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    except OSError as error:
        raise InputError(f"cannot write to rollout.sglang.adapter_dir ({error}): name a folder that exists") from None
