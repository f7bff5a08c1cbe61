"""Usage, in a repository: mcp_scenarios.py SCENARIO [FLAGS OF THE SERVER]"""

import asyncio
import base64
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from mcp import Client, MCPError, StdioServerParameters

SCENARIO, *FLAGS = sys.argv[1:]
# A page, and room for the fields around it.
MAX_ANSWER = 17 * 1024


class Model:
    def __init__(self, client):
        self.client = client
        self.sandbox = None

    async def attempt(self, tool, arguments):
        own = {} if tool == "open" else {"sandbox": self.sandbox}
        result = await self.client.call_tool(tool, own | arguments)
        [content] = result.content
        assert len(content.text.encode()) <= MAX_ANSWER, (tool, len(content.text))
        return result, content.text

    async def call(self, tool, **arguments):
        result, text = await self.attempt(tool, arguments)
        assert not result.is_error, (tool, text)
        assert json.loads(text) == result.structured_content
        return result.structured_content

    async def refused(self, tool, words, **arguments):
        result, text = await self.attempt(tool, arguments)
        assert result.is_error and all(word in text for word in words), (tool, text)

    async def open(self):
        self.sandbox = (await self.call("open"))["sandbox"]
        return self.sandbox

    async def sh(self, script, **arguments):
        ran = await self.call("run", script=script, **arguments)
        assert ran["exit_code"] == 0, ran
        return ran.get("stdout", {}).get("text", "")

    async def pages(self, tool, field=None, offset=0, **arguments):
        pages = []
        while offset is not None:
            answer = await self.call(tool, offset=offset, **arguments)
            pages.append(answer[field] if field else answer)
            offset = pages[-1].get("next_offset")
        return pages

    async def tools(self):
        return {tool.name: tool for tool in (await self.client.list_tools()).tools}


@asynccontextmanager
async def connect(*flags, mode="auto"):
    stray = []

    async def note(message):
        stray.append(message)

    arguments = ["mcp", *FLAGS, *flags]
    server = StdioServerParameters(command="hotcell", args=arguments, env=dict(os.environ))
    async with Client(server, mode=mode, message_handler=note) as client:
        yield Model(client)
    # A line on stdout that is no protocol would be here.
    assert not stray, stray


def hotcell(*arguments):
    return json.loads(subprocess.check_output(["hotcell", "--json", *arguments]))


def ending(sandbox):
    return hotcell("sandbox", "show", sandbox)["end_reason"]


def joined(pages):
    return "".join(page["text"] for page in pages)


async def until(check):
    while not (found := check()):
        await asyncio.sleep(0.1)
    return found


async def a_model_edits_reviews_and_applies():
    async with connect() as model:
        tools = await model.tools()
        assert tools["open"].input_schema["properties"] == {}
        hints = {name: tool.annotations for name, tool in tools.items()}
        readers = {name for name, hint in hints.items() if hint.read_only_hint}
        assert readers == {"read", "list", "diff", "output"}
        destroyers = {name for name, hint in hints.items() if hint.destructive_hint is not False}
        assert destroyers == {"apply", "reset", "close"}
        assert all(hint.open_world_hint is False for hint in hints.values())

        Path("untracked").write_text("new")
        await model.open()
        assert await model.call("read", path="untracked") == {"text": "new"}
        await model.call("write", path="bin/fix", content="sed -i s/l/ll/ *.txt", executable=True)
        await model.sh("bin/fix; mkdir build; touch build/out")
        listed = await model.call("list", path="bin")
        assert listed["entries"] == [{"name": "fix", "kind": "file", "size": 20}]
        failed = await model.call("run", script="pwd; echo no >&2; exit 3", directory="bin")
        assert failed["exit_code"] == 3 and failed["stderr"] == {"text": "no\n"}
        assert failed["stdout"] == {"text": "/workspace/bin\n"}
        slow = await model.call("run", script="sleep 600", timeout_seconds=1)
        assert (slow["status"], slow["exit_code"]) == ("timed out", 124)

        diff = await model.call("diff")
        assert diff["changes"] == 2 and "-Helo\n+Hello\n" in diff["text"]
        assert "build (1 file" in diff["notes"][0]
        assert "2 files changed" in (await model.call("diff", diff=1, stat=True))["text"]
        assert Path("greet.txt").read_text() == "Helo\n"
        await model.sh("echo again >> greet.txt")
        applied = await model.call("apply", diff=diff["diff"])
        assert applied["modified"] == 1 and os.access("bin/fix", os.X_OK)
        assert Path("greet.txt").read_text() == "Hello\n"
        assert (await model.call("diff", since=1))["changes"] == 1
        await model.refused("apply", ["greet.txt", "`since`"], diff=2)
        await model.call("apply", diff=2, since=1)
        assert Path("greet.txt").read_text() == "Hello\nagain\n"

        await model.call("reset")
        assert await model.sh("cat greet.txt; rm untracked") == "Helo\n"
        last = (await model.call("close"))["last_diff"]
        assert ending(model.sandbox) == "stopped"
        await model.refused("run", ["has ended (stopped)", "`open`"], script="true")
        assert (await model.call("apply", diff=last))["deleted"] == 1


