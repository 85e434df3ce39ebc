"""Runs `runnel serve` on a free loopback port and sends HTTP requests to it."""

import base64
import http.client
import io
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from support.programs import find_program, get_emulator_command, is_windows_build

Json = dict[str, Any]
T = TypeVar("T")

CHAT = "/v1/chat/completions"
TIMEOUT_SECONDS = 120.0  # sanitizer builds are slow
GREEDY: Json = {"temperature": 0, "repeat_penalty": 1.0}


def make_user_request(content: object) -> Json:
    """Returns a chat request with one user message."""
    return {"messages": [{"role": "user", "content": content}]}


def to_data_url(image_bytes: bytes) -> str:
    """Always declares image/png; the server detects the format from the content."""
    return "data:image/png;base64," + base64.b64encode(image_bytes).decode()


def make_image_part(side: int, color: int = 0, **fields: object) -> Json:
    """Returns an image_url content part with a square 1-bit PNG; `color` is 0 for black or 1 for white."""
    Image.new("1", (side, side), color).save(file := io.BytesIO(), "PNG")
    return {"type": "image_url", "image_url": {"url": to_data_url(file.getvalue()), **fields}}


def wait_until(condition: Callable[[], T | None], description: str) -> T:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.005)
    return result


def make_serve_command(model: Path | None, *flags: object, runnel: Path | None = None) -> list[str]:
    model_flags = ("-m", model) if model else ()
    arguments = (
        *get_emulator_command(),
        runnel or find_program("runnel"),
        "serve",
        *model_flags,
        "-t",
        1,
        "--port",
        0,
        *flags,
    )
    return [str(argument) for argument in arguments]


