"""An HTTP server on loopback that records its requests, and throttles, refuses or drops them when told to."""

import threading
import time
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    path: str  # with its query
    headers: Mapping
    body: bytes


class Answer(NamedTuple):
    status: int
    body: bytes = b""
    headers: Mapping = {}


class Exchange(NamedTuple):
    method: str
    path: str
    fault: int | str | None
    bytes_sent: int


class FaultyServer(ThreadingHTTPServer):
    """A subclass has `answer(request)` and `error(status)`.

    `fault(request)` chooses what happens to each request: None, a status to fail it with, "drop" to hang up before
    it takes effect, or "cut" to let it take effect and hang up halfway through the answer.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.heal()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def heal(self):
        self.fault = lambda request: None

    def throttle(self, seconds, starting_with=lambda request: True):
        """Answer every request with 503 for `seconds`, counted from the first one that `starting_with` accepts."""
        started = []

        def fault(request):
            if not started and starting_with(request):
                started.append(time.monotonic())
            return 503 if started and time.monotonic() - started[0] < seconds else None

        self.fault = fault

    def faults_played(self):
        return [exchange for exchange in self.requests if exchange.fault]

    def handle_error(self, *_):
        """A client that was killed is no news."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        length = int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, self.headers, self.rfile.read(length))
        if len(request.body) < length:
            self.close_connection = True
            return
        fault = self.server.fault(request)
        if isinstance(fault, int):
            answer = self.server.error(fault)
        else:
            answer = Answer(0) if fault == "drop" else self.server.answer(request)
        body = b"" if request.method == "HEAD" else answer.body
        self.server.requests.append(Exchange(request.method, request.path, fault, len(body)))
        if fault in ("drop", "cut"):
            self.close_connection = True
            if not body:
                return
        self.send_response_only(answer.status)
        for name, value in {"Content-Length": len(answer.body), **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass
