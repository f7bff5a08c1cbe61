"""Templates: what a guest's root holds before any work starts."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Unpack

from .. import models
from .._requests import placement, present, route
from ..errors import NoResponse, error_for
from .transport import AsyncTransport, Request

OnBuildEvent = Callable[[models.BuildEvent], object] | None


class AsyncTemplates:
    def __init__(self, transport: AsyncTransport, defaults: models.SandboxSpec) -> None:
        self._transport = transport
        self._defaults = defaults

    async def build(
        self, *, on_event: OnBuildEvent = None, **request: Unpack[models.TemplateRequest]
    ) -> models.TemplateStatus:
        """Builds a template. Work can use its `digest`, and `name` gives it a name."""
        build = Request("POST", "/templates", json={**placement(self._defaults), **request})
        return await follow_build(self._transport, build, on_event)

    async def name(
        self, name: str, template: str, *, pool: int | None = None
    ) -> models.TemplateStatus:
        """Points `name` at a template, and keeps `pool` of its guests warm."""
        body = present(template=template, pool=pool)
        request = Request("PUT", route("templates", name), json=body, idempotent=True)
        return await self._status(request)

    async def sign(self, name: str, signature: models.Signature) -> models.TemplateStatus:
        path = route("templates", name, "signatures")
        return await self._status(Request("POST", path, json=signature))

    async def get(self, name: str) -> models.TemplateStatus:
        return await self._status(Request("GET", route("templates", name)))

    def list(self) -> AsyncGenerator[models.TemplateStatus, None]:
        return self._transport.pages("/templates", "templates")

    async def remove(self, name: str) -> None:
        await self._transport.delete(route("templates", name))

    def builds(self) -> AsyncGenerator[models.BuildStatus, None]:
        """Yields the builds that run, and then the last ones that have ended."""
        return self._transport.pages("/builds", "builds")

    def build_ledger(self, build: str) -> AsyncGenerator[models.LedgerEvent, None]:
        """Yields the ledger of the build that a `started` event named."""
        return self._transport.lines(Request("GET", route("builds", build, "ledger")))

    async def _status(self, request: Request) -> models.TemplateStatus:
        status: models.TemplateStatus = await self._transport.call(request)
        return status


async def follow_build(
    transport: AsyncTransport, request: Request, on_event: OnBuildEvent
) -> models.TemplateStatus:
    event: models.BuildEvent
    async with aclosing(transport.lines(request)) as events:
        async for event in events:
            if on_event and event["event"] != "keepalive":
                on_event(event)
            if event["event"] == "failed":
                raise error_for(event["error"]["code"], event["error"]["message"])
            if event["event"] == "finished":
                return event["result"]
    raise NoResponse("the daemon went away during the build", was_sent=True)
