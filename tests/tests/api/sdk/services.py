"""Services, from their deploy to their removal."""

import unittest
from base64 import b64decode

import httpx
from support import HOME, Case, eventually

import hotcell


def serving(text):
    return ["sh", "-c", f"cd /tmp; echo {text} > index.html; exec python3 -m http.server"]


class Services(Case):
    def test_a_service_is_deployed_rolled_back_and_removed(self):
        services = self.client.services
        service = services.deploy("site", "base", command=serving("one"), port=8000)
        visitor = httpx.Client(
            transport=httpx.HTTPTransport(uds=str(HOME / "run/api.sock")),
            base_url=f"http://{service['host']}",
            headers={"Hotcell-Token": service["token"]},
            timeout=None,
        )
        self.addCleanup(visitor.close)
        services.deploy("site", "base", command=serving("two"), port=8000, scaling={"pool": 0})
        self.assertEqual(visitor.get("/").text, "two\n")
        with self.assertRaisesRegex(hotcell.BuildFailed, "exited with 1"):
            services.deploy("site", "base", command=["false"], port=8000)
        self.assertEqual(services.rollback("site")["revisions"][0]["copy_of"], 1)

        cursor = services.logs("site")["cursor"]
        self.assertEqual(visitor.get("/?marked").text, "one\n")

        def news():
            runs = services.logs("site", cursor=cursor)["runs"]
            return b"".join(b64decode(run["stderr_base64"]) for run in runs)

        self.assertIn(b"GET /?marked", eventually(news))
        self.assertEqual([it["name"] for it in services.list()], ["site"])
        services.remove("site")
        self.assertRaises(hotcell.NotFound, services.get, "site")


unittest.main()
