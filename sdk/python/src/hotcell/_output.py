"""Keeps the place in the events of a task or a command, so that a new connection can go on."""

from base64 import b64decode
from typing import Any

from ._requests import Query
from ._values import Output, Stream

MAX_CAPTURED_BYTES = 16 << 20


class Progress:
    def __init__(self, id: str | None = None, attempt: int | None = None) -> None:
        self.id = id
        self.result: Any = None
        self._attempt = attempt
        self._offsets: dict[Stream, int] = {"stdout": 0, "stderr": 0}

    @property
    def query(self) -> Query:
        offsets = {f"{stream}_offset": offset for stream, offset in self._offsets.items()}
        return {**offsets, "attempt": self._attempt}

    def advance(self, event: dict[str, Any]) -> Output | None:
        """Takes in one event. Those of unknown kinds change nothing."""
        match event["event"]:
            case "accepted":
                self.id = event["id"]
            case "finished":
                self.result = event["result"]
            case "restarted":
                self._attempt, self._offsets = event["attempt"], {"stdout": 0, "stderr": 0}
            case "stdout" | "stderr" as stream:
                data, offset = b64decode(event["data_base64"]), event["offset"]
                skipped = max(offset - self._offsets[stream], 0)
                self._offsets[stream] = offset + len(data)
                return Output(stream, data, offset, skipped, self._attempt or 1)
        return None


class Capture:
    """Holds the end of each stream. The limit is there because the guest is not trusted."""

    def __init__(self) -> None:
        self._attempt = 1
        self._streams = {"stdout": bytearray(), "stderr": bytearray()}

    def add(self, output: Output) -> None:
        if output.attempt != self._attempt:
            self._attempt = output.attempt
            self._streams = {name: bytearray() for name in self._streams}
        held = self._streams[output.stream]
        held += output.data
        del held[:-MAX_CAPTURED_BYTES]

    def get(self, stream: Stream) -> bytes:
        return bytes(self._streams[stream])
