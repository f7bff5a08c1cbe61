"""A service that is slow to start. It answers with a random number, and counts its requests."""

import http.server
import itertools
import random
import time

visits = itertools.count(1)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # Sends the headers and the body in one packet.

    def do_GET(self) -> None:
        body = f"hello, {random.getrandbits(64):016x}, visit {next(visits)}\n".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    print("loading the model", flush=True)
    time.sleep(3)
    http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()


if __name__ == "__main__":
    main()
