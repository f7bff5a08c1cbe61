"""The files of a running sandbox. A path is absolute, or relative to the workspace."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from .. import models
from .._requests import Query, json_path, path_query
from .transport import AsyncTransport, Request

GuestPath = str | bytes


class AsyncFiles:
    def __init__(self, transport: AsyncTransport, sandbox: str, user: str | None = None) -> None:
        self._transport = transport
        self._sandbox = sandbox
        self._path = f"{sandbox}/files"
        self._user = user

    def as_user(self, user: str) -> "AsyncFiles":
        """Returns the same files, with the permissions of another user of the guest."""
        return AsyncFiles(self._transport, self._sandbox, user)

    async def read(self, path: GuestPath) -> bytes:
        return await self._transport.download(self._path, self._query(path))

    def stream(self, path: GuestPath) -> AsyncGenerator[bytes, None]:
        """Yields a file in pieces, for one that may be too large to hold in memory."""
        return self._transport.chunks(Request("GET", self._path, self._query(path)))

    async def write(
        self, path: GuestPath, content: bytes | str, *, mode: int | None = None
    ) -> models.FileEntry:
        query = {**self._query(path), "mode": None if mode is None else f"{mode:03o}"}
        raw = content.encode() if isinstance(content, str) else content
        return await self._entry(Request("PUT", self._path, query, content=raw, idempotent=True))

    async def remove(self, path: GuestPath, *, recursive: bool = False) -> None:
        await self._transport.delete(self._path, {**self._query(path), "recursive": recursive})

    async def stat(self, path: GuestPath) -> models.FileEntry:
        return await self._entry(Request("GET", f"{self._path}/stat", self._query(path)))

    def list(self, path: GuestPath = ".") -> AsyncGenerator[models.FileEntry, None]:
        return self._transport.pages(f"{self._path}/list", "entries", self._query(path))

    async def mkdir(self, path: GuestPath) -> models.FileEntry:
        return await self._post("mkdir", path, None)

    async def move(self, path: GuestPath, to: GuestPath) -> models.FileEntry:
        return await self._post("move", path, json_path(to))

    async def symlink(self, path: GuestPath, target: GuestPath) -> models.FileEntry:
        return await self._post("symlink", path, json_path(target))

    async def watch(
        self, path: GuestPath = ".", *, recursive: bool = False
    ) -> AsyncGenerator[models.FileChange, None]:
        """Yields `watching`, and then each change. It does not reconnect, as it would miss some."""
        query = {**self._query(path), "recursive": recursive}
        request = Request("GET", f"{self._path}/watch", query)
        async with aclosing(self._transport.lines(request)) as changes:
            async for change in changes:
                if change["event"] != "keepalive":
                    yield change

    def _query(self, path: GuestPath) -> Query:
        return {**path_query(path), "user": self._user}

    async def _post(self, action: str, path: GuestPath, body: Any) -> models.FileEntry:
        return await self._entry(Request("POST", f"{self._path}/{action}", self._query(path), body))

    async def _entry(self, request: Request) -> models.FileEntry:
        entry: models.FileEntry = await self._transport.call(request)
        return entry
