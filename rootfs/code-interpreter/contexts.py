"""A context is one Jupyter kernel, which keeps its state from one piece of code to the next."""

import asyncio
import os
import queue
import re
import tempfile
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any, Self

from jupyter_client.manager import AsyncKernelManager

Output = dict[str, Any]

# The names that the SDKs have for MIME types. `in_kernel` adds the last two.
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}
COLOURS = re.compile(r"\x1b\[[0-9;]*m")
HERE = os.path.dirname(os.path.abspath(__file__))
HELPER = "__import__('in_kernel')"
START_TIMEOUT = 600


class KernelDied(Exception):
    pass


class Context:
    def __init__(self, directory: str) -> None:
        self.id, self.directory = str(uuid.uuid4()), directory
        self.turn = asyncio.Lock()
        self.is_fresh = True
        # Unlike ports, these sockets are closed to the sandbox's other users.
        sockets = os.path.join(tempfile.mkdtemp(prefix="kernel-"), "socket")
        self.manager = AsyncKernelManager(transport="ipc", ip=sockets)

    @classmethod
    async def start(cls, directory: str) -> Self:
        context = cls(directory)
        await context.manager.start_kernel(cwd=directory)
        await context.connect()
        return context

    async def connect(self) -> None:
        self.client = self.manager.client()
        self.client.start_channels(hb=False, stdin=False)
        await self.client.wait_for_ready(timeout=START_TIMEOUT)
        path = "__import__('sys').path"
        await self.run_quietly(f"{path}.append({HERE!r}); {HELPER}.install(); {path}.pop()")
        self.is_fresh = True

    async def preload(self) -> None:
        await self.run_quietly(f"{HELPER}.preload()")

    async def restart(self) -> None:
        # Code that is running holds the turn until its kernel is gone.
        await self.manager.signal_kernel(9)
        async with self.turn:
            await self.replace_kernel()

    async def replace_kernel(self) -> None:
        self.client.stop_channels()
        await self.manager.restart_kernel(now=True)
        await self.connect()

    async def stop(self) -> None:
        await self.manager.shutdown_kernel(now=True)
        self.client.stop_channels()

    def describe(self) -> Output:
        return {"id": self.id, "language": "python", "cwd": self.directory}

    async def execute(
        self, code: str, lasting: dict[str, str], passing: dict[str, str]
    ) -> AsyncGenerator[Output]:
        """Runs code with the variables of the sandbox, and with some for this code alone."""
        async with self.turn:
            try:
                if self.is_fresh:
                    await self.run_quietly(f"{HELPER}.renew({lasting!r})")
                    self.is_fresh = False
                if passing:
                    await self.run_quietly(f"{HELPER}.set_for_next_cell({passing!r})")
                async for message in self.messages(code, silent=False):
                    if output := translate(message["msg_type"], message["content"]):
                        yield output
            except KernelDied:
                advice = "the kernel has died, perhaps for want of memory; its variables are lost"
                yield {"type": "error", "name": "KernelDied", "value": advice, "traceback": ""}
                await self.replace_kernel()
            except (asyncio.CancelledError, GeneratorExit):
                await self.manager.interrupt_kernel()
                raise

    async def run_quietly(self, code: str) -> None:
        async for message in self.messages(code, silent=True):
            if message["msg_type"] == "error":
                raise RuntimeError(message["content"]["evalue"])

    async def messages(self, code: str, silent: bool) -> AsyncGenerator[Output]:
        request = self.client.execute(code, silent=silent, allow_stdin=False, stop_on_error=False)
        while True:
            try:
                message = await self.client.get_iopub_msg(timeout=1)
            except queue.Empty:
                if not await self.manager.is_alive():
                    raise KernelDied from None
                continue
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                # The replies repeat what has been published, and would only pile up.
                while await self.client.shell_channel.msg_ready():
                    await self.client.get_shell_msg()
                return
            yield message


def translate(kind: str, content: Output) -> Output | None:
    match kind:
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "error":
            traceback = COLOURS.sub("", "\n".join(content["traceback"]))
            name, value = content["ename"], content["evalue"]
            return {"type": "error", "name": name, "value": value, "traceback": traceback}
        case "execute_result" | "display_data":
            data = dict(content["data"])
            known = {name: data.pop(mime) for mime, name in FORMATS.items() if mime in data}
            is_main = kind == "execute_result"
            return {"type": "result", "is_main_result": is_main, "extra": data, **known}
    return None
