"""The entry point."""

from collections.abc import AsyncGenerator
from typing import Any, Self

from .. import models
from .._endpoint import Locator, StrPath
from .._requests import Query, present, route
from .._source.git_dir import Author, GitOptions
from .._source.packs import KnownPacks
from .._values import Depth, Source, check_depth
from .events import AsyncEvents, AsyncWebhooks
from .imports import AsyncImports
from .sandboxes import AsyncSandboxes
from .services import AsyncServices
from .tasks import AsyncTasks
from .templates import AsyncTemplates
from .transport import AsyncTransport, Request
from .uploads import upload
from .usage import AsyncUsage
from .volumes import AsyncVolumes


class AsyncClient:
    """A client of one daemon.

    `url`, `key`, `ca` and `home` default to `HOTCELL_URL`, `HOTCELL_KEY`, `HOTCELL_CA` and
    `HOTCELL_HOME`. `defaults` apply to each task and sandbox that does not set the same field.
    `retry_timeout` is how many seconds to keep trying while the daemon restarts, or while the
    tenant is rate-limited.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        key: str | None = None,
        ca: StrPath | None = None,
        home: StrPath | None = None,
        defaults: models.SandboxSpec | None = None,
        retry_timeout: float = 120,
    ) -> None:
        self._transport = transport = AsyncTransport(Locator(url, key, ca, home), retry_timeout)
        self._known_packs: KnownPacks = {}
        defaults = defaults or {}
        self.tasks = AsyncTasks(transport, defaults)
        self.sandboxes = AsyncSandboxes(transport, defaults)
        self.services = AsyncServices(transport, defaults)
        self.templates = AsyncTemplates(transport, defaults)
        self.imports = AsyncImports(transport, defaults)
        self.volumes = AsyncVolumes(transport, defaults)
        self.usage = AsyncUsage(transport)
        self.events = AsyncEvents(transport)
        self.webhooks = AsyncWebhooks(transport)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def upload(
        self,
        directory: StrPath,
        *,
        with_git: bool = False,
        depth: Depth = None,
        author: str | None = None,
    ) -> Source:
        """Stores a git working tree as git sees it, or all of any other directory.

        `with_git` adds a clean `.git` with `depth` commits of history, by default at least 500.
        `author`, as in `NAME <EMAIL>`, makes the guest's commits.
        """
        check_depth(depth, with_git)
        if author is not None and not with_git:
            raise ValueError("`author` needs `with_git`")
        identity = None if author is None else Author.parse(author)
        git = GitOptions(depth, identity, self._known_packs) if with_git else None
        return await upload(self._transport, directory, git)

    async def blob(self, digest: str) -> bytes:
        """Returns the content of a changed file or an artifact."""
        return await self._transport.download(route("blobs", digest))

    async def status(self) -> models.Status:
        status: models.Status = await self._transport.get("/status")
        return status

    async def receipt_keys(self) -> list[str]:
        """Returns the public keys that verify receipts."""
        return list((await self._transport.get("/receipt-keys"))["keys"])

    def search_ledgers(
        self,
        *,
        of: str | None = None,
        kind: models.LedgerKind | None = None,
        path: str | None = None,
        host: str | None = None,
        program: str | None = None,
    ) -> AsyncGenerator[models.LedgerEntry, None]:
        query = present(of=of, kind=kind, path=path, host=host, program=program)
        return self._transport.pages("/ledger", "events", query)

    async def request(
        self, method: str, path: str, *, query: Query | None = None, json: object = None
    ) -> Any:
        """Calls a JSON route that has no method of its own. `path` is below `/v1`."""
        request = Request(method.upper(), "/" + path.lstrip("/"), query or {}, json)
        response = await self._transport.send(request)
        return response.json() if response.content else None
