"""Tasks: one command in a guest of its own, which ends with a diff."""

import secrets
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import replace
from typing import Self, Unpack

from .. import models
from .._output import Progress
from .._requests import Argv, Labels, TaskOptions, label_filter, present, route, task_request
from .._values import Output, Source
from ..errors import HotcellError, error_for
from .changes import AsyncChanges
from .runs import AsyncRun, run_attached
from .transport import AsyncTransport, Request

COLLECTION = "/tasks"


class AsyncTask(AsyncRun[models.Task], AsyncChanges):
    @property
    def changes(self) -> list[models.Change]:
        self._trees()
        if (changes := self.record.get("changes")) is None:
            raise HotcellError("a list leaves out each task's changes; `refresh` the task first")
        return changes

    async def cancel(self) -> Self:
        """Kills the command. The task still gets its diff."""
        request = Request("POST", f"{self._path}/cancel", idempotent=True)
        self.record = await self._transport.call(request)
        return self

    async def remove(self) -> None:
        await self._transport.delete(self._path)

    async def replay(self, secrets: Mapping[str, models.SecretValue] | None = None) -> "AsyncTask":
        """Starts a new task with the same inputs."""
        body = {"secrets": dict(secrets or {})}
        return _task(self._transport, await self._transport.post(f"{self._path}/replay", body))

    def ledger(self) -> AsyncGenerator[models.LedgerEvent, None]:
        return self._transport.lines(Request("GET", f"{self._path}/ledger"))

    async def receipt(self) -> models.Receipt:
        """Returns the signed DSSE envelope."""
        receipt: models.Receipt = await self._transport.get(f"{self._path}/receipt")
        return receipt

    async def report(self) -> str:
        """Returns a page of HTML."""
        return (await self._transport.download(f"{self._path}/report")).decode()

    def _attempt(self) -> int:
        return self.record.get("attempt", 1)

    def _trees(self) -> tuple[str, str, models.Origin]:
        if result := self.record.get("result"):
            return self.record["base"], result, self.record.get("origin", {})
        if error := self.record.get("error"):
            raise error_for(error["code"], error["message"])
        raise HotcellError(f"the task {self.id} has no result; `wait` until it has finished")


class AsyncTasks:
    def __init__(self, transport: AsyncTransport, defaults: models.SandboxSpec) -> None:
        self._transport = transport
        self._defaults = defaults

    async def run(
        self,
        argv: Argv,
        source: Source | None = None,
        *,
        on_output: Callable[[Output], object] | None = None,
        idempotency_key: str | None = None,
        **options: Unpack[TaskOptions],
    ) -> AsyncTask:
        """Runs a task to its end. If this call is interrupted, the task is cancelled."""
        submit = self._submit(argv, source, idempotency_key, options)
        submit, progress = replace(submit, query={"attach": True}), Progress(attempt=1)
        capture = await run_attached(self._transport, submit, progress, on_output)
        record = progress.result
        return AsyncTask(self._transport, COLLECTION, record["task"], record, capture=capture)

    async def start(
        self,
        argv: Argv,
        source: Source | None = None,
        *,
        idempotency_key: str | None = None,
        **options: Unpack[TaskOptions],
    ) -> AsyncTask:
        """Queues a task, which runs on without this client."""
        record = await self._transport.call(self._submit(argv, source, idempotency_key, options))
        return AsyncTask(self._transport, COLLECTION, record["task"], record, is_new=True)

    async def routing(
        self, argv: Argv, source: Source | None = None, **options: Unpack[TaskOptions]
    ) -> models.Routing:
        """Returns the profile that the task would get, and why."""
        body = task_request(argv, self._defaults, source, options)
        request = Request("POST", "/routing", json=body, idempotent=True)
        routing: models.Routing = await self._transport.call(request)
        return routing

    async def get(self, id: str) -> AsyncTask:
        return _task(self._transport, await self._transport.get(route("tasks", id)))

    async def list(
        self,
        *,
        state: models.RunState | None = None,
        succeeded: bool | None = None,
        search: str | None = None,
        labels: Labels | None = None,
    ) -> AsyncGenerator[AsyncTask, None]:
        """Yields tasks, the newest first."""
        query = present(state=state, succeeded=succeeded, search=search, label=label_filter(labels))
        async for record in self._transport.pages(COLLECTION, "tasks", query):
            yield _task(self._transport, record)

    def _submit(
        self, argv: Argv, source: Source | None, key: str | None, options: TaskOptions
    ) -> Request:
        body = task_request(argv, self._defaults, source, options)
        headers = {"idempotency-key": key or secrets.token_hex(16)}
        return Request("POST", COLLECTION, json=body, headers=headers, idempotent=True)


def _task(transport: AsyncTransport, record: models.Task) -> AsyncTask:
    return AsyncTask(transport, COLLECTION, record["task"], record)
