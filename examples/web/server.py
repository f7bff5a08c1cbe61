"""A service that is slow to start, and says which clone it is in."""

import http.server
import os
import random
import signal
import time


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = f"hello, {random.getrandbits(64):016x}\n".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    time.sleep(3)  # In place of loading a model.
    # Clones share this generator's state, so the template's on_claim renews it.
    signal.signal(signal.SIGHUP, lambda *_: random.seed())
    with open("/tmp/server.pid", "w") as file:
        file.write(f"{os.getpid()}\n")
    http.server.HTTPServer(("127.0.0.1", 8000), Handler).serve_forever(poll_interval=0.5)


if __name__ == "__main__":
    main()
