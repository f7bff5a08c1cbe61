"""What tasks and a sandbox's commands share: output, input, signals and an outcome."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Generic, Self, TypeVar

from .. import models
from .._output import Capture, Progress
from .._requests import route
from .._values import Output, Stream
from ..errors import CommandFailed, NoResponse, error_for
from .transport import AsyncTransport, Request

WAIT_MS = 30_000
STDIN_CHUNK_BYTES = 256 << 10
QUOTED_STDERR_BYTES = 2000

R = TypeVar("R", bound=models.Run)


class AsyncRun(Generic[R]):
    def __init__(
        self,
        transport: AsyncTransport,
        collection: str,
        id: str,
        record: R,
        *,
        capture: Capture | None = None,
        is_new: bool = False,
    ) -> None:
        self.id = id
        self.record = record
        """What the daemon last said of it."""
        self._transport = transport
        self._collection = collection
        self._path = collection + route(id)
        self._capture = capture
        # Only the handle that started it knows how much of stdin has been sent.
        self._stdin_offset = 0 if is_new else None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @property
    def exit_code(self) -> int | None:
        record: models.Run = self.record
        return record.get("exit_code")

    @property
    def stdout(self) -> bytes:
        """The last 16 MiB that `run` or `exec` received."""
        return self._captured("stdout")

    @property
    def stderr(self) -> bytes:
        """The last 16 MiB that `run` or `exec` received."""
        return self._captured("stderr")

    def check(self) -> Self:
        """Raises `CommandFailed` unless it exited with 0, or an `ApiError` if Hotcell failed."""
        record: models.Run = self.record
        if error := record.get("error"):
            raise error_for(error["code"], error["message"])
        outcome = record.get("outcome")
        if outcome != "exited" or self.exit_code != 0:
            ended = "exited" if outcome == "exited" else f"ended as {outcome},"
            how = f"{ended} with {self.exit_code}" if outcome else "has not finished"
            said = self.stderr[-QUOTED_STDERR_BYTES:] if self._capture else b""
            quoted = f": {said.decode(errors='replace')!r}" if said else ""
            raise CommandFailed(f"{self.id} {how}{quoted}", self.record)
        return self

    async def refresh(self) -> Self:
        self.record = await self._transport.get(self._path)
        return self

    async def wait(self) -> Self:
        """Waits until it has finished."""
        while True:
            self.record = await self._transport.get(self._path, {"wait_ms": WAIT_MS})
            if self.record["state"] == "finished":
                return self

    async def output(self) -> AsyncGenerator[Output, None]:
        """Yields the output from its start until it has finished. Leaving early stops nothing."""
        progress = Progress(self.id, self._attempt())
        async with aclosing(_follow(self._transport, self._collection, progress)) as outputs:
            async for output in outputs:
                yield output
        self.record = progress.result

    async def logs(self, stream: Stream = "stdout") -> bytes:
        """Returns the stored start of a stream."""
        return await self._transport.download(self._path + route("logs", stream))

    async def write(self, data: bytes | str = b"", *, end: bool = False) -> None:
        """Sends to stdin, which needs `stdin=True`. `end` then closes it."""
        raw = data.encode() if isinstance(data, str) else data
        for start in range(0, len(raw) or 1, STDIN_CHUNK_BYTES):
            chunk, offset = raw[start : start + STDIN_CHUNK_BYTES], self._stdin_offset
            query = {"offset": offset, "end": end and start + len(chunk) == len(raw)}
            path, has_offset = f"{self._path}/stdin", offset is not None
            await self._transport.send(
                Request("POST", path, query, content=chunk, idempotent=has_offset)
            )
            self._stdin_offset = None if offset is None else offset + len(chunk)

    async def signal(self, name: str = "SIGTERM") -> None:
        await self._transport.send(Request("POST", f"{self._path}/signal", json={"signal": name}))

    async def resize(self, columns: int, rows: int) -> None:
        size = {"columns": columns, "rows": rows}
        request = Request("POST", f"{self._path}/resize", json=size, idempotent=True)
        await self._transport.send(request)

    def _attempt(self) -> int | None:
        return None

    def _captured(self, stream: Stream) -> bytes:
        if self._capture is None:
            raise AttributeError(f"only `run` and `exec` keep {stream}; use `logs` or `output`")
        return self._capture.get(stream)


async def run_attached(
    transport: AsyncTransport,
    submit: Request,
    progress: Progress,
    on_output: Callable[[Output], object] | None,
) -> Capture:
    """Submits a task or a command, and follows it until `progress` has its result."""
    capture = Capture()
    async with aclosing(_follow(transport, submit.path, progress, submit)) as outputs:
        async for output in outputs:
            capture.add(output)
            if on_output:
                on_output(output)
    return capture


async def _follow(
    transport: AsyncTransport, collection: str, progress: Progress, submit: Request | None = None
) -> AsyncGenerator[Output, None]:
    # A task that its client submitted attached ends with that client. A command does not.
    cancels = submit is not None and collection == "/tasks"

    def next_request() -> Request:
        nonlocal submit
        if progress.id is not None:
            query = {**progress.query, "cancel_on_disconnect": cancels or None}
            return Request("GET", collection + route(progress.id, "events"), query)
        if submit is None:
            raise NoResponse("the daemon went away; look for the command in `commands`", True)
        request, submit = submit, submit if submit.idempotent else None
        return request

    async with aclosing(transport.follow(next_request)) as events:
        async for event in events:
            if output := progress.advance(event):
                yield output
            if progress.result is not None:
                return
