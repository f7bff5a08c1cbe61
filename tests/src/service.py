"""The tests' service. It answers with what it knows, in JSON. Its argument is its version."""

import http.server
import itertools
import json
import os
import socket
import sys
import time
import urllib.parse

visits = itertools.count(1)
instance = os.urandom(8).hex()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query))
        if self.headers["upgrade"]:
            return self.echo()
        if "exit" in query:
            os._exit(int(query["exit"]))
        if "endless" in query:
            self.send_response(200)
            self.end_headers()
            while True:
                self.wfile.write(bytes(65536))
        time.sleep(float(query.get("sleep", 0)))
        with open("/tmp/notes", "a+") as notes:
            notes.write(query.get("note", ""))
            notes.seek(0)
            noted = notes.read()
        answer = {
            "version": sys.argv[1],
            "instance": instance,
            "visit": next(visits),
            "target": self.path,
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "body": self.rfile.read(int(self.headers["content-length"] or 0)).decode(),
            "notes": noted,
            "env": dict(os.environ),
        }
        body = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Set-Cookie", "a=b; Domain=localhost")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def echo(self):
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "upgrade")
        self.end_headers()
        self.wfile.flush()
        while data := self.connection.recv(4096):
            self.connection.sendall(data)
        self.close_connection = True

    def log_message(self, *_):
        print("served", self.path, file=sys.stderr, flush=True)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN


print("starting", sys.argv[1], flush=True)
Server(("127.0.0.1", 8000), Handler).serve_forever()
