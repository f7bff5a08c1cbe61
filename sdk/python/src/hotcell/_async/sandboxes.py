"""Sandboxes: guests that last, and run many commands."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, Unpack

from .. import models
from .._output import Progress
from .._requests import (
    Argv,
    CommandOptions,
    Labels,
    command_spec,
    label_filter,
    present,
    route,
    sandbox_spec,
)
from .._values import Output, Source
from ..errors import Conflict, HotcellError, NotFound
from .changes import AsyncChanges
from .files import AsyncFiles
from .runs import AsyncRun, run_attached
from .runtime import shielded
from .templates import OnBuildEvent, follow_build
from .transport import AsyncTransport, Request


class AsyncCommand(AsyncRun[models.Command]):
    """A command in a sandbox."""


class AsyncDiff(AsyncChanges):
    """A sandbox's workspace at one moment."""

    def __init__(
        self, transport: AsyncTransport, record: models.Diff, origin: models.Origin
    ) -> None:
        self.number = record["diff"]
        self.record = record
        self._transport = transport
        self._path = route("sandboxes", record["sandbox"], "diffs", self.number)
        self._origin = origin

    @property
    def changes(self) -> list[models.Change]:
        if (changes := self.record.get("changes")) is None:
            raise HotcellError("a list leaves out each diff's changes; use `get_diff`")
        return changes

    def _trees(self) -> tuple[str, str, models.Origin]:
        return self.record["base"], self.record["result"], self._origin


