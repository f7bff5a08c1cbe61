"""Tasks, sandboxes, files, templates and evidence."""

import asyncio
import json
import pickle
import re
import sys
import unittest
from base64 import b64decode
from contextlib import closing

import anyio
from support import CHECKOUT, CONTAINER, Case, eventually, sh

import hotcell


def changes(work):
    return [f"{change['change']} {change['path']}" for change in work.changes]


class Tasks(Case):
    def test_the_manuals_five_lines_print_a_patch(self):
        code = re.search(r"```python\n(.*?)```", (CHECKOUT / "docs/sdk.md").read_text(), re.S)[1]
        self.assertLessEqual(len(code.splitlines()), 5)
        code = code.replace("Client()", f"Client(defaults={CONTAINER})").encode()
        repository = self.repository()
        sh(f"{sys.executable} - | git apply", repository, code)
        self.assertEqual((repository / "greeting").read_text(), "hello\n")

    def test_a_patch_of_a_subdirectory_applies_at_the_top(self):
        repository = self.repository("mkdir sub; echo old > sub/b; echo '*.o' > .gitignore")
        source = self.client.upload(repository / "sub")
        task = self.client.tasks.run("echo new > b; touch x.o", source).check()
        self.assertEqual(changes(task), ["modified b"])
        self.assertEqual([(it["added"], it["removed"]) for it in task.stat()], [(1, 1)])
        self.assertEqual(self.client.blob(task.changes[0]["digest"]), b"new\n")
        sh("git apply", repository, task.patch())
        self.assertEqual((repository / "sub/b").read_text(), "new\n")
        self.assertEqual(self.client.tasks.run(["cat", "b"], task.result).stdout, b"new\n")

    def test_output_is_streamed_whole_and_its_end_is_kept(self):
        sizes = []
        script = "head -c 17000000 /dev/zero; echo $WORD; echo oops >&2; exit 3"
        task = self.client.tasks.run(
            script, env={"WORD": "a\u2028b"}, on_output=lambda it: sizes.append(len(it.data))
        )
        self.assertEqual((sum(sizes), len(task.stdout)), (17_000_011, 16 << 20))
        self.assertEqual((task.stdout[-6:].decode(), task.stderr), ("a\u2028b\n", b"oops\n"))
        with self.assertRaisesRegex(hotcell.CommandFailed, "exited with 3.*oops") as caught:
            task.check()
        self.assertEqual(pickle.loads(pickle.dumps(caught.exception)).record, task.record)

    def test_a_started_task_takes_input_and_can_be_found_cancelled_and_removed(self):
        task = self.client.tasks.start(["wc", "-c"], stdin=True, idempotency_key="once")
        again = self.client.tasks.start(["wc", "-c"], stdin=True, idempotency_key="once")
        self.assertEqual(again.id, task.id)
        task.write(bytes(600_000))
        task.write("é", end=True)
        self.assertEqual(b"".join(it.data for it in task.output()), b"600002\n")
        self.assertEqual(task.check().logs(), b"600002\n")

        sleeper = self.client.tasks.start(["sleep", "600"])
        self.assertEqual(next(self.client.tasks.list()).id, sleeper.id)
        self.assertEqual(sleeper.cancel().wait().record["outcome"], "cancelled")
        sleeper.remove()
        self.assert_problem(hotcell.NotFound, "not_found", self.client.tasks.get, sleeper.id)

    def test_an_interrupted_run_cancels_its_task(self):
        with self.assertRaises(ZeroDivisionError):
            self.client.tasks.run("echo ready; sleep 600", on_output=lambda _: 1 / 0)
        self.assertEqual(next(self.client.tasks.list()).wait().record["outcome"], "cancelled")

    def test_evidence(self):
        task = self.client.tasks.run(["touch", "a\u2028b"]).check()
        self.assertIn(["touch", "a\u2028b"], [event.get("argv") for event in task.ledger()])
        found = self.client.search_ledgers(of=task.id, kind="exec")
        self.assertEqual({(it["of"], it["kind"]) for it in found}, {(task.id, "exec")})
        self.assertIn(task.id, json.dumps(json.loads(b64decode(task.receipt()["payload"]))))
        self.assertEqual(len(self.client.receipt_keys()), 1)
        self.assertIn(task.id, task.report())
        self.assertEqual(task.replay().wait().result.base, task.result.base)

    def test_problems_have_a_class_and_a_code(self):
        run, get = self.client.tasks.run, self.client.tasks.get
        self.assertEqual(self.client.tasks.routing("true")["profile"], "container")
        unknown = {"template": "none"}
        error = self.assert_problem(hotcell.NotFound, "unknown_template", run, "", sandbox=unknown)
        self.assertEqual(error.status, 404)
        self.assert_problem(hotcell.InvalidRequest, "invalid_request", run, "", no_such_field=1)
        self.assertRaises(hotcell.ApiError, get, "../status")
        self.assertRaises(ValueError, get, "..")