async def apply_stays_in_its_directory_and_spares_the_users_edits():
    inner = Path("inner")
    inner.mkdir()
    (inner / "file").write_text("old")
    with tempfile.TemporaryDirectory() as outside:
        async with connect("--repo", "inner", mode="legacy") as model:
            await model.open()
            await model.call("write", path=f"{outside}/written", content="in the guest")
            await model.sh(f"echo new > file; mkdir sub; touch sub/x; ln -s {outside} link")
            await model.call("diff")
            await model.refused("apply", ["unknown field `directory`"], diff=1, directory=outside)
            await model.refused("apply", ["symlink link leads out", "remove it"], diff=1)
            await model.sh("rm link")
            await model.call("diff")
            (inner / "sub").symlink_to(outside)
            await model.refused("apply", ["nothing was applied", "sub"], diff=2)
            (inner / "sub").unlink()
            (inner / "file").write_text("mine")
            await model.refused("apply", ["1 conflict", "file"], diff=2)
            assert os.listdir(inner) == ["file"] and (inner / "file").read_text() == "mine"
            (inner / "file").write_text("old")
            await model.call("apply", diff=2)
            await model.sh("echo '!.env' > .gitignore")
            await model.call("diff")
            await model.refused("apply", ["keeps private", "hotcell apply"], diff=3, since=2)
        assert (inner / "sub/x").exists() and not Path("sub").exists() and not os.listdir(outside)
    for flags in [["--read-only"], ["--tar", "any.tar"]]:
        async with connect(*flags) as model:
            assert "apply" not in await model.tools()


async def long_things_come_in_pages():
    lines = "".join(f"{number} é\n" for number in range(1, 9001))
    async with connect() as model:
        await model.open()
        ran = await model.call("run", script="seq -f '%g é' 9000 | tee long; cat long >&2")
        for stream in ["stdout", "stderr"]:
            ends = ran[stream]
            assert ends["total_bytes"] == len(lines.encode())
            assert ends["tail"].encode() == lines.encode()[ends["tail_offset"] :] != b""
            which = {"command": ran["command"], "stderr": stream == "stderr"}
            rest = await model.pages("output", stream, ends["next_offset"], **which)
            assert ends["text"] + joined(rest) == lines
        assert joined(await model.pages("read", path="long")) == lines
        await model.refused("read", ["past the end"], path="long", offset=2**64 - 1)
        await model.refused("output", ["past the end"], command=ran["command"], offset=10**9)

        first = await model.call("diff")
        await model.sh("rm long")
        await model.refused("diff", ["`diff`"], offset=first["next_offset"])
        rest = await model.pages("diff", offset=first["next_offset"], diff=first["diff"])
        assert (first["text"] + joined(rest)).endswith("+" + lines.replace("\n", "\n+")[:-1])

        await model.sh("mkdir many; cd many; seq -f %03g 450 | xargs touch")
        await model.sh("seq -f z%0250g 150 | xargs touch", directory="many")
        page = await model.call("list", path="many")
        entries = page["entries"]
        while cursor := page.get("next_cursor"):
            page = await model.call("list", path="many", cursor=cursor)
            entries += page["entries"]
        names = [f"{n:03}" for n in range(1, 451)] + [f"z{n:0250}" for n in range(1, 151)]
        assert [entry["name"] for entry in entries] == names

        # This daemon keeps a stream's first MiB, and its last few.
        flood = await model.call("run", script="yes | head -c 9000000; echo verdict")
        assert flood["stdout"]["tail"].endswith("y\nverdict\n")
        before = await model.call("output", command=flood["command"], offset=2**20 - 4)
        assert (before["stdout"]["text"], before["stdout"]["next_offset"]) == ("y\ny\n", 2**20)
        after = await model.call("output", command=flood["command"], offset=2**20)
        assert after["stdout"]["skipped_bytes_not_kept"] > 2**20