class AsyncSandbox:
    """As a context manager, it stops the sandbox at the end, which keeps its work as a diff."""

    def __init__(self, transport: AsyncTransport, record: models.Sandbox) -> None:
        self.id = record["sandbox"]
        self.record = record
        """What the daemon last said of it."""
        self._transport = transport
        self._path = route("sandboxes", self.id)
        self._commands = f"{self._path}/commands"
        self.files = AsyncFiles(transport, self._path)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with shielded(), suppress(NotFound):
            await self.stop()

    async def refresh(self) -> Self:
        self.record = await self._transport.get(self._path)
        return self

    async def exec(
        self,
        argv: Argv,
        *,
        on_output: Callable[[Output], object] | None = None,
        **options: Unpack[CommandOptions],
    ) -> AsyncCommand:
        """Runs a command to its end. If this call is interrupted, the command runs on."""
        submit = Request("POST", self._commands, {"attach": True}, command_spec(argv, options))
        progress = Progress()
        capture = await run_attached(self._transport, submit, progress, on_output)
        return self._command(progress.result, capture=capture)

    async def start(self, argv: Argv, **options: Unpack[CommandOptions]) -> AsyncCommand:
        """Starts a command, and does not wait for it."""
        record = await self._transport.post(self._commands, command_spec(argv, options))
        return self._command(record, is_new=True)

    async def get_command(self, id: str) -> AsyncCommand:
        return self._command(await self._transport.get(self._commands + route(id)))

    async def commands(
        self, *, state: models.RunState | None = None
    ) -> AsyncGenerator[AsyncCommand, None]:
        async for record in self._transport.pages(self._commands, "commands", {"state": state}):
            yield self._command(record)

    async def diff(self, *, since: int | None = None) -> AsyncDiff:
        """Takes a diff from the base, or from the diff `since`. An ended sandbox has its last."""
        request = Request("POST", f"{self._path}/diffs", {"since": since}, idempotent=True)
        try:
            return self._diff(await self._transport.call(request))
        except Conflict:
            await self.refresh()
            last = self.record.get("last_diff")
            if self.record["state"] != "ended" or last is None:
                raise
        return await self.get_diff(last, since=since)

    async def get_diff(self, number: int, *, since: int | None = None) -> AsyncDiff:
        path = self._path + route("diffs", number)
        return self._diff(await self._transport.get(path, {"since": since}))

    async def diffs(self) -> AsyncGenerator[AsyncDiff, None]:
        async for record in self._transport.pages(f"{self._path}/diffs", "diffs"):
            yield self._diff(record)

    async def sync(self, source: Source, *, markers: bool = False) -> models.Synced:
        """Brings in a newer tree and its commits. Later diffs count from there.

        If files conflict, this raises `Conflict`, unless `markers` asks for conflict markers.
        """
        body = present(base=source.base, git_dir=source.git_dir, markers=markers)
        synced: models.Synced = await self._transport.post(f"{self._path}/sync", body)
        self.record = synced["sandbox"]
        return synced

    async def publish_caches(self) -> list[models.CacheUse]:
        return list((await self._transport.post(f"{self._path}/caches"))["caches"])

    async def update(
        self, *, labels: Mapping[str, str | None] | None = None, lifetime_ms: int | None = None
    ) -> Self:
        """Sets the lifetime, counted from now, and labels. `None` as a value removes a label."""
        body = present(labels=dict(labels or {}), lifetime_ms=lifetime_ms)
        return await self._change(Request("PATCH", self._path, json=body, idempotent=True))

    async def set_network(self, allow: Sequence[str]) -> Self:
        """Replaces its network rules."""
        path, body = f"{self._path}/network", {"allow": allow}
        return await self._change(Request("PUT", path, json=body, idempotent=True))

    async def expose(self, port: int, *, public: bool = False) -> models.Exposure:
        path = self._path + route("ports", port)
        exposure: models.Exposure = await self._transport.put(path, {"public": public})
        return exposure

    async def unexpose(self, port: int) -> None:
        await self._transport.delete(self._path + route("ports", port))

    async def pause(self, *, allow_secrets: bool = False) -> Self:
        return await self._act("pause", body={"allow_secrets": allow_secrets})

    async def resume(self, *, cold: bool = False) -> Self:
        return await self._act("resume", body={"cold": cold})

    async def fork(self, **request: Unpack[models.ForkRequest]) -> list["AsyncSandbox"]:
        """Returns `count` running copies, by default one. It needs a microVM."""
        forks: models.Forks = await self._transport.post(f"{self._path}/fork", request)
        return [AsyncSandbox(self._transport, record) for record in forks["sandboxes"]]

    async def checkpoint(self, name: str, *, allow_secrets: bool = False) -> Self:
        """Saves its memory and files under a name. It needs a microVM."""
        path, body = self._path + route("checkpoints", name), {"allow_secrets": allow_secrets}
        return await self._change(Request("PUT", path, json=body))

    async def rollback(self, checkpoint: str) -> Self:
        return await self._act("checkpoints", checkpoint, "rollback")

    async def remove_checkpoint(self, name: str) -> None:
        await self._transport.delete(self._path + route("checkpoints", name))

    async def reset(self) -> Self:
        """Puts the workspace back to its base."""
        return await self._act("reset")

    async def stop(self) -> Self:
        """Ends it, and keeps a last diff, which `diff` then returns."""
        return await self._change(Request("POST", f"{self._path}/stop", idempotent=True))

    async def remove(self) -> None:
        """Ends and deletes it, with its diffs."""
        await self._transport.delete(self._path)

    async def save_template(self, *, on_event: OnBuildEvent = None) -> models.TemplateStatus:
        """Builds a template of its files."""
        request = Request("POST", f"{self._path}/template")
        return await follow_build(self._transport, request, on_event)

    def ledger(self) -> AsyncGenerator[models.LedgerEvent, None]:
        return self._transport.lines(Request("GET", f"{self._path}/ledger"))

    async def _act(self, *action: str, body: object = None) -> Self:
        return await self._change(Request("POST", self._path + route(*action), json=body))

    async def _change(self, request: Request) -> Self:
        self.record = await self._transport.call(request)
        return self

    def _command(self, record: models.Command, **more: Any) -> AsyncCommand:
        return AsyncCommand(self._transport, self._commands, record["command"], record, **more)

    def _diff(self, record: models.Diff) -> AsyncDiff:
        return AsyncDiff(self._transport, record, self.record.get("origin", {}))


class AsyncSandboxes:
    def __init__(self, transport: AsyncTransport, defaults: models.SandboxSpec) -> None:
        self._transport = transport
        self._defaults = defaults

    async def create(
        self, source: Source | None = None, **request: Unpack[models.SandboxRequest]
    ) -> AsyncSandbox:
        """Returns a new sandbox once it runs."""
        body = {**request, "sandbox": sandbox_spec(self._defaults, source, request.get("sandbox"))}
        return AsyncSandbox(self._transport, await self._transport.post("/sandboxes", body))

    async def get(self, id: str) -> AsyncSandbox:
        return AsyncSandbox(self._transport, await self._transport.get(route("sandboxes", id)))

    async def list(
        self,
        *,
        state: models.SandboxState | None = None,
        ended: bool | None = None,
        labels: Labels | None = None,
    ) -> AsyncGenerator[AsyncSandbox, None]:
        query = present(state=state, ended=ended, label=label_filter(labels))
        async for record in self._transport.pages("/sandboxes", "sandboxes", query):
            yield AsyncSandbox(self._transport, record)