class Sandboxes(Case):
    def test_a_life(self):
        repository = self.repository()
        sandbox = self.sandbox(self.client.upload(repository), labels={"a": "1", "b": "2"})
        sandbox.exec("echo new > a").check()
        first = sandbox.diff()
        self.assertEqual(sandbox.update(labels={"b": None}).record["labels"], {"a": "1"})
        for labels, ids in [({"a": "1"}, [sandbox.id]), ({"a": "1", "b": "2"}, [])]:
            self.assertEqual([it.id for it in self.client.sandboxes.list(labels=labels)], ids)

        self.assertEqual(sandbox.pause().record["state"], "paused")
        self.assert_problem(hotcell.Conflict, "sandbox_paused", sandbox.exec, "true")
        self.client.sandboxes.get(sandbox.id).resume().exec("cp a b").check()
        self.assertEqual(changes(sandbox.diff(since=first.number)), ["added b"])
        self.assert_problem(hotcell.Conflict, "profile_unavailable", sandbox.fork, count=2)
        self.assert_problem(hotcell.Conflict, "profile_unavailable", sandbox.checkpoint, "x")
        self.assertEqual(sandbox.expose(8000)["port"], 8000)
        sandbox.unexpose(8000)
        self.assertEqual(sandbox.set_network([]).record.get("ports", []), [])

        sh("git apply", repository, sandbox.stop().diff().patch())
        self.assertEqual(sh("cat a b", repository), "new\nnew\n")
        self.assertEqual(sorted(diff.number for diff in sandbox.diffs()), [1, 2, 3])
        self.assertIn("cp a b", str(list(sandbox.ledger())))
        sandbox.remove()
        self.assert_problem(hotcell.NotFound, "not_found", sandbox.refresh)

    def test_an_exception_ends_a_sandbox_and_keeps_its_work(self):
        with self.assertRaises(ZeroDivisionError), self.client.sandboxes.create() as sandbox:
            stale = self.client.sandboxes.get(sandbox.id)
            sandbox.exec("echo work > a; echo done", on_output=lambda _: 1 / 0)
        self.assertEqual(sandbox.record["state"], "ended")
        self.assertEqual(changes(stale.diff()), ["added a"])

    def test_a_command_in_a_terminal(self):
        sandbox = self.sandbox()
        script = "read line; stty size; sleep 600"
        command = sandbox.start(script, stdin=True, terminal={"columns": 80, "rows": 24})
        command.resize(100, 30)
        command.write("go\n")
        eventually(lambda: b"30 100" in command.logs())
        self.assertEqual([it.id for it in sandbox.commands(state="running")], [command.id])
        sandbox.get_command(command.id).signal("SIGKILL")
        self.assertEqual(command.wait().record["outcome"], "signaled")

    def test_files(self):
        sandbox = self.sandbox()
        files, content = sandbox.files, bytes(range(256)) * 4096
        with closing(files.watch()) as watch:
            self.assertEqual(next(watch)["event"], "watching")
            files.mkdir("a dir")
            self.assertEqual(next(watch)["path"], "a dir")
        self.assertEqual(files.write("a dir/+&é", content, mode=0o750)["mode"] & 0o777, 0o750)
        files.move("a dir/+&é", b"odd\xff")
        files.symlink("link", b"odd\xff")
        self.assertEqual(files.read(b"odd\xff"), content)
        self.assertEqual(b"".join(files.stream("link")), content)
        self.assertEqual(files.stat("link")["kind"], "symlink")

        sandbox.exec("cd 'a dir' && touch $(seq 250)").check()
        self.assertEqual(len({entry["name"] for entry in files.list("a dir")}), 250)
        files.remove("a dir", recursive=True)
        self.assert_problem(hotcell.NotFound, "file_not_found", files.read, "a dir/1")
        self.assert_problem(hotcell.Forbidden, "file_denied", files.write, "/etc/new", content)
        self.assertEqual(files.as_user("root").write("/etc/new", "")["uid"], 0)
        self.assertEqual(list(sandbox.reset().files.list()), [])


