import http.client
import json
import os
import subprocess
import time
import urllib.parse

from e2b import Sandbox

# The first sandbox waits for its template's snapshot, in an emulated host that others use too.
PATIENCE = 600
SERVER = r"""perl -MIO::Socket::INET -e '
    $s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8000", Listen => 1); $/ = "\r\n\r\n";
    while ($c = $s->accept) { <$c> =~ /^host: (\S+)/im; print $c "HTTP/1.0 200 OK$/$1"; close $c }'
"""


def create(template=None, **options):
    return Sandbox.create(template, **{"timeout": 1800, "request_timeout": PATIENCE, **options})


def out(sandbox, script, **options):
    return sandbox.commands.run(script, **{"timeout": PATIENCE, **options}).stdout.strip()


def eventually(check):
    deadline = time.monotonic() + PATIENCE
    while not (value := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.25)
    return value


def fetch(target, method="GET", body=None, headers=None):
    """Always from the daemon, whatever host the headers name."""
    daemon = os.environ["E2B_API_URL"]
    assert target.startswith(("/", daemon))
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(daemon).netloc, timeout=PATIENCE)
    try:
        connection.request(method, target.removeprefix(daemon), body, headers or {})
        reply = connection.getresponse()
        return reply.status, reply.read()
    finally:
        connection.close()


def as_owner(*arguments):
    env = {name: value for name, value in os.environ.items() if not name.startswith("HOTCELL_")}
    env["HOTCELL_HOME"] = os.environ["HOTCELL_OWNERS_HOME"]
    return json.loads(subprocess.check_output(["hotcell", *arguments, "--json"], env=env))
