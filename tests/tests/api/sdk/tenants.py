"""What outlasts one piece of work: volumes, caches, usage, events and webhooks."""

import csv
import json
import threading
import unittest
from contextlib import closing
from datetime import UTC, datetime, timedelta

from standardwebhooks import Webhook
from support import UP, Case, allow, eventually, sh

import hotcell

SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"


class Storage(Case):
    def test_a_volume_keeps_data_from_one_sandbox_to_the_next(self):
        volumes = self.client.volumes
        volumes.create("notes", self.client.upload(self.directory("echo one > a")))
        mounted = {"volumes": [{"name": "notes", "path": "/data"}]}
        writer = self.sandbox(sandbox=mounted)
        writer.exec("echo two >> /data/a").check()
        writer.stop()
        with self.client.sandboxes.create(sandbox=mounted) as reader:
            self.assertEqual(reader.files.read("/data/a"), b"one\ntwo\n")
        self.assertEqual([volume["name"] for volume in volumes.list()], ["notes"])
        volumes.remove(volumes.get("notes")["name"])
        self.assertRaises(hotcell.NotFound, volumes.get, "notes")

    def test_a_sandbox_publishes_its_cache(self):
        cached = {"project": "p", "caches": ["/home/user/.cache/x"]}
        sandbox = self.sandbox(sandbox=cached)
        sandbox.exec("echo warm > ~/.cache/x/a").check()
        self.assertEqual([cache["published"] for cache in sandbox.publish_caches()], [True])
        task = self.client.tasks.run("cat ~/.cache/x/a", sandbox=cached)
        self.assertEqual(task.stdout, b"warm\n")


class Usage(Case):
    def test_it_is_summed_by_label_work_and_time(self):
        usage, billed = self.client.usage, {"billed": "yes"}
        tasks = [self.client.tasks.run("true", labels=billed | {"team": it}) for it in "aab"]
        rows = usage.rows(labels=billed, by_label=["team"])
        self.assertEqual({row["labels"]["team"]: row["tasks"] for row in rows}, {"a": 2, "b": 1})
        now, day = datetime.now(UTC).replace(minute=0, second=0, microsecond=0), timedelta(days=1)
        table = usage.csv(labels=billed, by_work=True, start=now - day, end=now + day, period="day")
        work = {row["work"] for row in csv.DictReader(table.splitlines())}
        self.assertEqual(work, {task.id for task in tasks})
        self.assertEqual({task.id for task in self.client.tasks.list(labels=billed)}, work)
        self.assertEqual(usage.rows(start=now + day) + usage.rows(end="2000-01"), [])
        self.assertRaises(hotcell.InvalidRequest, usage.rows, start=now + timedelta(minutes=1))


class Events(Case):
    def test_a_stream_goes_on_across_a_restart(self):
        self.client.tasks.run("true")
        cursor = self.client.events.now()
        with closing(self.client.events.follow(cursor)) as stream:
            first = self.client.tasks.run("true")
            events = [next(stream), next(stream)]
            sh(f"hotcell down; {UP}")
            second = self.client.tasks.run("true")
            events += [next(stream), next(stream)]
        kinds = ("task.started", "task.finished")
        expected = [(task.id, kind) for task in (first, second) for kind in kinds]
        self.assertEqual([(event["task"], event["event"]) for event in events], expected)
        self.assertEqual(self.client.events.page(cursor, limit=3)["events"], events[:3])

    def test_a_webhook_that_was_dead_gets_the_kinds_that_it_asks_for(self):
        webhooks, alive = self.client.webhooks, threading.Event()
        url, deliveries = self.receiver(lambda: 204 if alive.is_set() else 503)
        self.assert_problem(hotcell.Forbidden, "forbidden", webhooks.create, url)
        allow(url)
        webhook = self.webhook(url, events=["task.finished"])
        self.assertEqual([it["webhook"] for it in webhooks.list()], [webhook["webhook"]])
        task = self.client.tasks.run("exit 3")
        self.assertIn("503", eventually(lambda: webhooks.get(webhook["webhook"])["error"]))
        alive.set()
        event = hotcell.verify_webhook(webhook["secret"], *deliveries.get(timeout=120))
        self.assertEqual((event["task"], event["exit_code"]), (task.id, 3))
        self.assertEqual(event["usage"], task.record["usage"])


class Signatures(unittest.TestCase):
    def headers(self, body, age=0):
        at = datetime.now(UTC) - timedelta(seconds=age)
        signature = Webhook(SECRET).sign("id", at, body.decode())
        return {
            "Webhook-Id": "id",
            "Webhook-Timestamp": str(int(at.timestamp())),
            "Webhook-Signature": f"v1,b2xk {signature}",
        }

    def test_only_a_fresh_and_unchanged_delivery_passes(self):
        body = b'{"event": "denied"}'
        good = self.headers(body)
        self.assertEqual(hotcell.verify_webhook(SECRET, good, body), json.loads(body))
        for arguments in [
            (SECRET, good, body + b" "),
            ("whsec_b3RoZXI=", good, body),
            (SECRET, good | {"Webhook-Id": "other"}, body),
            (SECRET, good | {"Webhook-Timestamp": "soon"}, body),
            (SECRET, good | {"Webhook-Signature": "é"}, body),
            (SECRET, {}, body),
            (SECRET, self.headers(body, age=400), body),
            (SECRET, self.headers(body, age=-400), body),
        ]:
            with self.subTest(arguments), self.assertRaises(hotcell.InvalidSignature):
                hotcell.verify_webhook(*arguments)


unittest.main()