async def bytes_that_are_no_text_are_said_and_kept():
    data = bytes(range(256)) * 100
    async with connect() as model:
        await model.open()
        await model.call("write", path="blob", content=base64.b64encode(data).decode(), base64=True)
        await model.refused("write", ["not base64"], path="blob", content="?", base64=True)
        shown = await model.call("read", path="blob")
        assert shown["text"].startswith("\\x00\x01") and "base64=true" in shown["warning"]
        ran = await model.call("run", script="cat blob; cat blob >&2; touch $(printf 'a\\377')")
        assert "not UTF-8" in ran["stdout"]["warning"]
        for pages in [
            await model.pages("read", path="blob", base64=True),
            await model.pages("output", "stdout", command=ran["command"], base64=True),
        ]:
            assert b"".join(base64.b64decode(page["base64"]) for page in pages) == data
        [odd] = [entry for entry in (await model.call("list"))["entries"] if "warning" in entry]
        assert odd["name"] == "a\\xff"
        assert "Binary file: 0 -> 25600 bytes" in (await model.call("diff"))["text"]
        await model.call("apply", diff=1)
        assert Path("blob").read_bytes() == data and os.path.exists(b"a\xff")


async def a_model_has_only_its_own_sandboxes_and_the_users_settings():
    foreign = hotcell("sandbox", "create", *FLAGS)["sandbox"]
    Path("policy.toml").write_text("allow = []")
    os.environ["TOKEN"] = "hunter2hunter2"
    flags = ["--policy", "policy.toml", "--secret", "TOKEN=env:TOKEN", "-e", "COLOUR=red"]
    async with connect(*flags, "--max-sandboxes", "2") as model:
        own = await model.open()
        examples = {"string": "x", "integer": 1}
        for name, tool in (await model.tools()).items():
            schema = tool.input_schema
            if name == "open":
                continue
            needed = {it: examples[schema["properties"][it]["type"]] for it in schema["required"]}
            for other in [foreign, f"{own}/../{foreign}", f"{own}@1", ""]:
                await model.refused(name, ["did not open", own], **needed | {"sandbox": other})
        assert ending(foreign) is None
        hotcell("sandbox", "stop", foreign)

        await model.refused("open", ["unknown field `allow`"], allow=["*"])
        await model.refused("run", ["unknown field `user`"], script="id", user="root")
        await model.refused("run", ["timeout_seconds"], script="id", timeout_seconds=0)
        await model.refused("read", ["missing field `path`"])
        await model.refused("read", ["starts in the workspace"], path="absent")
        await model.refused("read", ["no regular file", "`list`"], path=".")
        await model.refused("read", ["correct the arguments"], path="a", offset="9" * 100_000)
        await model.refused("output", ["nonesuch"], command="nonesuch")
        await model.refused("fork", ["no snapshots", "Only the user"])
        await model.refused("fork", ["limit of 2"], count=2)
        try:
            await model.client.call_tool("expose", {})
        except MCPError as error:
            assert "no such tool" in str(error)
        else:
            raise AssertionError("an unknown tool was called")

        assert await model.sh("echo $COLOUR; cat /run/secrets/TOKEN") == "red\n" + "*" * 14
        assert await model.call("read", path="/run/secrets/TOKEN", offset=4) == {"text": "*" * 10}
        await model.call("write", path="policy.toml", content="allow = ['wider.example']")
        await model.call("apply", diff=(await model.call("diff"))["diff"])
        assert (await model.call("open"))["network"] == "none"
        await model.refused("open", ["limit of 2", "`close`", own])
        subprocess.check_call(["hotcell", "sandbox", "rm", own])
        await model.refused("list", ["has been deleted"])
        await model.call("close")
        await model.open()
    async with connect("--allow", "packages.example") as model:
        hints = (await model.tools())["run"].annotations
        assert hints.open_world_hint and hints.destructive_hint


