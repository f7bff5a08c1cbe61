"""Named volumes, which keep a tenant's data from one guest to the next."""

from collections.abc import AsyncGenerator

from .. import models
from .._requests import present, route
from .._values import Source
from .transport import AsyncTransport


class AsyncVolumes:
    def __init__(self, transport: AsyncTransport, defaults: models.SandboxSpec) -> None:
        self._transport = transport
        self._defaults = defaults

    async def create(
        self, name: str, source: Source | None = None, *, trust: models.Trust | None = None
    ) -> models.Volume:
        """Makes a volume that is empty, or has the files of `source`."""
        tree, trust = source.base if source else None, trust or self._defaults.get("trust")
        body = present(name=name, tree=tree, trust=trust)
        volume: models.Volume = await self._transport.post("/volumes", body)
        return volume

    async def get(self, name: str) -> models.Volume:
        volume: models.Volume = await self._transport.get(route("volumes", name))
        return volume

    def list(self) -> AsyncGenerator[models.Volume, None]:
        return self._transport.pages("/volumes", "volumes")

    async def remove(self, name: str) -> None:
        await self._transport.delete(route("volumes", name))
