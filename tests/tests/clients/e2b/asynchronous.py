"""Edits the repository whose digest it is given, and prints the id of its sandbox."""

import asyncio
import sys

import e2b
from common import PATIENCE


async def main():
    sandbox = await e2b.AsyncSandbox.create(
        metadata={"hotcell.repository": sys.argv[1]}, timeout=1800, request_timeout=PATIENCE
    )
    events = asyncio.Queue()
    watch = await sandbox.files.watch_dir(".", events.put, timeout=0)
    await sandbox.files.write("b.txt", "b")
    event = await asyncio.wait_for(events.get(), PATIENCE)
    assert (event.name, event.type.value) == ("b.txt", "create"), event
    await watch.stop()

    scripts = ["sed -i s/old/new/ a.txt; pwd", "echo side by side"]
    results = await asyncio.gather(*(sandbox.commands.run(it, timeout=PATIENCE) for it in scripts))
    assert [it.stdout for it in results] == ["/workspace\n", "side by side\n"], results

    screen = []
    terminal = await sandbox.pty.create(e2b.PtySize(rows=9, cols=70), screen.append, timeout=0)
    assert await sandbox.pause(request_timeout=PATIENCE)
    await sandbox.connect(timeout=1800, request_timeout=PATIENCE)
    await sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    await terminal.wait()
    assert b"9 70" in b"".join(screen), screen

    sleeper = await sandbox.commands.run("sleep 999", background=True, timeout=0)
    assert await sandbox.kill()
    [ending] = await asyncio.gather(sleeper.wait(), return_exceptions=True)
    assert isinstance(ending, e2b.SandboxNotRunningException), ending
    print(sandbox.sandbox_id)


asyncio.run(main())
