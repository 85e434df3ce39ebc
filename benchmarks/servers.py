"""Adapts the tests' server launcher to benchmarks, and compares two servers in alternating runs."""

import http.client
import re
import shlex
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.server import Json as Json
from support.server import Server

NO_SPECULATION_FLAGS = ("--spec-type", "none")


class BenchmarkServer(Server):
    """Runs any `command` that accepts llama-server's flags. Requests have no timeout, and `__exit__` sends SIGKILL."""

    def __init__(self, command: str, *flags: object, context_length: int = 8192) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.host, self.port = probe.getsockname()
        self._command = [*shlex.split(command), *map(str, (*flags, "-c", context_length, "--port", self.port))]

    def __enter__(self) -> "BenchmarkServer":
        super().__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _find_address(self) -> re.Match[str] | None:
        """Polls /health, because the log format differs between servers."""
        assert self.process.poll() is None, self.read_log()
        with suppress(OSError):
            if self.send("/health").status == 200:
                return re.match(r"(http://(.+):(\d+))", f"http://{self.host}:{self.port}")
        time.sleep(0.05)
        return None

    def connect(self, data: bytes = b"") -> socket.socket:
        connection = super().connect(data)
        connection.settimeout(None)
        return connection

    @contextmanager
    def open_stream(self, route: str, body: Json) -> Iterator[http.client.HTTPResponse]:
        with self.start_request(route, body) as connection, http.client.HTTPResponse(connection) as response:
            response.begin()
            assert response.status == 200, response.read(300)
            yield response


def compare_servers(
    label: str,
    measure: Callable[[BenchmarkServer, int], float],
    first: BenchmarkServer,
    second: BenchmarkServer,
    pair_count: int,
) -> None:
    results = [(measure(first, i), measure(second, i)) for i in range(pair_count)]
    a, b = (statistics.median(values) for values in zip(*results, strict=True))
    print(f"{label}: {a:.3f} vs. {b:.3f}, ratio {statistics.median(x / y for x, y in results):.2f}", flush=True)
