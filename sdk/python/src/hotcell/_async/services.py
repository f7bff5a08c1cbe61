"""Services: templates behind stable addresses."""

from collections.abc import AsyncGenerator
from typing import Unpack

from .. import models
from .._requests import placement, present, route
from .transport import AsyncTransport, Request


class AsyncServices:
    def __init__(self, transport: AsyncTransport, defaults: models.SandboxSpec) -> None:
        self._transport = transport
        self._defaults = defaults

    async def deploy(
        self, name: str, template: str, **request: Unpack[models.ServiceRequest]
    ) -> models.Service:
        """Returns once the new revision serves. If it does not start, nothing changes.

        A request reaches the service with its `host` as `Host` and, unless the service is public,
        its `token` as `Hotcell-Token`.
        """
        sandbox = {**placement(self._defaults), **request.get("sandbox", {}), "template": template}
        deploy = Request("PUT", route("services", name), json={**request, "sandbox": sandbox})
        service: models.Service = await self._transport.call(deploy)
        return service

    async def rollback(
        self, name: str, revision: int | None = None, *, replace_keys: bool = False
    ) -> models.Service:
        """Deploys an earlier revision again, by default the one before the present one."""
        path = route("services", name, "rollback")
        body = present(revision=revision, replace_keys=replace_keys)
        service: models.Service = await self._transport.post(path, body)
        return service

    async def get(self, name: str) -> models.Service:
        service: models.Service = await self._transport.get(route("services", name))
        return service

    def list(self) -> AsyncGenerator[models.Service, None]:
        return self._transport.pages("/services", "services")

    async def logs(
        self, name: str, *, instance: str | None = None, cursor: str | None = None
    ) -> models.ServiceLogs:
        """Returns the end of the instances' output, or with an earlier `cursor` what is new."""
        query = {"instance": instance, "cursor": cursor}
        logs: models.ServiceLogs = await self._transport.get(route("services", name, "logs"), query)
        return logs

    async def remove(self, name: str) -> None:
        await self._transport.delete(route("services", name))