def make_clean_environment() -> dict[str, str]:
    """Returns os.environ without LLAMA_* variables and proxy settings."""
    return {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_") and not k.lower().endswith("_proxy")}


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @classmethod
    def read(cls, connection: socket.socket, method: str = "GET") -> "Response":
        with http.client.HTTPResponse(connection, method=method) as response:
            response.begin()
            return cls(response.status, response.headers, response.read().decode())

    def json(self) -> Any:
        return json.loads(self.text)

    def expect_error(self, status: int) -> Json:
        """Asserts that the HTTP status is `status`, and returns the error object."""
        assert self.status == status, self.text[:300]
        error: Json = self.json()["error"]
        assert error["code"] == status and error["message"] and error["type"]
        return error

    def parse_events(self) -> list[Any]:
        """Returns the data of each server-sent event as JSON; a final [DONE] remains a string."""
        assert self.status == 200 and self.headers["Content-Type"] == "text/event-stream", self.text[:300]
        *events, remainder = self.text.split("\n\n")
        assert remainder == "" and all(event == ":" or event.startswith("data: ") for event in events)
        return ["[DONE]" if e == "data: [DONE]" else json.loads(e[6:]) for e in events if e != ":"]

    def parse_named_events(self) -> list[Json]:
        """Returns the data of each server-sent event, and asserts that the event name equals its `type`."""
        assert self.status == 200 and self.headers["Content-Type"] == "text/event-stream", self.text[:300]
        matches = re.findall(r"event: (\S+)\ndata: (.+)\n\n", self.text)
        assert "".join(f"event: {name}\ndata: {data}\n\n" for name, data in matches) == self.text
        events = [json.loads(data) for _, data in matches]
        assert [event["type"] for event in events] == [name for name, _ in matches]
        return events


class Server:
    """A server process as a context manager. Except on Windows, exit sends SIGTERM and asserts a clean shutdown."""

    def __init__(self, model: Path | None, *flags: object, runnel: Path | None = None) -> None:
        self._command = make_serve_command(model, *flags, runnel=runnel)

    def __enter__(self) -> "Server":
        self._log_directory = tempfile.TemporaryDirectory()
        self._log_path = Path(self._log_directory.name, "log")
        with self._log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=make_clean_environment()
            )
        try:
            address = wait_until(self._find_address, "the server to listen")
        except BaseException:
            self._close()
            raise
        self.url, self.host, self.port = address[1], address[2].strip("[]"), int(address[3])
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        try:
            if exception_type is not None:
                print(self.read_log()[-8000:])
            elif not is_windows_build():
                self.process.send_signal(signal.SIGTERM)
                status = self.process.wait(TIMEOUT_SECONDS)
                assert status == 0 and not re.search("Sanitizer|runtime error:", self.read_log()), self.read_log()[
                    -8000:
                ]
        finally:
            self._close()

    def _close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._log_directory.cleanup()

    def _find_address(self) -> re.Match[str] | None:
        assert self.process.poll() is None, self.read_log()
        return re.search(r"listening on (http://(\S+):(\d+))\n", self.read_log())

    def read_log(self) -> str:
        return self._log_path.read_text("utf-8", errors="replace")

    def connect(self, data: bytes = b"") -> socket.socket:
        connection = socket.create_connection((self.host, self.port), timeout=TIMEOUT_SECONDS)
        connection.sendall(data)
        return connection

    def start_request(
        self, path: str, body: object = None, headers: Mapping[str, object] | None = None, method: str = ""
    ) -> socket.socket:
        """Sends a request (by default POST with a body, else GET) and returns the socket with the response unread."""
        data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        fields = {"Host": f"localhost:{self.port}", "Content-Length": len(data), **(headers or {})}
        lines = [f"{method or ('GET' if body is None else 'POST')} {path} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in fields.items() if value is not None]
        return self.connect("\r\n".join([*lines, "", ""]).encode() + data)

    def send(
        self, path: str, body: object = None, headers: Mapping[str, object] | None = None, method: str = ""
    ) -> Response:
        with self.start_request(path, body, headers, method) as connection:
            return Response.read(connection, method)

    def post(self, path: str, body: Json) -> Any:
        response = self.send(path, body)
        assert response.status == 200, response.text[:300]
        return response.json()

    def chat(self, request: Json, **fields: object) -> Any:
        """Posts a chat completion; sampling is greedy and without penalties unless the request overrides it."""
        return self.post(CHAT, GREEDY | request | fields)

    def stream_chat(self, request: Json, **fields: object) -> list[Any]:
        *chunks, done = self.send(CHAT, GREEDY | request | fields | {"stream": True}).parse_events()
        assert done == "[DONE]"
        return chunks

    def get_metrics(self) -> dict[str, float]:
        samples = (line.rsplit(" ", 1) for line in self.send("/metrics").text.splitlines() if line[0] != "#")
        return {name: float(value) for name, value in samples}

    def wait_for_load(self, running: int, waiting: int = 0) -> None:
        def has_load() -> bool:
            metrics = self.get_metrics()
            return (metrics["vllm:num_requests_running"], metrics["vllm:num_requests_waiting"]) == (running, waiting)

        wait_until(has_load, f"{running} running and {waiting} waiting requests")

    def limit_memory(self, extra_mib: int) -> None:
        """Limits private writable memory to current usage plus `extra_mib`.

        Unlike RLIMIT_AS, RLIMIT_DATA does not count address ranges that malloc only reserves.
        """
        import resource  # not available on Windows

        status = Path(f"/proc/{self.process.pid}/status").read_text()
        limit_bytes = (int(status.split("VmData:")[1].split()[0]) << 10) + (extra_mib << 20)
        resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (limit_bytes, limit_bytes))

    def get_resident_mib(self, peak: bool = False) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:" if peak else "VmRSS:")[1].split()[0]) / 1024


def extract_choices(response: Json | list[Json]) -> list[Json]:
    """Returns each choice of a chat response, in the same form for a non-streaming response and a list of chunks."""
    choices: dict[int, Json] = {}
    for choice in (c for chunk in (response if isinstance(response, list) else [response]) for c in chunk["choices"]):
        merged = choices.setdefault(choice["index"], {"content": "", "reasoning": "", "calls": [], "logprobs": []})
        message = choice["delta" if isinstance(response, list) else "message"]
        merged["content"] += message.get("content") or ""
        merged["reasoning"] += message.get("reasoning_content", "")
        for call in message.get("tool_calls", []):
            name, previous_arguments = (call["function"]["name"], "") if "id" in call else merged["calls"].pop()
            merged["calls"].append((name, previous_arguments + call["function"]["arguments"]))
        merged["logprobs"] += (choice["logprobs"] or {"content": []})["content"]
        merged["finish"] = choice["finish_reason"]
    return [choices[index] for index in range(len(choices))]
