"""A scripted HTTP server on loopback, in threads, so that it serves tests on either loop."""

import contextlib
import json
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CUT = object()  # in a list of chunks: drop the connection
HANG = object()  # in a list of chunks: say nothing until the client leaves


@dataclass
class Answer:
    """`body` is JSON data, bytes, or a tuple of chunks. A chunk that is a function is called."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "application/json"})


@dataclass
class Seen:
    path: str
    headers: dict
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)


def sse(*events):
    chunks = tuple(
        f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n".encode()
        if isinstance(e, str | dict)
        else e
        for e in events
    )
    return Answer(chunks, headers={"content-type": "text/event-stream"})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *args):
        pass

    def do_CONNECT(self):
        """Act as a proxy, but only to the one server that the test has named."""
        self.server.requests.append(Seen(self.path, self._headers(), b""))
        self.close_connection = True
        if self.server.tunnel_to is None:
            return self.send_error(407)
        with socket.create_connection(self.server.tunnel_to.server_address) as far:
            self.send_response(200)
            self.end_headers()
            back = threading.Thread(target=_pump, args=(far, self.connection))
            back.start()
            _pump(self.connection, far)
            return back.join()

    def _headers(self):
        return {name.lower(): value for name, value in self.headers.items()}

    def do_POST(self):
        seen = Seen(
            self.path, self._headers(), self.rfile.read(int(self.headers["content-length"]))
        )
        answer = self.server.next_answer(seen)
        if answer is CUT or answer is HANG:
            return self._stop(answer)
        self.send_response_only(answer.status)
        for name, value in answer.headers.items():
            self.send_header(name, value)
        if not isinstance(answer.body, tuple):
            data = (
                answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
            )
            self.send_header("content-length", str(len(data)))
            self.end_headers()
            return self.wfile.write(data)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for chunk in answer.body:
            if chunk is CUT or chunk is HANG:
                return self._stop(chunk)
            if callable(chunk):
                chunk()
            else:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        return self.wfile.write(b"0\r\n\r\n")

    def _stop(self, how):
        self.close_connection = True
        if how is HANG:
            self.server.hanging.set()
            self.rfile.read(1)


def _pump(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


class Server(ThreadingHTTPServer):
    """Gives its answers in order, and then the last one again."""

    daemon_threads = False
    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tls = tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"
        self.requests = []
        self.answers = []
        self.tunnel_to = None
        self.hanging = threading.Event()
        self.connections = 0
        self._open = set()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self.serve_forever, args=(0.005,))

    def answer(self, *answers):
        self.answers = [Answer(a) if isinstance(a, dict) else a for a in answers]

    def next_answer(self, seen):
        with self._changed:
            self.requests.append(seen)
            answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        return answer(seen) if callable(answer) else answer

    @property
    def sent(self):
        """The body of the latest request."""
        return self.requests[-1].json

    def get_request(self):
        connection, address = super().get_request()
        if self.tls:
            connection = self.tls.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        with self._changed:
            self.connections += 1
            self._open.add(connection)
        return connection, address

    def shutdown_request(self, request):
        super().shutdown_request(request)
        with self._changed:
            self._open.discard(request)
            self._changed.notify_all()

    def wait_until_open(self, count):
        """Block until just so many connections are open, and say whether that happened."""
        with self._changed:
            return self._changed.wait_for(lambda: len(self._open) == count, 20)

    def drop_connections(self):
        with self._changed:
            for connection in self._open:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self._thread.join()
        self.drop_connections()
        self.server_close()
