"""Sends requests to the daemon, and sends them again where that is safe."""

import json
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

import httpx

from .._endpoint import Endpoint, Locator
from .._requests import Query, present, problem
from .._retry import RETRY_DELAY, STABLE_STREAM_SECONDS, Retries, may_retry
from ..errors import HotcellError, NoResponse
from .runtime import iterate_blocking, sleep

CONNECT_TIMEOUT = 10
SILENCE_TIMEOUT = 120
"""For streams of events, in which the daemon sends a keepalive every 30 seconds."""
# The daemon may close a connection that has been idle for a second.
LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=0.5)


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: Query = field(default_factory=dict)
    json: object = None
    content: bytes | Callable[[], Iterator[bytes]] | None = None
    """A function is called for each attempt."""
    headers: Mapping[str, str] = field(default_factory=dict)
    idempotent: bool = False
    """Whether it may be sent again if the answer is lost. A GET always may."""
    read_timeout: float | None = None


class AsyncTransport:
    def __init__(self, locator: Locator, retry_timeout: float) -> None:
        self._locator = locator
        self._retry_timeout = retry_timeout
        self._pools: dict[str, httpx.AsyncClient] = {}
        self._pools_lock = threading.Lock()
        self._daemon_was_seen = False

    async def aclose(self) -> None:
        while self._pools:
            await self._pools.popitem()[1].aclose()
        self._locator.close()

    async def get(self, path: str, query: Query | None = None) -> Any:
        return await self.call(Request("GET", path, query or {}))

    async def post(self, path: str, body: object = None) -> Any:
        return await self.call(Request("POST", path, json=body))

    async def put(self, path: str, body: object) -> Any:
        return await self.call(Request("PUT", path, json=body))

    async def delete(self, path: str, query: Query | None = None) -> None:
        await self.send(Request("DELETE", path, query or {}))

    async def call(self, request: Request) -> Any:
        response = await self.send(request)
        try:
            return response.json()
        except ValueError as error:
            raise HotcellError("the answer is not JSON; is it a Hotcell daemon?") from error

    async def download(self, path: str, query: Query | None = None) -> bytes:
        return (await self.send(Request("GET", path, query or {}))).content

    async def pages(
        self, path: str, items: str, query: Query | None = None
    ) -> AsyncGenerator[Any, None]:
        """Yields what each page of a list has under `items`."""
        cursor = None
        while True:
            page = await self.get(path, {**(query or {}), "cursor": cursor})
            for item in page[items]:
                yield item
            if (cursor := page.get("next_cursor")) is None:
                return

    async def chunks(self, request: Request) -> AsyncGenerator[bytes, None]:
        """Yields a body as it comes. If it is cut off, this raises `NoResponse`."""
        async with aclosing(await self.send(request, stream=True)) as response:
            async with aclosing(_chunks(response)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def lines(self, request: Request) -> AsyncGenerator[Any, None]:
        """Yields the objects of an NDJSON body. If it is cut off, this raises `NoResponse`."""
        async with aclosing(await self.send(request, stream=True)) as response:
            async with aclosing(_lines(response)) as lines:
                async for line in lines:
                    yield line

    async def follow(self, request: Callable[[], Request]) -> AsyncGenerator[Any, None]:
        """Yields events until it is closed. `request` is called for each new connection."""
        retries = Retries(self._retry_timeout)
        while True:
            watched = replace(request(), read_timeout=SILENCE_TIMEOUT)
            response = await self.send(watched, stream=True)
            opened = time.monotonic()
            try:
                async with aclosing(response), aclosing(_lines(response)) as events:
                    async for event in events:
                        if event["event"] not in ("accepted", "keepalive"):
                            retries.reset()
                        yield event
            except NoResponse:
                pass
            if time.monotonic() - opened > STABLE_STREAM_SECONDS:
                retries.reset()
            if not retries.has_time():
                raise NoResponse("the daemon's stream of events keeps breaking", was_sent=True)
            await sleep(RETRY_DELAY)

    async def send(self, request: Request, *, stream: bool = False) -> httpx.Response:
        """Returns a successful response. With `stream`, the caller must close it."""
        retries = Retries(self._retry_timeout)
        idempotent = request.idempotent or request.method == "GET"
        while True:
            try:
                return await self._send_once(request, stream)
            except HotcellError as error:
                self._daemon_was_seen |= not isinstance(error, NoResponse) or error.was_sent
                seen = self._daemon_was_seen
                if not may_retry(error, idempotent=idempotent, daemon_was_seen=seen):
                    raise
                if not retries.has_time():
                    raise
            await sleep(RETRY_DELAY)

    async def _send_once(self, request: Request, stream: bool) -> httpx.Response:
        endpoint = self._locator.locate()
        pool, content = self._pool(endpoint), request.content
        authorization = {"authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        built = pool.build_request(
            request.method,
            f"{endpoint.origin}/v1{request.path}",
            params=present(**request.query),
            json=request.json,
            content=iterate_blocking(content()) if callable(content) else content,
            headers={**request.headers, **authorization},
            timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT, read=request.read_timeout),
        )
        try:
            response = await pool.send(built, stream=stream)
            if not response.is_success:
                async with aclosing(response):
                    await response.aread()
                raise problem(response)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise NoResponse(f"cannot connect to {endpoint.url}: {error}") from error
        except httpx.TransportError as error:
            message = f"the exchange with the daemon at {endpoint.url} failed: {error!r}"
            raise NoResponse(message, was_sent=True) from error
        self._daemon_was_seen = True
        return response

    def _pool(self, endpoint: Endpoint) -> httpx.AsyncClient:
        with self._pools_lock:
            if endpoint.url not in self._pools:
                transport = httpx.AsyncHTTPTransport(
                    verify=self._locator.certificates(endpoint),
                    uds=self._locator.socket_path(endpoint),
                    limits=LIMITS,
                )
                # Like the CLI, this takes no proxy from the environment.
                self._pools[endpoint.url] = httpx.AsyncClient(transport=transport, trust_env=False)
            return self._pools[endpoint.url]


async def _chunks(response: httpx.Response) -> AsyncGenerator[bytes, None]:
    try:
        async for chunk in response.aiter_bytes():
            yield chunk
    except httpx.TransportError as error:
        raise NoResponse(f"the daemon's answer was cut off: {error!r}", was_sent=True) from error


async def _lines(response: httpx.Response) -> AsyncGenerator[Any, None]:
    # httpx's own lines also end at characters that a JSON string may hold, such as U+2028.
    pending = bytearray()
    async with aclosing(_chunks(response)) as chunks:
        async for chunk in chunks:
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                yield json.loads(pending + end)
                pending.clear()
            pending += rest
    if pending:
        raise NoResponse("the daemon's answer was cut off", was_sent=True)
