"""HTTP parsing, limits, authentication, and Host and CORS checks."""

import base64
import contextlib
import hashlib
import json
import re
import resource
import socket
import time

import pytest

from support.models import make_gguf_file
from support.programs import ROOT
from support.server import CHAT, Response, Server, make_user_request, wait_until

HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST_HEAD = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n"
CHUNKED_HEAD = POST_HEAD + b"Transfer-Encoding: chunked\r\n\r\n"
BODY = b'{"content": "Hello"}'
AUTH_HEADERS = {"Authorization": "Bearer first-key"}
ALLOWED_ORIGIN = "https://friend.example"


def send_raw_request(server, raw_request):
    with server.connect(raw_request) as connection:
        return Response.read(connection)


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


@pytest.fixture(scope="module")
def restricted_server():
    flags = ("--api-key", "first-key,second-key", "--cors-origins", ALLOWED_ORIGIN, "--allowed-hosts", "Runnel.example")
    with Server(make_gguf_file("dense"), *flags, "--timeout", 1, "--no-webui") as server:
        yield server


def test_router_returns_status_for_route_and_method(text_server):
    assert text_server.send("/v1/health?x=1").json() == {"status": "ok"}
    assert text_server.send("/absent").expect_error(404)["type"] == "not_found_error"
    assert text_server.send("/infill", {}).expect_error(501)["type"] == "not_supported_error"
    response = text_server.send(CHAT)
    assert response.expect_error(405) and response.headers["Allow"] == "POST"
    with text_server.start_request("/health", headers={"Connection": "close"}, method="HEAD") as connection:
        head = read_to_end(connection)
    assert b"Content-Length: 15\r\n" in head and head.endswith(b"\r\n\r\n")


@pytest.mark.parametrize(
    ("path", "methods"),
    [("/", {"GET", "HEAD"}), ("/props", {"GET", "HEAD"}), ("/lora-adapters", {"GET", "HEAD", "POST"})],
)
def test_allow_header_lists_methods_when_method_is_not_allowed(text_server, path, methods):
    response = text_server.send(path, method="PUT")
    assert response.expect_error(405) and set(response.headers["Allow"].split(", ")) == methods


def test_keep_alive_connection_serves_multiple_requests(text_server):
    stream_body = json.dumps(make_user_request("a") | {"stream": True, "max_tokens": 2}).encode()
    with text_server.start_request(CHAT, stream_body) as connection:
        assert Response.read(connection).parse_events()[-1] == "[DONE]"
        connection.sendall(POST_HEAD + b"Content-Length: 1\r\n\r\n{")
        Response.read(connection).expect_error(400)
        connection.sendall(
            HEALTH_REQUEST
            + b"\r\n"
            + HEALTH_REQUEST
            + POST_HEAD
            + b"Connection: close\r\nContent-Length: 20\r\n\r\n"
            + BODY
        )
        assert read_to_end(connection).count(b"HTTP/1.1 200 OK") == 3


def test_chunked_request_is_parsed_when_sent_byte_by_byte(text_server):
    raw_request = (
        CHUNKED_HEAD + b"5;note=1\r\n" + BODY[:5] + b"\r\nF\r\n" + BODY[5:] + b"\r\n0\r\nHost: trailer\r\n\r\n"
    )
    with text_server.connect() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in raw_request:
            connection.sendall(bytes([byte]))
            time.sleep(0.001)
        assert (
            Response.read(connection).json()
            == send_raw_request(text_server, raw_request).json()
            == text_server.send("/tokenize", BODY).json()
        )


def test_server_sends_100_continue(text_server):
    with text_server.connect(POST_HEAD + b"Expect: 100-continue\r\nContent-Length: 20\r\n\r\n") as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY)
        assert Response.read(connection).status == 200


def test_http_1_0_stream_omits_chunked_encoding(text_server):
    body = json.dumps(make_user_request("a") | {"stream": True, "max_tokens": 2}).encode()
    response = send_raw_request(
        text_server, b"POST %s HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (CHAT.encode(), len(body), body)
    )
    assert response.parse_events()[-1] == "[DONE]" and "Transfer-Encoding" not in response.headers


INVALID_REQUESTS = {
    "declared too large": (POST_HEAD + b"Expect: 100-continue\r\nContent-Length: 67108865\r\n\r\n", 413),
    "a chunk too large": (CHUNKED_HEAD + b"4000001\r\n", 413),
    "an oversized chunk header": (CHUNKED_HEAD + b"1;" + b"a" * 100_000, 413),
    "oversized trailers": (CHUNKED_HEAD + b"0\r\n" + b"A: b\r\n" * 20_000, 413),
    "a long header": (POST_HEAD + b"A: " + b"b" * 66_000 + b"\r\n\r\n", 431),
    "many headers": (POST_HEAD + b"A: b\r\n" * 12_000, 431),
    "TLS": (b"\x16\x03\x01\x02\x00\x01", 400),
    "not HTTP": (b"HELLO\r\n\r\n", 400),
    "no host": (b"GET /health HTTP/1.1\r\n\r\n", 400),
    "a negative length": (POST_HEAD + b"Content-Length: -1\r\n\r\n", 400),
    "two lengths": (POST_HEAD + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
    "chunks and a length": (POST_HEAD + b"Transfer-Encoding: chunked\r\nContent-Length: 2\r\n\r\n", 400),
    "another transfer coding": (POST_HEAD + b"Transfer-Encoding: gzip\r\n\r\n", 400),
    "an invalid chunk size": (CHUNKED_HEAD + b"zz\r\n", 400),
    "compressed": (POST_HEAD + b"Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\n", 415),
}


@pytest.mark.parametrize("name", INVALID_REQUESTS)
def test_malformed_or_oversized_request_is_rejected(text_server, name):
    raw_request, status = INVALID_REQUESTS[name]
    send_raw_request(text_server, raw_request).expect_error(status)


def test_client_receives_413_after_sending_entire_oversized_body(text_server):
    text_server.send(CHAT, b" " * (2**26 + 1)).expect_error(413)
    send_raw_request(text_server, CHUNKED_HEAD + (b"100000\r\n" + b" " * 2**20 + b"\r\n") * 66).expect_error(413)


@pytest.mark.parametrize(
    ("body", "expected_error"),
    [(b"", "JSON"), (b"[]", "object"), (b'{"a":"\xff"}', "UTF-8"), (b"[" * 100_000, "nested")],
    ids=range(4),
)
def test_body_is_rejected_when_not_json_object(text_server, body, expected_error):
    assert expected_error in text_server.send(CHAT, body).expect_error(400)["message"]


def test_slow_and_idle_connections_time_out(restricted_server):
    slow_body = POST_HEAD + b"X-Api-Key: first-key\r\nContent-Length: 9\r\n\r\n{"
    with (
        restricted_server.connect() as idle,
        restricted_server.connect(POST_HEAD) as head,
        restricted_server.connect(slow_body) as body,
    ):
        assert "headers" in Response.read(head).expect_error(408)["message"]
        assert "body" in Response.read(body).expect_error(408)["message"]
        assert idle.recv(1) == b""


@pytest.fixture
def raised_descriptor_limit():
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit < 2048:
        pytest.skip("too few file descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


@pytest.mark.parametrize(
    "raw_request", [b"", HEALTH_REQUEST[:20], HEALTH_REQUEST], ids=["no-data", "partial-headers", "keep-alive"]
)
def test_idle_connections_do_not_block_new_requests(raised_descriptor_limit, raw_request):
    with Server(make_gguf_file("dense")) as server, contextlib.ExitStack() as stack:
        busy = stack.enter_context(server.connect(POST_HEAD + b"Expect: 100-continue\r\nContent-Length: 15\r\n\r\n"))
        assert b" 100 " in busy.recv(100)
        connections = []
        for _ in range(1200):
            connections.append(stack.enter_context(server.connect(raw_request)))
            if raw_request == HEALTH_REQUEST:
                assert Response.read(connections[-1]).status == 200
        assert server.send("/health").status == 200
        assert server.chat(make_user_request("Hello."), max_tokens=1)["usage"]["completion_tokens"] == 1
        assert connections[0].recv(1) == b""
        busy.sendall(b'{"content":"a"}')
        assert Response.read(busy).status == 200


def test_server_returns_429_when_in_flight_request_limit_is_reached(raised_descriptor_limit):
    with Server(make_gguf_file("dense")) as server, contextlib.ExitStack() as stack:
        for _ in range(1024):
            last = stack.enter_context(
                server.connect(POST_HEAD + b"Expect: 100-continue\r\nContent-Length: 15\r\n\r\n")
            )
            assert b" 100 " in last.recv(100)
        rejected = server.send("/health")
        assert rejected.expect_error(429) and rejected.headers["Retry-After"]
        last.sendall(b'{"content":"a"}')
        assert Response.read(last).status == 200
        wait_until(lambda: server.send("/health").status == 200, "a request to be admitted")


def test_authentication_accepts_only_configured_api_keys(restricted_server):
    assert restricted_server.send("/health").status == 200
    for headers in (AUTH_HEADERS, {"authorization": "bearer second-key"}, {"X-Api-Key": "first-key"}):
        assert restricted_server.send("/props", headers=headers).status == 200
    for authorization in (None, "Bearer", "Bearer first", "Bearer first-key2", "Bearer first-key,second-key"):
        for path in ("/props", "/metrics", "/v1/models", CHAT):
            assert (
                restricted_server.send(path, headers={"Authorization": authorization}).expect_error(401)["type"]
                == "authentication_error"
            )


def test_log_omits_prompts_and_api_keys(restricted_server):
    assert (
        restricted_server.send(CHAT + "?secret", make_user_request("secret") | {"max_tokens": 1}, AUTH_HEADERS).status
        == 200
    )
    restricted_server.send(CHAT, make_user_request("secret") | {"temperature": "secret"}, AUTH_HEADERS).expect_error(
        400
    )
    restricted_server.send(CHAT, b"secret", {"Authorization": "Bearer secret"}).expect_error(401)
    restricted_server.send("/secret").expect_error(404)
    assert "status 401" in restricted_server.read_log() and "1 generated" in restricted_server.read_log()
    wait_until(lambda: "unknown route: status 404" in restricted_server.read_log(), "the 404 to be logged")
    assert "secret" not in restricted_server.read_log() and "first-key" not in restricted_server.read_log()


def test_host_check_accepts_only_loopback_and_allowed_hosts(restricted_server):
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:80", "127.0.0.2", "[::1]", "[::1]:80", "runnel.example:443"):
        assert restricted_server.send("/health", headers={"Host": host}).status == 200
    for host in ("other.example", "localhost.example", "127.0.0.1.example", "192.0.2.1", "", "localhost:1, a.example"):
        assert restricted_server.send("/health", headers={"Host": host}).expect_error(403)["type"] == "permission_error"
    assert restricted_server.send("/health", headers={"Host": "[::ffff:127.0.0.1]"}).status == 200
    for host in ("[::ffff:192.0.2.1]", "[::1%other.example]"):
        restricted_server.send("/health", headers={"Host": host}).expect_error(403)


def test_cors_accepts_only_configured_origins(text_server, restricted_server):
    for origin in (ALLOWED_ORIGIN, "null", "http://localhost:1"):
        for method in ("POST", "OPTIONS"):
            response = text_server.send("/tokenize", BODY, {"Origin": origin}, method)
            assert response.expect_error(403) and "Access-Control-Allow-Origin" not in response.headers
    assert text_server.send("/tokenize", BODY, {"Origin": f"http://localhost:{text_server.port}"}).status == 200
    assert (
        text_server.send("/tokenize", BODY, {"Origin": ALLOWED_ORIGIN, "Sec-Fetch-Site": "same-origin"}).status == 200
    )

    preflight_headers = {"Origin": ALLOWED_ORIGIN, "Access-Control-Request-Headers": "authorization, x-client"}
    preflight = restricted_server.send(CHAT, headers=preflight_headers, method="OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization, x-client")
    assert (
        restricted_server.send("/props", headers={"Origin": ALLOWED_ORIGIN}).headers["Access-Control-Allow-Origin"]
        == ALLOWED_ORIGIN
    )
    restricted_server.send("/props", headers=AUTH_HEADERS | {"Origin": ALLOWED_ORIGIN + ".other"}).expect_error(403)


def test_cors_localhost_matches_any_loopback_port():
    with Server(make_gguf_file("dense"), "--cors-origins", f"localhost,{ALLOWED_ORIGIN}") as server:
        for origin in (
            "http://localhost",
            "https://LOCALHOST:3000",
            "http://127.0.0.1:5173",
            "http://[::1]:1",
            ALLOWED_ORIGIN,
        ):
            assert server.send("/props", headers={"Origin": origin}).headers["Access-Control-Allow-Origin"] == origin
        for origin in ("http://localhost.example", "http://localhost:80@example.com", "http://notlocalhost", "null"):
            server.send("/props", headers={"Origin": origin}).expect_error(403)


def test_web_ui_content_security_policy_allows_only_its_inline_blocks(text_server, restricted_server):
    page = text_server.send("/")
    for source in (ROOT / "src/server/web").iterdir():
        assert all(fragment in page.text for fragment in re.split(r"@\w+@", source.read_text()))
    policy = dict(rule.split(" ", 1) for rule in page.headers["Content-Security-Policy"].split("; "))
    assert (policy["default-src"], policy["connect-src"]) == ("'none'", "'self'")
    for tag in ("script", "style"):
        blocks = re.findall(rf"<{tag}[^>]*>(.*?)</{tag}>", page.text, re.S)
        hashes = [base64.b64encode(hashlib.sha256(block.encode()).digest()).decode() for block in blocks]
        assert policy[f"{tag}-src"].split() == [f"'sha256-{value}'" for value in hashes]
    restricted_server.send("/").expect_error(404)
