"""Server startup, queueing, client disconnects and shutdown."""

import contextlib
import fcntl
import os
import signal
import socket
import struct
import subprocess
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.models import make_gguf_file
from support.server import (
    CHAT,
    TIMEOUT_SECONDS,
    Response,
    Server,
    make_clean_environment,
    make_serve_command,
    make_user_request,
    wait_until,
)

UNBOUNDED_REQUEST = make_user_request("a") | {"ignore_eos": True}
SHORT_REQUEST = make_user_request("b") | {"max_tokens": 2, "ignore_eos": True}


def make_single_slot_server(*flags):
    return Server(make_gguf_file("dense"), "-c", 32768, "-np", 1, *flags)


def get_startup_error(model, *flags):
    command = make_serve_command(model, *flags)
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, env=make_clean_environment()
    )
    assert result.returncode == 1, result.stderr
    return result.stderr


def test_startup_reports_port_in_use_and_invalid_model(text_server, tmp_path):
    assert f"port {text_server.port} on 127.0.0.1 is already in use" in get_startup_error(
        make_gguf_file("dense"), "--port", text_server.port
    )
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html>" * 9)
    assert "page.gguf" in get_startup_error(tmp_path / "page.gguf")


def test_health_returns_503_while_loading(tmp_path):
    """Loading blocks while the server writes a chat template warning to stderr, which is a full pipe."""
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    client = Server(make_gguf_file("dense"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        client.host, client.port = probe.getsockname()

    def get_health():
        try:
            return client.send("/health")
        except ConnectionRefusedError:
            return None

    read_fd, write_fd = os.pipe()
    pipe_bytes = os.write(write_fd, bytes(fcntl.fcntl(write_fd, fcntl.F_GETPIPE_SZ)))
    command = make_serve_command(
        make_gguf_file("dense"), "--port", client.port, "--chat-template-file", tmp_path / "t.jinja"
    )
    process = subprocess.Popen(command, stderr=write_fd, env=make_clean_environment())
    try:
        assert wait_until(get_health, "the port to open").expect_error(503)["message"] == "Loading model"
        client.send("/v1/models").expect_error(503)
        client.send(CHAT, SHORT_REQUEST).expect_error(503)
        os.read(read_fd, pipe_bytes)
        wait_until(lambda: get_health().status == 200, "the model to load")
    finally:
        process.kill()
        process.wait()
        os.close(read_fd)
        os.close(write_fd)


def test_server_listens_on_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with Server(make_gguf_file("dense"), "--host", "::1") as server:
        assert server.url.startswith("http://[::1]:") and server.send("/health").status == 200
        server.send("/health", headers={"Host": "other.example"}).expect_error(403)


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_cancels_running_and_queued_requests(stream):
    request = UNBOUNDED_REQUEST | {"stream": stream}
    with make_single_slot_server("--max-queue", 1) as server:
        with server.start_request(CHAT, request):
            server.wait_for_load(1)
            with server.start_request(CHAT, request):
                server.wait_for_load(1, 1)
                rejected = server.send(CHAT, request)
                assert rejected.expect_error(429) and rejected.headers["Retry-After"]
            server.wait_for_load(1, 0)
        server.wait_for_load(0)
        assert len(server.chat(UNBOUNDED_REQUEST, n=8, max_tokens=2)["choices"]) == 8  # the queue counts requests
        assert server.read_log().count("cancelled") >= 2 and server.get_metrics()["runnel_kv_pages_used"] == 0


def test_queued_streams_receive_protocol_specific_keep_alives():
    keep_alives = {
        "/completion": b"\r\n:\n\n",
        CHAT: b'"delta":{},"finish_reason":null',
        "/v1/responses": b'{"type":"response.in_progress","sequence_number":2',
        "/v1/messages": b"event: ping\n",
        "/api/chat": b'"content":""},"done":false}\n',
    }
    with (
        make_single_slot_server() as server,
        server.start_request(CHAT, UNBOUNDED_REQUEST) as running,
        ExitStack() as stack,
    ):
        server.wait_for_load(1)
        fields = {
            "/completion": {"prompt": "a"},
            "/v1/responses": {"input": "a"},
            "/api/chat": {"options": SHORT_REQUEST},
        }
        request = SHORT_REQUEST | {"stream": True}
        waiting = {
            path: stack.enter_context(server.start_request(path, request | fields.get(path, {})))
            for path in keep_alives
        }
        wait_until(
            lambda: all(keep_alives[path] in waiting[path].recv(9999, socket.MSG_PEEK) for path in keep_alives),
            "keep-alives",
        )
        running.close()
        assert Response.read(waiting[CHAT]).parse_events()[-2]["timings"]["predicted_n"] == 2
        start, *_, last, _ = Response.read(waiting["/v1/messages"]).parse_named_events()
        total = last["usage"]["input_tokens"] + last["usage"]["cache_read_input_tokens"]
        assert start["message"]["usage"]["input_tokens"] == total > 0


def test_stream_is_cancelled_when_client_stops_reading():
    """A long model name enlarges each chunk, so the socket buffers fill quickly."""
    with (
        make_single_slot_server("--timeout", 1, "--alias", "a" * 100_000) as server,
        server.start_request(CHAT, UNBOUNDED_REQUEST | {"stream": True}),
    ):
        wait_until(lambda: "cancelled" in server.read_log(), "the stream to be dropped")
        server.wait_for_load(0)


def test_stream_ends_with_error_when_backlog_exceeds_limit():
    """128 short choices reach the 32768-token backlog quickly, and a long model name fills the socket buffers."""
    request = {"prompt": "a", "ignore_eos": True, "stream": True, "n": 128, "max_tokens": 400, "top_k": 1}
    with Server(make_gguf_file("dense"), "-c", 65536, "-np", 128, "--alias", "a" * 1000) as server:
        with server.start_request("/v1/completions", request) as connection:
            wait_until(lambda: server.get_metrics()["llamacpp:tokens_predicted_total"] > 32768, "the backlog")
            server.wait_for_load(0)
            last = Response.read(connection).parse_events()[-1]
        assert last["error"]["message"] == "the client has fallen 32768 tokens behind the stream"


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_signal_drains_requests_before_exit(stop_signal):
    with (
        make_single_slot_server() as server,
        server.connect() as idle,
        server.start_request(CHAT, UNBOUNDED_REQUEST) as running,
    ):
        server.wait_for_load(1)
        with server.start_request(CHAT, SHORT_REQUEST) as waiting:
            server.wait_for_load(1, 1)
            server.process.send_signal(stop_signal)
            assert idle.recv(1) == b""
            with pytest.raises(ConnectionRefusedError):
                server.connect()
            running.close()
            response = Response.read(waiting)
        assert response.json()["usage"]["completion_tokens"] == 2 and response.headers["Connection"] == "close"
        assert server.process.wait(TIMEOUT_SECONDS) == 0


def test_second_signal_stops_server_immediately():
    with make_single_slot_server() as server, server.start_request(CHAT, UNBOUNDED_REQUEST) as running:
        server.wait_for_load(1)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "second signal" in server.read_log(), "the drain to begin")
        server.process.send_signal(signal.SIGTERM)
        assert running.recv(1) == b"" and server.process.wait(TIMEOUT_SECONDS) == 0


def count_threads(server):
    return len(os.listdir(f"/proc/{server.process.pid}/task"))


def test_connection_holds_thread_only_after_headers_are_complete():
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 15\r\n"
    with Server(make_gguf_file("dense")) as server, contextlib.ExitStack() as stack:
        baseline_count = count_threads(server)
        clients = [stack.enter_context(server.connect(data)) for data in (b"", head) for _ in range(100)][100:]
        assert server.send("/health").status == 200  # implies that the earlier connections were accepted
        wait_until(lambda: count_threads(server) <= baseline_count, "idle connections to hold no thread")
        for client in clients:
            client.sendall(b"\r\n")
        wait_until(lambda: count_threads(server) >= baseline_count + 100, "the handlers to wait for their bodies")
        assert server.send("/health").status == 200
        for client in clients:
            client.sendall(b'{"content":"a"}')
        assert all(Response.read(client).status == 200 for client in clients)
        wait_until(lambda: count_threads(server) <= baseline_count, "keep-alive connections to hold no thread")


@pytest.mark.parametrize("pipelined_bytes", [0, 50_000])
def test_half_close_cancels_request(pipelined_bytes):
    with make_single_slot_server() as server, server.start_request(CHAT, UNBOUNDED_REQUEST):
        server.wait_for_load(1)
        with server.start_request(CHAT, UNBOUNDED_REQUEST) as waiting:
            server.wait_for_load(1, 1)
            waiting.sendall(b"P" * pipelined_bytes)
            waiting.shutdown(socket.SHUT_WR)
            server.wait_for_load(1, 0)
            assert waiting.recv(1) == b""


def test_connection_reset_cancels_request_when_input_exceeds_read_ahead():
    with make_single_slot_server() as server, server.start_request(CHAT, UNBOUNDED_REQUEST):
        server.wait_for_load(1)
        with server.start_request(CHAT, UNBOUNDED_REQUEST) as waiting:
            server.wait_for_load(1, 1)
            waiting.settimeout(0.3)
            with pytest.raises(TimeoutError):
                waiting.sendall(b"P" * 2**26)
            waiting.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        server.wait_for_load(1, 0)


def test_idle_server_has_no_wakeups():
    with Server(make_gguf_file("dense"), "-t", 2) as server, server.connect():
        if "libtsan" in Path(f"/proc/{server.process.pid}/maps").read_text():
            pytest.skip("ThreadSanitizer has a background thread that wakes periodically")
        server.chat(SHORT_REQUEST)

        def read_schedstats():
            """Returns each thread's CPU time, run queue wait time and time slice count."""
            return [path.read_text() for path in Path(f"/proc/{server.process.pid}/task").glob("*/schedstat")]

        def is_idle():
            try:
                before = read_schedstats()
                time.sleep(0.3)
                return before and read_schedstats() == before
            except OSError:  # a request's thread has just ended
                return False

        wait_until(is_idle, "all server threads to be idle")


def test_log_drops_lines_without_blocking_when_pipe_is_full():
    command = make_serve_command(make_gguf_file("dense"))
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=make_clean_environment()) as process:
        try:
            fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
            url = next(line for line in process.stderr if b"listening" in line).split()[-1].decode()
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def send_request(route, body=None):
                return opener.open(url + route, body, timeout=TIMEOUT_SECONDS).read().decode()

            send_request("/completion", b'{"prompt": "a", "n_predict": 1, "n": 100}')
            dropped_count = int(send_request("/metrics").split("runnel_log_lines_dropped_total")[-1])
            written_count = os.read(process.stderr.fileno(), 4096).count(b"\n")
            assert dropped_count > 0 and written_count + dropped_count == 100
            send_request("/completion", b'{"prompt": "a", "n_predict": 1, "n": 100}')
            assert process.stderr.readline().startswith(b"%d log lines were dropped" % dropped_count)
            process.terminate()
            assert process.wait(TIMEOUT_SECONDS) == 0
        finally:
            process.kill()
