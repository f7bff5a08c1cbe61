"""Keys, tenants, quotas and what is not supported."""

import json
import os
import unittest

import e2b
from common import as_owner, create, fetch
from e2b import Sandbox

ROUTES = """
GET /sandboxes, POST /sandboxes, GET /v2/sandboxes, POST /v2/sandboxes, GET /snapshots,
DELETE /templates/x, GET /sandboxes/ID, DELETE /sandboxes/ID, POST /sandboxes/ID/connect,
POST /v2/sandboxes/ID/connect, POST /sandboxes/ID/timeout, POST /sandboxes/ID/pause,
POST /sandboxes/ID/fork, GET /sandboxes/ID/metrics, PUT /sandboxes/ID/network,
POST /sandboxes/ID/snapshots
"""


def setUpModule():
    global sandbox
    sandbox = create(network={"allow_public_traffic": False})
    unittest.addModuleCleanup(sandbox.kill)


def new_key(tenant, scope="run"):
    return as_owner("key", "create", "--tenant", tenant, "--scope", scope)


class Refusals(unittest.TestCase):
    def test_each_route_needs_a_key_of_the_tenant_with_its_scope(self):
        keys = {"wrong": "e2b_00", "reader": new_key("refused", "read")["key"]}
        keys["stranger"] = new_key("stranger")["key"]
        for method, path in (route.split() for route in ROUTES.split(",")):
            expected = {"wrong": 401, "reader": 200 if method == "GET" else 403}
            if "ID" in path:
                expected["stranger"] = 404
            for who, status in expected.items():
                target, headers = path.replace("ID", sandbox.sandbox_id), {"X-API-KEY": keys[who]}
                got, body = fetch(target, method, None if method == "GET" else "{}", headers)
                self.assertEqual(got, status, (who, method, path, body))
                self.assertTrue(status == 200 or json.loads(body)["code"] == status)
        self.assertEqual(Sandbox.list(api_key=keys["stranger"]).next_items(), [])
        self.assertRaises(e2b.AuthenticationException, create, api_key=keys["wrong"])

    def test_an_access_token_is_for_one_sandbox_and_ends_with_its_key(self):
        key = new_key("refused")
        other = Sandbox.connect(sandbox.sandbox_id, api_key=key["key"])
        headers, url = other.connection_config.sandbox_headers, other.download_url("/etc/hostname")
        self.assertEqual((fetch("/health", headers=headers)[0], fetch(url)[0]), (204, 200))
        for wrong in [{"E2b-Sandbox-Id": "s0"}, {"X-Access-Token": os.environ["E2B_API_KEY"]}]:
            self.assertEqual(fetch("/health", headers={**headers, **wrong})[0], 401)
        as_owner("key", "revoke", key["id"])
        self.assertRaises(e2b.AuthenticationException, other.commands.run, "true")
        self.assertEqual((fetch(url)[0], sandbox.is_running()), (401, True))

    def test_private_ports_need_their_token(self):
        host, name = {"Host": sandbox.get_host(80)}, "e2b-traffic-access-token"
        tokens = [{}, {name: "0"}, {name: sandbox.traffic_access_token}]
        self.assertEqual([fetch("/", headers=host | it)[0] for it in tokens], [403, 403, 502])

    def test_nothing_is_dropped_or_passed_on_in_silence(self):
        key, route = {"X-API-KEY": os.environ["E2B_API_KEY"]}, f"/sandboxes/{sandbox.sandbox_id}"
        status, body = fetch(f"{route}/network", "PUT", '{"allowPublicTraffic": false}', key)
        self.assertEqual((status, b"allowPublicTraffic" in body), (400, True))
        self.assertEqual(fetch("/envs", headers={"Host": sandbox.get_host(49983)})[0], 501)
        self.assertEqual(fetch(sandbox.upload_url("file"), "OPTIONS")[0], 204)
        with self.assertRaisesRegex(e2b.SandboxException, "snapshot's id"):
            sandbox.create_snapshot(name="n0123456789abcdef")

    def test_a_quota_is_a_rate_limit(self):
        as_owner("tenant", "set", "refused", "--sandboxes", "1")
        self.assertRaisesRegex(
            e2b.RateLimitException, "quota.*maximum number of concurrent", create
        )

    def test_network_rules_are_told_back(self):
        sandbox.update_network({"deny_out": [e2b.ALL_TRAFFIC]})
        network = {"deny_out": [e2b.ALL_TRAFFIC], "allow_public_traffic": False}
        self.assertEqual(sandbox.get_info().network, network)

    def test_what_cannot_be_done_is_named(self):
        headers = {"a.test": [{"transform": {"headers": {"A": "b"}}}]}
        for words, call in [
            ("support mcp", lambda: create("base", mcp={"git": {}})),
            ("404.*volume", lambda: create(volume_mounts={"/data": "data"})),
            ("support pausedRetention", lambda: create(lifecycle={"paused_retention": 3600})),
            ("support network.dnsServers", lambda: create(network={"dns_servers": ["192.0.2.1"]})),
            (
                "support network.egressProxy",
                lambda: sandbox.update_network({"egress_proxy": {"address": "a.test:1"}}),
            ),
            ("a.test had none", lambda: sandbox.update_network({"rules": headers})),
            ("403.*ceiling", lambda: create(network={"allow_out": ["a.test"]})),
            ("400.*max_lifetime", lambda: sandbox.set_timeout(10**9)),
            ("400.*hotcell upload", lambda: create(metadata={"hotcell.repository": "."})),
            ("support PUT .*/paused-retention", lambda: sandbox.set_paused_retention(3600)),
            (
                "403.*scope admin",
                lambda: e2b.Template.build(e2b.Template().from_base_image(), "mine"),
            ),
        ]:
            self.assertRaisesRegex(Exception, words, call)


unittest.main(verbosity=2)