async def calls_overlap_and_a_cancelled_run_dies():
    async with connect() as model:
        sandbox = await model.open()

        def running():
            return hotcell("sandbox", "ps", sandbox)

        waiting = asyncio.create_task(model.sh("until test -e go; do sleep 0.1; done; cat go"))
        await until(running)
        await model.call("write", path="go", content="went")
        assert await waiting == "went"

        doomed = asyncio.create_task(model.sh("setsid sleep 7000 & touch began; sleep 7000"))
        await model.sh("until test -e began; do sleep 0.1; done")
        sleepers = "cat /proc/[0-9]*/cmdline | grep -ac '700[0]' || true"
        assert await model.sh(sleepers) == "1\n"
        doomed.cancel()
        await until(lambda: not running())
        assert await model.sh(sleepers) == "0\n"

        job = await model.call("run", script="echo up; exec sleep 7000", background=True)
        while not (seen := await model.call("output", command=job["command"]))["stdout"]["text"]:
            await asyncio.sleep(0.1)
        assert (seen["status"], seen["stdout"]) == ("running", {"text": "up\n", "total_bytes": 3})
        for _ in range(2):
            assert (await model.call("kill", command=job["command"]))["exit_code"] == 137
        job = await model.call("run", script="sleep 1; exit 4", background=True)
        ended = await model.call("output", command=job["command"], wait_seconds=300)
        assert ended["exit_code"] == 4


async def sandboxes_end_with_their_client():
    async with connect() as model:
        opened = [await model.open(), await model.open()]
        await model.call("write", path="work", content="not applied")
    await until(lambda: all(ending(sandbox) == "stopped" for sandbox in opened))
    assert [change["path"] for change in hotcell("diff", opened[1])["changes"]] == ["work"]

    # The official client always closes stdin and then signals. Here each comes alone, mid-call.
    for number in [None, signal.SIGTERM, signal.SIGHUP]:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        server = subprocess.Popen(["hotcell", "mcp", *FLAGS], **pipes)

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0"} | message), file=server.stdin, flush=True)

        hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
        send(id=1, method="initialize", params=hello | {"clientInfo": {"name": "", "version": ""}})
        server.stdout.readline()
        send(method="notifications/initialized")
        send(id=2, method="tools/call", params={"name": "open"})
        sandbox = json.loads(server.stdout.readline())["result"]["structuredContent"]["sandbox"]
        arguments = {"sandbox": sandbox, "script": "sleep 7000"}
        send(id=3, method="tools/call", params={"name": "run", "arguments": arguments})
        await until(lambda: hotcell("sandbox", "ps", sandbox))
        if number:
            server.send_signal(number)
        else:
            server.stdin.close()
        assert server.wait() == (128 + number if number else 0)
        assert ending(sandbox) == "stopped"


async def without_a_daemon():
    async with connect() as model:
        assert "run" in await model.tools()
        await model.refused("open", ["no daemon", "hotcell up"])


async def forks():
    async with connect() as model:
        parent = await model.open()
        await model.call("write", path="/tmp/shared", content="before")
        left, right = (await model.call("fork", count=2))["sandboxes"]
        await model.sh("cp /tmp/shared greet.txt", sandbox=left)
        assert await model.call("read", sandbox=right, path="greet.txt") == {"text": "Helo\n"}
        await model.call(
            "apply", sandbox=left, diff=(await model.call("diff", sandbox=left))["diff"]
        )
        assert Path("greet.txt").read_text() == "before"
    await until(lambda: all(ending(sandbox) == "stopped" for sandbox in [parent, left, right]))


asyncio.run(globals()[SCENARIO]())
