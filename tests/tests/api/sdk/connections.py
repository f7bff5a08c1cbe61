"""Finding the daemon, and losing it. A stub plays the faults that a daemon cannot be made to have."""

import fcntl
import json
import os
import unittest
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from support import CONTAINER, HOME, UP, Case, free_port, listen_with_tls, sh

import hotcell

NO_ANSWER = b""
COUNT = "for i in $(seq 30); do echo $i; sleep 0.1; done"
COUNTED = "".join(f"{number}\n" for number in range(1, 31)).encode()
FINISHED = {"event": "finished", "result": {"task": "t1"}}


def response(*lines, status=200):
    body = "".join(json.dumps(line) + "\n" for line in lines)
    return f"HTTP/1.0 {status} X\r\nretry-after: 7\r\n\r\n{body}".encode()


def problem(status, code):
    return response({"code": code, "detail": "no"}, status=status)


def stdout(offset, data):
    return {"event": "stdout", "offset": offset, "data_base64": b64encode(data).decode()}


class RealDaemon(Case):
    def test_output_is_exact_across_a_restart(self):
        for run in (self.client.tasks.run, self.sandbox().exec):
            with ThreadPoolExecutor() as pool:
                restarts = []

                def restart_once(_, pool=pool, restarts=restarts):
                    if not restarts:
                        restarts.append(pool.submit(sh, f"hotcell down --keep-running; {UP}"))

                self.assertEqual(run(COUNT, on_output=restart_once).check().stdout, COUNTED)
                restarts[0].result()

    def test_only_a_client_that_has_seen_the_daemon_waits_for_it(self):
        self.client.status()
        sh("hotcell down")
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(self.client.tasks.run, "echo back")
            try:
                with self.assertRaisesRegex(hotcell.NoResponse, "no daemon runs in"):
                    hotcell.Client().status()
            finally:
                sh(UP)
            self.assertEqual(waiting.result().stdout, b"back\n")

    def test_tls_with_a_key(self):
        self.enterContext(mock.patch.dict(os.environ, listen_with_tls()))
        with hotcell.Client(defaults=CONTAINER) as client:
            source = client.upload(self.directory("echo tls > a"))
            self.assertEqual(client.tasks.run("cat a", source).stdout, b"tls\n")
        with hotcell.Client(key="wrong") as client:
            self.assert_problem(hotcell.Unauthenticated, "unauthenticated", client.status)
            large = self.directory("head -c 20000000 /dev/zero > a") / "a"
            self.assertRaises(hotcell.Unauthenticated, client.imports.archive, large)
        with self.assertRaisesRegex(hotcell.ConfigurationError, "HOTCELL_CA"):
            hotcell.Client(ca=HOME / "config.toml").status()
        del os.environ["HOTCELL_CA"]
        with hotcell.Client() as client, self.assertRaisesRegex(hotcell.NoResponse, "CERTIFICATE"):
            client.status()

    def test_a_socket_with_a_long_path(self):
        link = self.directory() / ("long" * 40)
        link.symlink_to(HOME / "run")
        with hotcell.Client(f"unix://{link}/api.sock") as client:
            self.assertEqual(client.status()["tenant"], "default")

    def test_bad_settings(self):
        for url in ("ftp://host", "host:80", "http://", "http://host:port", "unix://"):
            with self.subTest(url):
                self.assertRaises(hotcell.ConfigurationError, hotcell.Client, url)
        self.assertRaises(hotcell.ConfigurationError, hotcell.Client, key="a\nb")
        with hotcell.Client(f"http://127.0.0.1:{free_port()}") as client:
            self.assertRaisesRegex(hotcell.NoResponse, "cannot connect", client.status)


