"""What the SDK's tests share. HOTCELL_HOME has a daemon with containers that is theirs alone."""

import os
import queue
import socket
import subprocess
import tempfile
import threading
import time
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import hotcell

CHECKOUT = Path(__file__).resolve().parents[4]
HOME = Path(os.environ["HOTCELL_HOME"])
CONTAINER = {"profile": "container", "trust": "internal"}
UP = "hotcell up --profiles container"

assert not Path(hotcell.__file__).is_relative_to(CHECKOUT), "the wheel must be installed"
os.environ |= {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "XDG_CACHE_HOME": str(HOME / "client"),
    "XDG_CONFIG_HOME": str(HOME / "client"),
}
for role in ("AUTHOR", "COMMITTER"):
    os.environ |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.invalid"}


def sh(script, directory=None, input=b""):
    done = subprocess.run(["sh", "-ec", script], cwd=directory, input=input, capture_output=True)
    assert done.returncode == 0, f"{script}\n{done.stdout.decode()}{done.stderr.decode()}"
    return done.stdout.decode()


def eventually(check):
    deadline = time.monotonic() + 120
    while not (value := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def allow(url):
    """Adds this address to the tenant's ceiling."""
    sh(f"hotcell tenant set default --allow '{urlsplit(url).netloc}'")


def reconfigure(section):
    with open(HOME / "config.toml", "a") as config:
        config.write(f"\n{section}\n")
    sh(f"hotcell down; {UP}")


def listen_with_tls():
    """Restarts the daemon on TCP too. Returns the variables of a client with a new key."""
    port = free_port()
    sh(
        "openssl req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
        "-subj /CN=test -keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1",
        HOME,
    )
    tls = "tls = { certificate = 'cert.pem', private_key = 'key.pem' }"
    reconfigure(f"[server]\nlisten = '127.0.0.1:{port}'\n{tls}")
    key = sh("hotcell key create --tenant default --trust internal").strip()
    url, ca = f"https://127.0.0.1:{port}", str(HOME / "cert.pem")
    return {"HOTCELL_URL": url, "HOTCELL_KEY": key, "HOTCELL_CA": ca}


class Case(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        self.client = self.enterContext(hotcell.Client(defaults=CONTAINER))

    def directory(self, script=""):
        path = Path(self.enterContext(tempfile.TemporaryDirectory()))
        sh(script, path)
        return path

    def repository(self, script=""):
        """Its first commit has the file `a`."""
        return self.directory(
            f"git init -qb main; echo old > a; git add a; git commit -qm first\n{script}"
        )

    def sandbox(self, source=None, **request):
        return self.enterContext(self.client.sandboxes.create(source, **request))

    def assert_problem(self, kind, code, function, *arguments, **options):
        with self.assertRaises(kind) as caught:
            function(*arguments, **options)
        self.assertEqual(caught.exception.code, code)
        return caught.exception

    def serve(self, answer):
        """Serves on loopback. `answer` gets each request, and returns the bytes of the response."""

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
                self.wfile.write(answer(self))

            def do_CONNECT(self):
                """As a proxy, it is itself the far end of every tunnel."""
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                self.handle_one_request()

            do_GET = do_POST = do_PUT = respond

        server = self.enterContext(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        self.addCleanup(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    def receiver(self, status=lambda: 204):
        """Returns a URL, and a queue of the headers and bodies that it has accepted."""
        deliveries = queue.Queue()

        def answer(request):
            if (code := status()) < 300:
                deliveries.put((dict(request.headers), request.body))
            return f"HTTP/1.0 {code} X\r\n\r\n".encode()

        return self.serve(answer), deliveries

    def webhook(self, url, **options):
        webhook = self.client.webhooks.create(url, **options)
        self.addCleanup(self.client.webhooks.remove, webhook["webhook"])
        return webhook
