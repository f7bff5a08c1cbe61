"""Sandboxes as a whole, through the synchronous SDK."""

import datetime
import unittest

import e2b
from common import PATIENCE, create, eventually, out
from e2b import Sandbox, SandboxQuery, SandboxState

SLOWLY = {"request_timeout": PATIENCE}


def listed(**query):
    pages, ids = Sandbox.list(SandboxQuery(**query), limit=1), []
    while pages.has_next:
        ids += [it.sandbox_id for it in pages.next_items()]
    return ids


def is_alive(sandbox, pid):
    return sandbox.files.exists(f"/proc/{pid}")


class Lifecycle(unittest.TestCase):
    def test_from_creation_through_a_pause_a_fork_and_a_snapshot(self):
        metadata = {"a b&c": "d=e%20+é"}
        sandbox = create(metadata=metadata, envs={"A": "1"}, idempotency_key="once")
        id = sandbox.sandbox_id
        again = create(metadata=metadata, envs={"A": "1"}, idempotency_key="once")
        info = sandbox.get_info()
        self.assertEqual(
            (again.sandbox_id, info.template_id, info.metadata), (id, "base", metadata)
        )
        sandbox.set_timeout(7200)
        end = sandbox.get_info().end_at
        self.assertGreater(end - info.end_at, datetime.timedelta(hours=1))
        self.assertEqual(Sandbox.connect(id, timeout=5).get_info().end_at, end)

        sandbox.files.write("state", "before")
        pid = sandbox.commands.run("exec cat", background=True, stdin=True, timeout=0).pid
        self.assertEqual([sandbox.pause(**SLOWLY), sandbox.pause()], [True, False])
        self.assertFalse(sandbox.is_running())
        self.assertRaises(e2b.SandboxNotRunningException, sandbox.files.read, "state")
        self.assertEqual(listed(state=[SandboxState.PAUSED], metadata=metadata), [id])
        self.assertEqual(listed(state=[SandboxState.RUNNING]) + listed(metadata={"a b&c": "d"}), [])
        sandbox.connect(timeout=1800, **SLOWLY)
        self.assertEqual([process.pid for process in sandbox.commands.list()], [pid])

        [fork] = sandbox.fork(timeout=1800, **SLOWLY)
        fork.files.write("state", "forked")
        self.assertEqual((is_alive(fork, pid), sandbox.files.read("state")), (True, "before"))
        self.assertEqual(listed(), [fork.sandbox_id, id])
        self.assertEqual(listed(started_after=fork.get_info().started_at), [fork.sandbox_id])
        sandbox.kill()
        self.assertEqual([sandbox.kill(), sandbox.is_running()], [False, False])

        snapshot = fork.create_snapshot("saved", **SLOWLY)
        self.assertEqual(fork.list_snapshots().next_items(), [snapshot])
        self.assertEqual(sandbox.list_snapshots().next_items(), [])
        fork.kill()
        restored = create("saved", envs={"B": "2"})
        self.assertEqual(
            [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in "12"], [True, False]
        )
        self.assertEqual(out(restored, "cat state; echo $A$B"), "forked12")
        self.assertTrue(is_alive(restored, pid))
        restored.kill()
        self.assertRaisesRegex(e2b.SandboxException, "404.*no template", create, "saved")

    def test_its_timeout_ends_it_or_pauses_it_until_it_is_used(self):
        ending = create(timeout=1)
        eventually(lambda: not ending.is_running())
        self.assertRaises(e2b.SandboxNotFoundException, ending.get_info)

        sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
        self.addCleanup(sandbox.kill)
        sandbox.files.write("state", "kept")
        pid = sandbox.commands.run("exec sleep 999", background=True, timeout=0).pid
        sandbox.set_timeout(1)
        eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
        self.assertEqual(sandbox.files.read("state", **SLOWLY), "kept")
        self.assertEqual((sandbox.is_running(), is_alive(sandbox, pid)), (True, True))

        out(sandbox, "touch /dev/shm/in-memory")
        sandbox.pause(mode="filesystem", **SLOWLY)
        sandbox.connect(**SLOWLY)
        self.assertEqual((sandbox.files.read("state"), is_alive(sandbox, pid)), ("kept", False))
        self.assertFalse(sandbox.files.exists("/dev/shm/in-memory"))


unittest.main(verbosity=2)
