"""A small HTTP server whose clients cannot use up the descriptors or threads of a run."""

import socket
import threading
from contextlib import suppress
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

MOST_CONNECTIONS = 16


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: Any) -> None:
        pass


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads, request_queue_size = True, 128

    def __init__(self, host: str, port: int) -> None:
        self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[
            0
        ]
        self._clients: dict[Any, None] = {}  # the oldest first
        super().__init__(address[:2], _Handler)  # type: ignore[arg-type]

    def process_request(self, request: Any, address: Any) -> None:
        for oldest in list(self._clients)[: 1 - MOST_CONNECTIONS]:  # so idle ones keep no one out
            self._clients.pop(oldest, None)
            with suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self._clients[request] = None
        super().process_request(request, address)

    def close_request(self, request: Any) -> None:
        self._clients.pop(request, None)
        request.close()

    def handle_error(self, *_: Any) -> None:
        pass  # a client's own trouble


def serve_http(host: str, port: int, app: Any) -> WSGIServer:
    server = _Server(host, port)
    server.set_app(app)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
