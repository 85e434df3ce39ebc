"""Requests that exceed each limit, sent to a server with a memory limit."""

import base64
import http.server
import io
import struct
import threading
import time
from contextlib import suppress

import pytest
from PIL import Image

from support.checkpoints import HfCheckpoint
from support.models import make_gguf_file, make_mmproj_file
from support.models_tokenizer import get_tokenizer
from support.server import CHAT, Response, Server, make_image_part, make_user_request

MIB = 1 << 20
HELLO_REQUEST = make_user_request("Hello.") | {"max_tokens": 1}


def make_repeated_json(start, item, count, end):
    """Joins `count` copies of `item` between `start` and `end`, which is faster than json.dumps."""
    return start + (item + b",") * (count - 1) + item + end


def make_image_request(*urls):
    return HELLO_REQUEST | make_user_request(
        [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    )


def make_png_url(side):
    return make_image_part(side)["image_url"]["url"]


def make_jpeg_url_with_declared_size(side):
    Image.new("L", (45, 31)).save(file := io.BytesIO(), "JPEG")
    data = file.getvalue().replace(struct.pack(">HH", 31, 45), struct.pack(">HH", side, side), 1)
    return "data:;base64," + base64.b64encode(data).decode()


def make_tool_call_request(arguments):
    calls = [{"function": {"name": "f", "arguments": text}} for text in arguments]
    return {"messages": [*HELLO_REQUEST["messages"], {"role": "assistant", "tool_calls": calls}]}


def make_strict_schema_request(schema):
    return HELLO_REQUEST | {
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    }


@pytest.fixture(scope="module")
def memory_limited_server():
    flags = ("--mmproj", make_mmproj_file("vl"), "-c", 4096, "--allow-remote-images")
    with Server(make_gguf_file("vl"), *flags) as server:
        server.limit_memory(400)
        yield server


@pytest.fixture(scope="module", autouse=True)
def slow_fetch_connection(memory_limited_server):
    """A request whose image download never stalls or completes. It times out while the other tests run."""

    class SlowBodyHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(ConnectionError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                while True:
                    self.wfile.write(b"\xff" * 100)
                    time.sleep(0.1)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowBodyHandler) as image_server:
        threading.Thread(target=image_server.serve_forever, args=(0.01,), daemon=True).start()
        with memory_limited_server.start_request(
            CHAT, make_image_request(f"http://127.0.0.1:{image_server.server_port}/a.jpg")
        ) as connection:
            yield connection
        image_server.shutdown()


MESSAGE = b'{"role":"user","content":"a"}'
TOOL = b'{"function":{"name":"f"}}'
CONTEXT_OVERFLOW_ERROR = "exceeds the available context size"
OVER_LIMIT_CASES = {
    "JSON values": (CHAT, lambda: make_repeated_json(b"[", b"{}", 8_000_000, b"]"), "2097152 JSON values"),
    "JSON levels": (CHAT, lambda: b"[" * (20 * MIB), "128 levels"),
    "fields": (CHAT, lambda: HELLO_REQUEST | dict.fromkeys(range(100_000)), "1024 fields"),
    "messages": (CHAT, lambda: make_repeated_json(b'{"messages":[', MESSAGE, 400_000, b"]}"), CONTEXT_OVERFLOW_ERROR),
    "tools": (
        CHAT,
        lambda: make_repeated_json(b'{"messages":[%s],"tools":[' % MESSAGE, TOOL, 400_000, b"]}"),
        CONTEXT_OVERFLOW_ERROR,
    ),
    "calls": (CHAT, lambda: make_tool_call_request(["{}"] * 100_000), CONTEXT_OVERFLOW_ERROR),
    "a call's arguments": (
        CHAT,
        lambda: make_tool_call_request(['{"a": [%s1]}' % ("1," * 3_000_000)]),
        CONTEXT_OVERFLOW_ERROR,
    ),
    "a tool's schema": (
        CHAT,
        lambda: HELLO_REQUEST | {"tools": [{"function": {"name": "f", "a": [0] * 500_000}}]},
        CONTEXT_OVERFLOW_ERROR,
    ),
    "messages to render": (
        "/apply-template",
        lambda: make_repeated_json(b'{"messages":[', MESSAGE, 400_000, b"]}"),
        CONTEXT_OVERFLOW_ERROR,
    ),
    "prompt text": ("/completion", lambda: {"prompt": "~" * (16 * MIB)}, CONTEXT_OVERFLOW_ERROR),
    "message text": (CHAT, lambda: make_user_request("~" * (16 * MIB)), CONTEXT_OVERFLOW_ERROR),
    "prompts": ("/completion", lambda: {"prompt": ["a"] * 100_000}, "128 prompts"),
    "choices": (CHAT, lambda: HELLO_REQUEST | {"n": 2**31 - 1}, "1 to 128"),
    "top_logprobs": (CHAT, lambda: HELLO_REQUEST | {"logprobs": True, "top_logprobs": 21}, "0 to 20"),
    "n_probs": ("/completion", lambda: {"prompt": "a", "n_probs": 101}, "0 to 100"),
    "stop strings": (CHAT, lambda: HELLO_REQUEST | {"stop": ["a"] * 100_000}, "256 strings"),
    "a stop string": (CHAT, lambda: HELLO_REQUEST | {"stop": "a" * MIB}, "4096 bytes"),
    "logit_bias": (CHAT, lambda: HELLO_REQUEST | {"logit_bias": [[1, 1]] * 100_000}, "4096 entries"),
    "a text in logit_bias": (CHAT, lambda: HELLO_REQUEST | {"logit_bias": {"a" * MIB: 1}}, "a short text"),
    "template variables": (
        CHAT,
        lambda: HELLO_REQUEST | {"chat_template_kwargs": dict.fromkeys(range(100_000))},
        "256 keys",
    ),
    "a schema's size": (CHAT, lambda: make_strict_schema_request({"const": "a" * (10 * MIB)}), "too complex"),
    "a pattern's size": (
        CHAT,
        lambda: make_strict_schema_request({"type": "string", "pattern": "^(a{9999}){9999}$"}),
        "too complex",
    ),
    "images": (CHAT, lambda: make_image_request(*[make_png_url(1)] * 1000), "128 images"),
    "pixels per image": (CHAT, lambda: make_image_request(make_jpeg_url_with_declared_size(60_000)), "67108864 pixels"),
    "total pixels": (
        CHAT,
        lambda: make_image_request(*[make_png_url(6000)] * 15),
        "[14].image_url: the images have more",
    ),
    "text to tokenize": ("/tokenize", lambda: {"content": "~" * (8 * MIB + 1)}, "8.0 MiB"),
}


@pytest.mark.parametrize(("route", "make_body", "expected_error"), OVER_LIMIT_CASES.values(), ids=OVER_LIMIT_CASES)
def test_request_is_rejected_when_limit_is_exceeded(memory_limited_server, route, make_body, expected_error):
    assert expected_error in memory_limited_server.send(route, make_body()).expect_error(400)["message"]
    assert memory_limited_server.chat(HELLO_REQUEST)["usage"]["completion_tokens"] == 1


def test_fields_unused_by_template_are_not_converted(memory_limited_server):
    large = [{"a": {}}] * 400_000
    request = {"messages": [{"role": "user", "content": "Hello.", "a": large}], "chat_template_kwargs": {"a": large}}
    assert memory_limited_server.post("/apply-template", request) == memory_limited_server.post(
        "/apply-template", HELLO_REQUEST
    )


def test_detokenize_rejects_oversized_output(tmp_path):
    checkpoint = HfCheckpoint("dense", tmp_path / "model")
    token = get_tokenizer().get_vocab_size()
    checkpoint.edit("tokenizer_config.json", added_tokens_decoder={token: {"content": "-" * 1000}})
    with Server(checkpoint.path) as server:
        server.limit_memory(400)
        assert server.post("/detokenize", {"tokens": [token] * 2}) == {"content": "-" * 2000}
        assert "64.0 MiB" in server.send("/detokenize", {"tokens": [token] * 500_000}).expect_error(400)["message"]


def test_out_of_memory_fails_only_that_request():
    with Server(make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl")) as server:
        server.limit_memory(64)
        assert (
            "not enough memory"
            in server.send(CHAT, make_image_request(make_png_url(6000))).expect_error(400)["message"]
        )
        assert server.chat(make_image_request(make_png_url(1)))["usage"]["completion_tokens"] == 1


def test_image_fetch_times_out(slow_fetch_connection):
    message = Response.read(slow_fetch_connection).expect_error(400)["message"]
    assert "messages[0].content[0].image_url" in message and "timed out" in message
