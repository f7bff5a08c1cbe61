"""Answers with a token from each generator of Python, Node.js and OpenSSL.

All have been used before the snapshot, so each has state that its clones would share.
"""

import ctypes
import http.server
import json
import random
import signal
import ssl
import subprocess
import sys
import tempfile

NODE = """
const crypto = require("crypto");
process.stdin.on("data", () => console.log(JSON.stringify({
  "Math.random": String(Math.random()),
  "crypto.randomBytes": crypto.randomBytes(8).toString("hex"),
  "crypto.randomUUID": crypto.randomUUID(),
  "crypto.randomInt": String(crypto.randomInt(2 ** 47)),
})));
"""


def without_hook():
    """Stands for any program that uses OpenSSL. It also has a generator that nothing reseeds."""
    signal.signal(signal.SIGURG, signal.SIG_DFL)
    libcrypto, token = ctypes.CDLL("libcrypto.so.3"), ctypes.create_string_buffer(8)
    for _ in sys.stdin:
        libcrypto.RAND_bytes(token, 8)
        print(json.dumps({"RAND_bytes": token.raw.hex(), "control": str(random.random())}))
        sys.stdout.flush()


def tokens():
    with tempfile.NamedTemporaryFile() as file:
        own = {"random": str(random.random()), "ssl": ssl.RAND_bytes(8).hex(), "file": file.name}
    for child in children:
        print(file=child.stdin, flush=True)
        own |= json.loads(child.stdout.readline())
    return own


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps(tokens()).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


if sys.argv[1:]:
    without_hook()
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
programs = [["node", "-e", NODE], [sys.executable, __file__, "without-hook"]]
children = [subprocess.Popen(argv, **pipes) for argv in programs]
tokens()
print("before the snapshot", flush=True)
http.server.HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
