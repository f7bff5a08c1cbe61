"""What the synchronous SDK does inside one sandbox."""

import io
import random
import unittest

import e2b
from common import PATIENCE, SERVER, create, eventually, fetch, out

NOISE = random.Random(9).randbytes(700_000)


def setUpModule():
    global sandbox, files, commands
    sandbox = create(envs={"FOR_ALL": "1"})
    files, commands = sandbox.files, sandbox.commands
    unittest.addModuleCleanup(sandbox.kill)


class Machine(unittest.TestCase):
    """What needs a microVM."""

    def test_the_template_is_what_e2bs_users_expect(self):
        script = "pwd; whoami; sudo whoami; python -c 'print(6 * 7)'; echo $FOR_ALL $E2B_SANDBOX_ID"
        expected = ["/home/user", "user", "root", "42", "1", sandbox.sandbox_id]
        self.assertEqual(out(sandbox, script).split(), expected)
        script = "echo $USER $PWD $A"
        self.assertEqual(
            out(sandbox, script, user="root", cwd="~", envs={"A": "é"}), "root /root é"
        )

    def test_files_are_written_anywhere_and_belong_to_the_user(self):
        files.write_files([{"path": "/srv/x/1", "data": "one"}, {"path": "~/2", "data": "two"}])
        self.assertEqual(out(sandbox, "cat /srv/x/1 2; stat -c %U /srv/x"), "onetwouser")

    def test_metrics_are_the_guests(self):
        last = eventually(sandbox.get_metrics)[-1]
        total = int(out(sandbox, "awk '/MemTotal/ { print $2 }' /proc/meminfo")) << 10
        self.assertEqual((last.cpu_count, last.mem_total), (1, total))
        self.assertTrue(0 < last.mem_used < total and 0 < last.disk_used < last.disk_total)
        self.assertTrue(0 <= last.cpu_used_pct <= 100)


class Commands(unittest.TestCase):
    def test_a_failure_has_its_status_and_both_streams(self):
        with self.assertRaises(e2b.CommandExitException) as caught:
            out(sandbox, "echo out; echo err >&2; exit 3")
        failure = caught.exception
        self.assertEqual((failure.exit_code, failure.stdout, failure.stderr), (3, "out\n", "err\n"))

    def test_a_script_may_be_longer_than_an_argument(self):
        script = f"echo $# $0; printf %s '{'é$1 ' * 220_000}' | wc -c"
        self.assertEqual(out(sandbox, script).split(), ["0", "/bin/bash", "1100000"])

    def test_a_background_process_is_found_fed_and_killed_by_its_real_pid(self):
        started = commands.run("exec cat", background=True, stdin=True, envs={"A": "b"}, timeout=0)
        started.disconnect()
        [listed] = [process for process in commands.list() if process.pid == started.pid]
        self.assertEqual((listed.args[-1], listed.envs), ("exec cat", {"A": "b"}))
        eventually(lambda: files.read(f"/proc/{started.pid}/comm") == "cat\n")
        again = commands.connect(started.pid, timeout=PATIENCE)
        commands.send_stdin(started.pid, "one ")
        commands.stream_input(started.pid, [b"two ", b"three"])
        commands.close_stdin(started.pid)
        self.assertEqual(again.wait().stdout, "one two three")
        self.assertFalse(commands.kill(started.pid))

        sleeper = commands.run("sleep 999", background=True, timeout=0)
        self.assertTrue(sleeper.kill())
        with self.assertRaises(e2b.CommandExitException) as caught:
            sleeper.wait()
        self.assertEqual(caught.exception.exit_code, -1)

    def test_a_timeout_kills_the_command(self):
        with self.assertRaises(e2b.TimeoutException):
            commands.run("sleep 998", timeout=2)
        eventually(lambda: all(it.args[-1] != "sleep 998" for it in commands.list()))

    def test_a_terminal_has_a_size_and_takes_keys(self):
        terminal = sandbox.pty.create(e2b.PtySize(rows=24, cols=80), timeout=PATIENCE)
        sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=31, cols=101))
        sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        screen = []
        terminal.wait(on_pty=screen.append)
        self.assertIn(b"31 101", b"".join(screen))

    def test_every_port_is_served_by_name_or_by_headers(self):
        by_name = {"Host": sandbox.get_host(8000)}
        status, body = fetch("/", headers=by_name)
        self.assertEqual((status, b"port is not open" in body), (502, True))
        server = commands.run(SERVER, background=True, timeout=0)
        eventually(lambda: fetch("/", headers=by_name)[0] == 200)
        self.assertTrue(fetch("/files", headers=by_name)[1].endswith(by_name["Host"].encode()))
        by_headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
        self.assertEqual(fetch("/", headers=by_headers)[0], 200)
        server.kill()


