"""A tenant's starts, ends, pauses and denials: as a stream, and as webhooks."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from .. import models
from .._requests import present, route
from .transport import AsyncTransport, Request


class AsyncEvents:
    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport

    async def page(
        self, cursor: str | None = None, *, limit: int | None = None
    ) -> models.EventPage:
        """Returns the events after `cursor`. Pass `next_cursor` again for later ones."""
        query = {"cursor": cursor, "limit": limit}
        page: models.EventPage = await self._transport.get("/events", query)
        return page

    async def now(self) -> str:
        """Returns a cursor that skips every event so far."""
        return (await self.page("now"))["next_cursor"]

    async def follow(self, cursor: str | None = None) -> AsyncGenerator[models.TenantEvent, None]:
        """Yields each event after `cursor` once, and never ends. Each has its own `cursor`."""
        # A second connection from "now" would skip what happened since the first one broke.
        place = await self.now() if cursor == "now" else cursor

        def next_request() -> Request:
            return Request("GET", "/events", {"follow": True, "cursor": place})

        async with aclosing(self._transport.follow(next_request)) as events:
            async for event in events:
                if event["event"] != "keepalive":
                    place = event["cursor"]
                    yield event


class AsyncWebhooks:
    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport

    async def create(
        self, url: str, *, events: Sequence[models.EventKind] | None = None
    ) -> models.NewWebhook:
        """Has events sent to `url`. Only this answer has the `secret` that signs them."""
        body = present(url=url, events=events)
        webhook: models.NewWebhook = await self._transport.post("/webhooks", body)
        return webhook

    async def get(self, id: str) -> models.Webhook:
        webhook: models.Webhook = await self._transport.get(route("webhooks", id))
        return webhook

    def list(self) -> AsyncGenerator[models.Webhook, None]:
        return self._transport.pages("/webhooks", "webhooks")

    async def remove(self, id: str) -> None:
        await self._transport.delete(route("webhooks", id))