class Stub(Case):
    def stub(self, *responses):
        """Returns the URL of a server that answers with these in turn, and then with the last."""
        self.requests = []

        def answer(request):
            self.requests.append(request)
            return responses[min(len(self.requests), len(responses)) - 1]

        return self.serve(answer)

    def connect(self, *responses, **options):
        return self.enterContext(hotcell.Client(self.stub(*responses), **options))

    def test_a_task_is_resent_with_one_key_and_followed_from_its_offsets(self):
        client = self.connect(
            NO_ANSWER,
            problem(429, "rate_limited"),
            problem(503, "unavailable"),
            response(),
            response({"event": "accepted", "id": "t1"}, stdout(0, b"lost")) + b'{"event": "std',
            response({"event": "restarted", "attempt": 2}, {"event": "new"}, stdout(0, b"a")),
            response(stdout(5, b"b"), FINISHED),
        )
        outputs = []
        self.assertEqual(client.tasks.run("true", on_output=outputs.append).stdout, b"ab")
        self.assertEqual([(it.attempt, it.skipped) for it in outputs], [(1, 0), (2, 0), (2, 4)])
        self.assertEqual(len({it.headers["idempotency-key"] for it in self.requests[:5]}), 1)
        path = "/v1/tasks/t1/events?stdout_offset={}&stderr_offset=0&attempt={}"
        path += "&cancel_on_disconnect=true"
        paths = [request.path for request in self.requests[5:]]
        self.assertEqual(paths, [path.format(4, 1), path.format(1, 2)])

    def test_what_may_have_happened_is_not_sent_again(self):
        for lost in (NO_ANSWER, response()):
            sandbox = self.connect(response({"sandbox": "s1"}), lost).sandboxes.get("s1")
            with self.assertRaises(hotcell.NoResponse) as caught:
                sandbox.exec("true")
            self.assertEqual((caught.exception.was_sent, len(self.requests)), (True, 2))

    def test_retries_end(self):
        client = self.connect(problem(429, "rate_limited"), retry_timeout=0.5)
        self.assert_problem(hotcell.Busy, "rate_limited", client.status)
        self.assertGreater(len(self.requests), 1)
        client = self.connect(response({"event": "accepted", "id": "t1"}), retry_timeout=0.5)
        self.assertRaisesRegex(hotcell.NoResponse, "keeps breaking", client.tasks.run, "true")

    def test_other_answers_are_raised_at_once(self):
        client = self.connect(problem(429, "busy"), problem(418, "new"), response("x", status=502))
        self.assertEqual(self.assert_problem(hotcell.Busy, "busy", client.status).retry_after, 7)
        self.assert_problem(hotcell.ApiError, "new", client.status)
        self.assertRaisesRegex(hotcell.HotcellError, "is it a Hotcell daemon", client.status)

    def test_a_homes_key_goes_only_to_its_living_daemon(self):
        home = self.directory("mkdir run; echo secret > run/key")
        client = self.enterContext(hotcell.Client(home=home, retry_timeout=0))
        with open(home / "run/lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for port in ("first", "second"):
                endpoint = {"url": self.stub(response(port))}
                (home / "run/endpoint.json").write_text(json.dumps(endpoint))
                self.assertEqual(client.status(), port)
        self.assertRaises(hotcell.NoResponse, client.status)
        self.assertEqual([it.headers["authorization"] for it in self.requests], ["Bearer secret"])

    def test_forks_and_checkpoints_which_a_container_lacks(self):
        one, forks = {"sandbox": "s1"}, {"sandboxes": [{"sandbox": "s2"}, {"sandbox": "s3"}]}
        client = self.connect(response(one), response(one), response(one), response(forks))
        sandbox = client.sandboxes.get("s1").checkpoint("c").rollback("c")
        self.assertEqual([fork.id for fork in sandbox.fork(count=2)], ["s2", "s3"])
        sent = [f"{it.command} {it.path.removeprefix('/v1/sandboxes/s1')}" for it in self.requests]
        self.assertEqual(
            sent[1:], ["PUT /checkpoints/c", "POST /checkpoints/c/rollback", "POST /fork"]
        )
        self.assertEqual(json.loads(self.requests[-1].body), {"count": 2})


unittest.main()