class Templates(Case):
    def test_one_is_built_named_used_and_removed(self):
        templates, events = self.client.templates, []
        step = {"run": ["sh", "-c", "echo built > /tmp/../opt/note"], "user": "root"}
        built = templates.build(parent="base", steps=[step], on_event=events.append)
        self.assertIn("/opt/note", str(list(templates.build_ledger(events[0]["build"]))))
        templates.name("noted", built["digest"], pool=0)
        self.assertEqual(templates.get("noted")["digest"], built["digest"])
        sandbox = self.sandbox(sandbox={"template": "noted"})
        sandbox.exec("echo saved >> /opt/note", user="root").check()
        saved = {"template": sandbox.save_template()["digest"]}
        task = self.client.tasks.run("cat /opt/note", sandbox=saved)
        self.assertEqual(task.stdout, b"built\nsaved\n")
        templates.remove("noted")
        self.assertNotIn("noted", [template["name"] for template in templates.list()])

        failing = {"parent": "base", "steps": [{"run": ["false"]}]}
        self.assert_problem(hotcell.BuildFailed, "build_failed", templates.build, **failing)


class Asynchronous(Case):
    def test_calls_run_side_by_side_and_can_be_cancelled(self):
        repository = self.repository("head -c 600000 /dev/urandom > large")

        async def main():
            async with hotcell.AsyncClient(defaults=CONTAINER) as client:
                source = await client.upload(repository, with_git=True)
                async with await client.sandboxes.create(source) as sandbox:
                    # Neither ends unless both run.
                    await sandbox.exec("mkfifo /tmp/pipe")
                    await asyncio.gather(
                        sandbox.exec("cat /tmp/pipe > a"),
                        sandbox.exec("git log --format=%s > /tmp/pipe"),
                    )
                    self.assertIn(b"+first\n", await (await sandbox.diff()).patch())
                    names = {entry["name"] async for entry in sandbox.files.list()}
                    self.assertEqual(names, {".git", "a", "large"})

                with anyio.CancelScope() as scope:
                    async with await client.sandboxes.create() as sandbox:
                        await sandbox.exec("echo go; sleep 600", on_output=lambda _: scope.cancel())
                self.assertEqual((await sandbox.refresh()).record["state"], "ended")

                ready = asyncio.Event()
                run = client.tasks.run("echo ready; sleep 600", on_output=lambda _: ready.set())
                running = asyncio.create_task(run)
                await ready.wait()
                running.cancel()
                task = await (await anext(client.tasks.list())).wait()
                self.assertEqual(task.record["outcome"], "cancelled")

        asyncio.run(main())


unittest.main()
