"""HTTP to one SGLang server, with each kind of failure turned into the error that says what to do about it."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import urllib3

from nibble.core.errors import CheckFailed, InputError
from nibble.rollout.engines.interface import EngineDown
from nibble.rollout.settings import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, SglangSettings

_FOR_EVERY_USER = ("/generate", "/server_info", "/v1/models")  # These refuse the admin key.
_POLL_SECONDS, _CONNECT_SECONDS = 0.25, 10.0


@dataclass(frozen=True)
class Keys:
    api: str | None = field(default=None, repr=False)
    admin: str | None = field(default=None, repr=False)

    @staticmethod
    def from_environment() -> "Keys":
        """Of the user's own servers. They are no recipe keys, because a recipe is saved and sent to wandb."""
        return Keys(*(os.environ.get(name, "").strip() or None for name in (API_KEY_VARIABLE, ADMIN_KEY_VARIABLE)))


class Refused(CheckFailed):
    """The server works, and will not do what was asked."""


class Client:
    """Safe to share among threads."""

    def __init__(self, url: str, keys: Keys, settings: SglangSettings) -> None:
        self._url, self._keys, self.timeout = url.rstrip("/"), keys, settings.timeout
        self._pool = urllib3.PoolManager(maxsize=settings.concurrency + 1, retries=False)

    def wait_until_ready(self, seconds: float, check_running: Callable[[], None] = lambda: None) -> None:
        deadline = time.monotonic() + seconds
        while True:
            check_running()
            try:
                return self.call("/ready", timeout=_CONNECT_SECONDS)
            except EngineDown as error:
                if time.monotonic() > deadline:
                    raise EngineDown(
                        f"it was not ready in rollout.sglang.start_timeout, {seconds:g} s: {error}"
                    ) from None
            time.sleep(_POLL_SECONDS)

    def call(self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> Any:
        """A GET, or with a `body` a POST. Returns the answer's JSON, if it has any."""
        seconds = timeout or self.timeout
        try:
            response = self._send(path, body, seconds)
        except urllib3.exceptions.ReadTimeoutError:
            raise EngineDown(f"{self._url}{path} gave no answer in {seconds:g} s (rollout.sglang.timeout)") from None
        except urllib3.exceptions.HTTPError as error:
            raise EngineDown(f"{self._url}{path} cannot be reached ({error.__cause__ or error})") from None
        if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise InputError(
                f"{self._url}{path} refused the key: start the server with --admin-api-key, and give nibble that key "
                f"in {ADMIN_KEY_VARIABLE}, and its --api-key, if it has one, in {API_KEY_VARIABLE}"
            )
        if response.status != HTTPStatus.OK:
            kind = EngineDown if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR else Refused
            raise kind(f"{self._url}{path} answered {response.status}: {response.data.decode(errors='replace'):.600}")
        try:
            return json.loads(response.data or "null")
        except ValueError:
            raise Refused(f"{self._url}{path} did not answer in JSON: is it an SGLang server?") from None

    def close(self) -> None:
        self._pool.clear()

    def _send(self, path: str, body: dict[str, Any] | None, seconds: float) -> urllib3.BaseHTTPResponse:
        key = self._keys.api if path in _FOR_EVERY_USER else self._keys.admin
        headers = {"Authorization": f"Bearer {key}"} if key and path != "/ready" else {}
        method, timeout = "GET" if body is None else "POST", urllib3.Timeout(connect=_CONNECT_SECONDS, read=seconds)
        try:
            return self._pool.request(method, self._url + path, json=body, headers=headers, timeout=timeout)
        except urllib3.exceptions.ProtocolError:  # A server may close an idle connection just as we use it.
            response = self._pool.request(method, self._url + path, json=body, headers=headers, timeout=timeout)
            if response.status == HTTPStatus.BAD_REQUEST:  # It may be refusing a repeat of what did arrive.
                raise
            return response
