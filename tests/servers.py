"""Real servers, on loopback."""

import socket
from contextlib import contextmanager, suppress

import httpx

from tests.support import Launched, until


@contextmanager
def serving(command, folder, env=None, timeout=120):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Launched([*command, "--host", "127.0.0.1", "--port", port], folder, env)

    def ready():
        assert server.process.poll() is None, server.logs[1].read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    try:
        until(ready, timeout, "the server")
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
