"""Sums of what work has used, to bill by."""

from typing import Unpack

from .. import models
from .._requests import UsageOptions, usage_query
from .transport import AsyncTransport


class AsyncUsage:
    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport

    async def rows(self, **options: Unpack[UsageOptions]) -> list[models.UsageRow]:
        return list((await self._transport.get("/usage", usage_query(options)))["rows"])

    async def csv(self, **options: Unpack[UsageOptions]) -> str:
        query = {**usage_query(options), "format": "csv"}
        return (await self._transport.download("/usage", query)).decode()
