"""The platform's endpoint for webhooks."""

from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from queue import Queue
from threading import Thread

import hotcell
from hotcell.models import TenantEvent


@contextmanager
def receive_events(client: hotcell.Client) -> Iterator[Queue[TenantEvent]]:
    """Registers a webhook on loopback, and queues each event whose signature is right."""
    events: Queue[TenantEvent] = Queue()
    seen: set[str] = set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            try:
                event = hotcell.verify_webhook(webhook["secret"], self.headers, body)
            except hotcell.InvalidSignature:
                return self.send_error(400)
            # An event may be delivered more than once.
            if event["id"] not in seen:
                seen.add(event["id"])
                events.put(event)
            self.send_response(204)
            self.end_headers()

        def log_message(self, format: str, *args: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        webhook = client.webhooks.create(f"http://127.0.0.1:{server.server_port}/")
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield events
        finally:
            server.shutdown()
            client.webhooks.remove(webhook["webhook"])