class Files(unittest.TestCase):
    def test_bytes_arrive_exactly_in_every_form(self):
        forms = [(NOISE, {}), (NOISE, {"gzip": True}), (io.BytesIO(NOISE), {}), (b"", {})]
        for data, options in forms:
            written = files.write("deep/a b+é.bin", data, **options)
            self.assertEqual(written.path, "/home/user/deep/a b+é.bin")
            self.assertEqual(files.read(written.path, format="bytes"), data and NOISE)

    def test_one_request_writes_more_small_files_than_its_parser_may_hold(self):
        files.write_files([{"path": f"/tmp/many/{n}", "data": "x" * 40_000} for n in range(150)])
        files.write("/tmp/many/0", "short")
        self.assertEqual(out(sandbox, "cat /tmp/many/* | wc -c"), str(149 * 40_000 + 5))

    def test_entries_are_described_listed_moved_and_removed(self):
        self.assertEqual([files.make_dir("tree/sub"), files.make_dir("tree/sub")], [True, False])
        files.write("tree/sub/f", "text", metadata={"kind": "note"})
        out(sandbox, "ln -s sub/f tree/link")
        files.write("tree/link", "through", metadata={"by": "link"})
        about = files.get_info("tree/sub/f")
        self.assertEqual(
            (about.size, about.permissions, about.owner, about.metadata),
            (7, "-rw-r--r--", "user", {"by": "link"}),
        )
        listed = [(it.name, it.type.value, it.symlink_target) for it in files.list("tree", depth=2)]
        self.assertEqual(
            listed,
            [
                ("link", "symlink", "/home/user/tree/sub/f"),
                ("sub", "dir", None),
                ("f", "file", None),
            ],
        )
        self.assertEqual(len(files.list("tree")), 2)
        self.assertEqual(files.rename("tree/sub", "tree/new/sub").path, "/home/user/tree/new/sub")
        files.remove("tree")
        files.remove("tree")
        self.assertFalse(files.exists("tree/new"))

    def test_a_watcher_sees_a_write(self):
        files.make_dir("watched/sub")
        watcher, seen = files.watch_dir("watched", recursive=True, include_entry=True), []
        files.write("watched/sub/f", "text")
        eventually(lambda: seen.extend(watcher.get_new_events()) or len(seen) > 1)
        seen = [(event.type.value, event.name, event.entry.size) for event in seen[:2]]
        self.assertEqual(seen, [("create", "sub/f", 4), ("write", "sub/f", 4)])
        watcher.stop()

    def test_a_signed_url_opens_one_path_one_way_for_a_time(self):
        part = 'Content-Disposition: form-data; name="file"; filename="/tmp/elsewhere"'
        body = f"--b\r\n{part}\r\n\r\nsigned\r\n--b--\r\n"
        form = {"Content-Type": "multipart/form-data; boundary=b"}
        upload, download = sandbox.upload_url("s+1"), sandbox.download_url("s+1", "user", 3600)
        self.assertEqual(fetch(upload, "POST", body, form)[0], 200)
        self.assertEqual(fetch(download), (200, b"signed"))
        self.assertFalse(files.exists("/tmp/elsewhere"))
        self.assertEqual(fetch(download, "POST", body, form)[0], 401)
        for wrong in [
            upload,
            download.replace("path=s", "path=t"),
            download.replace("=user", "=root"),
            sandbox.download_url("s+1", use_signature_expiration=-10),
        ]:
            self.assertEqual(fetch(wrong)[0], 401, wrong)

    def test_an_upload_that_is_cut_short_leaves_the_old_content(self):
        files.write("kept", "old")
        gzip = {"Content-Type": "application/octet-stream", "Content-Encoding": "gzip"}
        form = {"Content-Type": "multipart/form-data; boundary=b"}
        unended = '--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nnew'
        for body, headers in [(b"\x1f\x8b\x08", gzip), (unended, form)]:
            self.assertEqual(fetch(sandbox.upload_url("kept"), "POST", body, headers)[0], 400)
        self.assertEqual(files.read("kept"), "old")

    def test_an_upload_that_does_not_fit_leaves_the_old_content_and_the_room(self):
        files.write("big", "old")
        # The first fits only once.
        for mebibytes in [35, 80]:
            with self.assertRaises(e2b.NotEnoughSpaceException):
                files.write("big", bytes(mebibytes << 20), gzip=True, request_timeout=PATIENCE)
            files.write(f"/tmp/after/{mebibytes}", NOISE)
            self.assertEqual(files.read("big"), "old")

    def test_mistakes_raise_e2bs_exceptions(self):
        for exception, call in [
            (e2b.FileNotFoundException, lambda: files.read("absent")),
            (e2b.FileNotFoundException, lambda: files.list("absent")),
            (e2b.FileNotFoundException, lambda: files.watch_dir("absent")),
            (e2b.InvalidArgumentException, lambda: files.read("/tmp")),
            (e2b.InvalidArgumentException, lambda: files.make_dir("/etc/passwd")),
            (e2b.AuthenticationException, lambda: files.read("/etc/passwd", user="stranger")),
            (e2b.AuthenticationException, lambda: commands.run("true", user="stranger")),
            (e2b.InvalidArgumentException, lambda: commands.run("true", cwd="absent")),
            (e2b.NotFoundException, lambda: commands.connect(999_999)),
        ]:
            self.assertRaises(exception, call)


unittest.main(verbosity=2)
