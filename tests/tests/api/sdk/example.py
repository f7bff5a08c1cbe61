"""Runs a copy of `examples/platform`, and checks what it leaves."""

import re
import sys
import unittest

from standardwebhooks import Webhook
from support import CHECKOUT, HOME, UP, Case, allow, sh

EVENTS = ["sandbox.started", "sandbox.paused", "sandbox.resumed", "sandbox.ended"]


class Platform(Case):
    def test_a_session(self):
        allow("http://127.0.0.1:*")
        url, deliveries = self.receiver()
        secret = self.webhook(url)["secret"]
        directory = self.directory(f"cp {CHECKOUT}/examples/platform/*.py .")
        endpoint = (HOME / "run/endpoint.json").read_text()
        said = sh(
            "unset GIT_AUTHOR_NAME GIT_COMMITTER_NAME\n"
            f"{sys.executable} session.py shop --container --restart 'hotcell down && {UP} >&2'",
            directory,
        )
        self.assertNotEqual((HOME / "run/endpoint.json").read_text(), endpoint)
        steps = [
            "the tests exit with 1",
            "the typo came with: Greet",
            "upstream brought: Greets people.",
            "after the restart, the sandbox is paused",
            "the tests exit with 0",
        ]
        self.assertEqual(said.splitlines()[:5], steps)

        shop = directory / "shop"
        self.assertEqual(sh("git fsck --strict --no-dangling; git status --short", shop), "")
        merged = sh("git log --no-merges --format='%s (%an)' main^..main", shop)
        self.assertEqual(merged, "Note the fix (Agent)\nFix the greeting (Agent)\n")
        self.assertEqual(sh("git diff --name-only main^ main", shop), "CHANGES\ngreet.py\n")
        self.assertIn("Add a README", sh("git log --format=%s agent/fix-greeting", shop))
        sh(f"PYTHONPATH=$(echo vendor/*.whl) {sys.executable} -m unittest", shop)

        self.assertEqual(re.findall("webhook: (.*)", said), EVENTS)
        events = {}
        while "sandbox.ended" not in events:
            headers, body = deliveries.get(timeout=120)
            event = Webhook(secret).verify(body, headers)
            events[event["event"]] = event
        self.assertEqual(list(events), EVENTS)

        # The example has removed its sandbox, and the usage stays.
        (row,) = self.client.usage.rows(labels=event["labels"], by_work=True)
        self.assertEqual(row["work"], event["sandbox"])
        printed = re.search("usage: (.*) s running, (.*) s paused, (.*) s of CPU", said).groups()
        for name, seconds in zip(("running", "paused", "cpu"), printed, strict=True):
            self.assertGreater(float(seconds), 0, name)
            self.assertAlmostEqual(row[f"{name}_seconds"], float(seconds), places=2)


unittest.main()
