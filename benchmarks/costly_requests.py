"""Measures the time and added peak memory of worst-case requests within the server's limits.

Each request goes to a new server and generates no tokens. The small test model keeps the forward pass negligible.
"""

import argparse
import base64
import io
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.models import make_gguf_file, make_mmproj_file
from support.server import CHAT, Json, Server

MIB = 1 << 20
JSON_VALUE_COUNT = 2_090_000
HELLO = {"role": "user", "content": "Hello."}


def make_chat_request(*messages: Json, **fields: object) -> Json:
    return {"messages": messages or [HELLO], "max_tokens": 0, **fields}


def make_message(role: str, content: object, **fields: object) -> Json:
    return {"role": role, "content": content, **fields}


def make_tool(name: str, parameters: object, **fields: object) -> Json:
    return {"type": "function", "function": {"name": name, "parameters": parameters}, **fields}


def make_tool_call_message(*arguments: object) -> Json:
    return make_message(
        "assistant", "", tool_calls=[{"function": {"name": "f", "arguments": text}} for text in arguments]
    )


def make_small_objects(count: int = JSON_VALUE_COUNT // 2) -> list[Json]:
    return [{"a": {}}] * count


def make_wide_object(count: int, value: object = "") -> Json:
    return {f"{i:020}": value for i in range(count)}


def make_schema_request(schema: object) -> Json:
    return make_chat_request(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def make_image_request(count: int, side_length: int, mode: str, image_format: str, **options: object) -> Json:
    parts = []
    for color in range(count):
        Image.new(mode, (side_length, side_length), color).save(file := io.BytesIO(), image_format, **options)
        url = "data:;base64," + base64.b64encode(file.getvalue()).decode()
        parts.append({"type": "image_url", "image_url": {"url": url, "detail": "low"}})
    return make_chat_request(make_message("user", parts))


CHAT_REQUESTS: dict[str, Callable[[], Json]] = {
    "long message": lambda: make_chat_request(make_message("user", "a b " * (15 * MIB))),
    "long run of spaces": lambda: make_chat_request(make_message("user", " " * (63 * MIB))),
    "long old reasoning": lambda: make_chat_request(
        HELLO, make_message("assistant", "a", reasoning_content="b " * (31 * MIB)), HELLO
    ),
    "markers in content": lambda: make_chat_request(
        HELLO, make_message("assistant", "<think></think>" * (4 * MIB)), HELLO
    ),
    "many messages": lambda: make_chat_request(*[make_message("user", "a")] * (JSON_VALUE_COUNT // 3)),
    "a context of messages": lambda: make_chat_request(
        *[make_message("user", "a " * 240, **make_wide_object(1)), make_message("assistant", "")] * 60_000
    ),
    "many parts": lambda: make_chat_request(
        make_message("user", [{"type": "text", "text": ""}] * (JSON_VALUE_COUNT // 3))
    ),
    "unknown fields": lambda: make_chat_request(HELLO | make_wide_object(JSON_VALUE_COUNT // 2 - 9000, {"a": ""})),
    "a large unknown field": lambda: make_chat_request(HELLO | {"a": make_small_objects()}),
    "a large invalid field": lambda: make_chat_request(make_message("user", {"a": make_small_objects()})),
    "template variables": lambda: make_chat_request(chat_template_kwargs={"a": make_small_objects()}),
    "fields in many messages": lambda: make_chat_request(*[HELLO | make_wide_object(18)] * 99_000),
    "a context of calls": lambda: make_chat_request(HELLO, make_tool_call_message(*['{"a":"\'"}'] * 63_000), HELLO),
    "a context of arguments": lambda: make_chat_request(
        HELLO, make_tool_call_message({f"{i}": "'" for i in range(250_000)}), HELLO
    ),
    "many calls": lambda: make_chat_request(HELLO, make_tool_call_message(*["{}"] * (JSON_VALUE_COUNT // 4)), HELLO),
    "large arguments": lambda: make_chat_request(
        HELLO, make_tool_call_message(*[json.dumps({"a": make_small_objects(10**6)})] * 4), HELLO
    ),
    "many arguments": lambda: make_chat_request(HELLO, make_tool_call_message(make_wide_object(10**6)), HELLO),
    "escapes in arguments": lambda: make_chat_request(HELLO, make_tool_call_message({"a": "'\n" * (20 * MIB)}), HELLO),
    "many tools": lambda: make_chat_request(
        tools=[make_tool(f"f{i}", {"properties": make_wide_object(5, {})}) for i in range(120_000)]
    ),
    "a large tool": lambda: make_chat_request(tools=[make_tool("f", {"a": make_small_objects()})]),
    "costly tools": lambda: make_chat_request(
        tools=[make_tool(f"f{i}", {"properties": {"a": {"pattern": f"a.{{{i}}}$"}}}) for i in range(20, 200)]
    ),
    "a large schema": lambda: make_schema_request(
        {"properties": make_wide_object(JSON_VALUE_COUNT // 2, {"type": "string"})}
    ),
    "a large enum": lambda: make_schema_request({"enum": [f"{i:020}" for i in range(JSON_VALUE_COUNT)]}),
    "stops and choices": lambda: make_chat_request(
        n=128, stop=[f"{i:04096}" for i in range(256)], logit_bias=[[1, 1]] * 4096
    ),
}
OTHER_REQUESTS: dict[str, tuple[str, Callable[[], Json]]] = {
    "token ids": ("/completion", lambda: {"prompt": [1] * JSON_VALUE_COUNT}),
    "many texts": ("/completion", lambda: {"prompt": [1, *[""] * JSON_VALUE_COUNT], "n_predict": 0}),
    "many prompts": ("/completion", lambda: {"prompt": ["a b " * 100_000] * 128, "n_predict": 0}),
    "tokenize": ("/tokenize", lambda: {"content": "~" * (8 * MIB)}),
    "detokenize": ("/detokenize", lambda: {"tokens": [300] * JSON_VALUE_COUNT}),
}
IMAGE_REQUESTS: dict[str, Callable[[], Json]] = {
    "largest PNG images": lambda: make_image_request(8, 8192, "LA", "PNG"),
    "largest JPEG images": lambda: make_image_request(8, 8192, "CMYK", "JPEG", progressive=True),
    "largest WebP images": lambda: make_image_request(8, 8192, "RGBA", "WEBP", lossless=True, method=0),
}


def measure_request(route: str, body: bytes, flags: list[object], spare_mib: int | None) -> str:
    with Server(make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl"), "-c", 128_000, *flags) as server:
        if spare_mib:
            server.limit_memory(spare_mib)
        idle_mib, start = server.get_resident_mib(peak=True), time.monotonic()
        response = server.send(route, body)
        seconds, peak = time.monotonic() - start, server.get_resident_mib(peak=True) - idle_mib
    message = "" if response.status == 200 else response.json()["error"]["message"]
    return f"{seconds:5.2f} s {peak:5.0f} MiB  {response.status} {message:.90}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the requests whose names contain one of these")
    parser.add_argument("--template", type=Path, help="a published chat template; slower to render than the test one")
    parser.add_argument("--spare", type=int, metavar="MIB", help="memory limit, in MiB above the idle server's usage")
    arguments = parser.parse_args()
    flags: list[object] = ["--chat-template-file", arguments.template] if arguments.template else []
    requests = {
        name: (CHAT, make_body) for name, make_body in (CHAT_REQUESTS | IMAGE_REQUESTS).items()
    } | OTHER_REQUESTS
    for name, (route, make_body) in requests.items():
        if not arguments.names or any(part in name for part in arguments.names):
            body = json.dumps(make_body(), separators=(",", ":")).encode()
            print(f"{name:24}", measure_request(route, body, flags, arguments.spare), flush=True)


if __name__ == "__main__":
    main()
