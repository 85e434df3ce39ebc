"""A mock Hugging Face Hub on loopback, and an environment that directs a program to it."""

import hashlib
import json
import os
import re
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

TreeEntry = dict[str, Any]
HubResponse = tuple[int, bytes, dict[str, str]]  # status, body, headers


def is_lfs_file(path: str) -> bool:
    return path.endswith((".gguf", ".safetensors"))


def compute_git_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def compute_content_hash(path: str, content: bytes) -> str:
    return hashlib.sha256(content).hexdigest() if is_lfs_file(path) else compute_git_hash(content)


@dataclass
class Download:
    path: str
    range: str | None


@dataclass
class MockHub:
    """Hub state and fault injection. Like the real Hub, it redirects LFS files to a second server, `storage`."""

    url: str = ""
    storage: str = ""
    repositories: dict[str, dict[str, bytes]] = field(default_factory=dict)
    token: str | None = None
    page_size: int = 1000
    supports_range: bool = True
    listing_status: int = 200
    edit_entry: Callable[[TreeEntry], object] = lambda entry: None
    # Transforms a download's body. If the result is shorter, Content-Length keeps the original length.
    edit_body: Callable[[bytes], bytes] = lambda body: body
    # Called with the role ("hub" or "storage") and path of each request. May return a response that overrides the
    # default; status 0 closes the connection.
    intercept: Callable[[str, str], HubResponse | None] = lambda role, path: None
    expired_token: str | None = None  # rejected even for a public repository
    downloads: list[Download] = field(default_factory=list)
    authorizations: list[tuple[str, str | None]] = field(default_factory=list)  # ("hub" or "storage", header)

    def compute_commit_hash(self, repository: str) -> str:
        return hashlib.sha1(repr(self.repositories[repository]).encode()).hexdigest()

    def list_entries(self, repository: str) -> list[TreeEntry]:
        entries: list[TreeEntry] = [{"type": "directory", "path": "docs", "size": 0, "oid": compute_git_hash(b"")}]
        for path, content in self.repositories[repository].items():
            entry: TreeEntry = {"type": "file", "path": path, "size": len(content), "oid": compute_git_hash(content)}
            if is_lfs_file(path):
                entry["oid"] = compute_git_hash(b"pointer")
                entry["lfs"] = {"oid": compute_content_hash(path, content), "size": len(content), "pointerSize": 7}
            self.edit_entry(entry)
            entries.append(entry)
        return entries

    def make_environment(self, home: Path, **overrides: str) -> dict[str, str]:
        """Returns os.environ without Hugging Face, llama.cpp and proxy settings, plus this Hub's and `overrides`."""
        excluded = re.compile("HF_|HUGGING|LLAMA_|MODEL_ENDPOINT|TRANSFORMERS_|XDG_CACHE|.*_PROXY|.*_CA_BUNDLE", re.I)
        inherited = {name: value for name, value in os.environ.items() if not excluded.match(name)}
        return inherited | {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"} | overrides


class _Handler(BaseHTTPRequestHandler):
    hub: MockHub
    role: str

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def respond(self, status: int, body: bytes = b"", headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(body))} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def do_GET(self) -> None:
        hub, path = self.hub, unquote(urlsplit(self.path).path)
        authorization = self.headers["Authorization"]
        hub.authorizations.append((self.role, authorization))
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/\w+/?(.*)", path)
        is_unauthorized = self.role == "hub" and hub.token and authorization != f"Bearer {hub.token}"
        if response := hub.intercept(self.role, path):
            if response[0]:
                self.respond(*response)
        elif hub.expired_token and authorization == f"Bearer {hub.expired_token}":
            self.respond(401, b'{"error": "Invalid credentials in Authorization header"}')
        elif not match or match[1] not in hub.repositories or is_unauthorized:
            self.respond(401, b'{"error": "Invalid username or password."}')
        elif match[2] == "resolve":
            self.send_file(match[1], match[3])
        elif hub.listing_status != 200:
            self.respond(hub.listing_status, b"<html>Try later</html>", {"Retry-After": "0"})
        elif match[2] == "tree":
            self.send_page(match[1])
        else:
            siblings = [{"rfilename": name} for name in hub.repositories[match[1]]]
            self.respond(
                200,
                json.dumps({"id": match[1], "sha": hub.compute_commit_hash(match[1]), "siblings": siblings}).encode(),
            )

    do_HEAD = do_GET

    def send_page(self, repository: str) -> None:
        url = urlsplit(self.path)
        start = int(parse_qs(url.query).get("cursor", ["0"])[0])
        entries, end = self.hub.list_entries(repository), start + self.hub.page_size
        link = {"Link": f'<{self.hub.url}{url.path}?cursor={end}>; rel="next"'} if end < len(entries) else {}
        self.respond(200, json.dumps(entries[start:end]).encode(), link)

    def send_file(self, repository: str, path: str) -> None:
        hub = self.hub
        content = hub.repositories[repository][path]
        etag = f'"{compute_content_hash(path, content)}"'
        headers = {"X-Repo-Commit": hub.compute_commit_hash(repository), "ETag": etag}
        if self.role == "hub" and is_lfs_file(path):
            lfs_headers = {"X-Linked-Etag": etag, "X-Linked-Size": str(len(content))}
            self.respond(
                302, b"Found", headers | lfs_headers | {"Location": f"{hub.storage}{self.path}?signature=secret"}
            )
            return
        range_header = self.headers["Range"]
        if self.command == "GET":
            hub.downloads.append(Download(path, range_header))
        range_match = re.fullmatch(r"bytes=(\d+)-(\d*)", range_header or "") if hub.supports_range else None
        requested_bytes = content
        if range_match:
            start = int(range_match[1])
            requested_bytes = content[start : int(range_match[2]) + 1 if range_match[2] else None]
            headers["Content-Range"] = f"bytes {start}-{start + len(requested_bytes) - 1}/{len(content)}"
        body = hub.edit_body(requested_bytes)
        headers["Content-Length"] = str(max(len(body), len(requested_bytes)))
        self.respond(206 if range_match else 200, body, headers)


@contextmanager
def _listen(hub: MockHub, role: str, tls: ssl.SSLContext | None) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"hub": hub, "role": role})) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def run_mock_hub(tls: ssl.SSLContext | None = None) -> Iterator[MockHub]:
    hub = MockHub()
    with _listen(hub, "hub", tls) as hub.url, _listen(hub, "storage", tls) as hub.storage:
        yield hub
