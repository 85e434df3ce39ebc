"""Measures the server's CPU time and peak memory for one request, with one dimension scaled by 1, 10 and 100.

Usage: python benchmarks/request_growth.py [WORD...]     runs only the cases whose name contains a WORD
The small test vision model keeps the forward pass negligible. Each measurement uses a new server.
"""

import base64
import io
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.models import make_gguf_file, make_mmproj_file
from support.server import CHAT, Json, Server, make_user_request

SENTENCE = "Tell me a story about the river and the mill. "
SHORT_REQUEST: Json = make_user_request("Hello.") | {"max_tokens": 8, "ignore_eos": True, "temperature": 0}
LOOP_TEMPLATE = (
    "{% set s = namespace(v='') %}{% for i in range(turns or 1) %}{% set s.v = s.v ~ i %}{% endfor %}{{ s.v }}"
)


@dataclass
class Case:
    name: str
    size: int  # at scale 1
    make_request: Callable[[int], Json]
    route: str = CHAT
    status: int = 200
    flags: tuple[object, ...] = ()
    caches_prompt: bool = False  # prefill the prompt first, without compiling the tool grammar


def make_history_request(count: int) -> Json:
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": SENTENCE} for i in range(count + 1)]}


def make_tool_history_request(count: int) -> Json:
    """Returns a request with `count` tool calls in one message, and their results in reverse order."""
    tool_calls = [{"id": f"c{i}", "function": {"name": "f", "arguments": f'{{"a": {i}}}'}} for i in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "7"} for call in reversed(tool_calls)]
    return {"messages": [*SHORT_REQUEST["messages"], {"role": "assistant", "tool_calls": tool_calls}, *results]}


def make_object_schema(field_count: int, prefix: str = "") -> Json:
    properties = {f"{prefix}field{i}": {"type": ("string", "integer")[i % 2]} for i in range(field_count)}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def make_tools_request(count: int) -> Json:
    tools = [{"function": {"name": f"f{i}", "parameters": make_object_schema(1, f"t{i}")}} for i in range(count)]
    return SHORT_REQUEST | {"tools": tools, "tool_choice": "required", "max_tokens": 1}


def make_schema_request(schema: Json) -> Json:
    return SHORT_REQUEST | {
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    }


def make_image_request(count: int, pixel_count: int) -> Json:
    parts = []
    for seed in range(count):
        side_length, file = round(pixel_count**0.5), io.BytesIO()
        image = Image.frombytes("RGB", (8, 8), random.Random(seed).randbytes(192))
        image.resize((side_length, side_length)).save(file, "JPEG")
        url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        parts.append({"type": "image_url", "image_url": {"url": url, "detail": "low"}})
    return SHORT_REQUEST | make_user_request(parts)


def make_stop_request(count: int) -> Json:
    return SHORT_REQUEST | {"stop": [f"{i:04}" * 1000 for i in range(count)], "max_tokens": 100}


CASES = [
    Case("Messages, rendered", 1000, make_history_request, "/apply-template", flags=("-c", 1 << 20)),
    Case("Messages, rejected as too long", 1000, make_history_request, status=400, flags=("-c", 1024)),
    Case("Earlier calls and results, rendered", 100, make_tool_history_request, "/apply-template"),
    Case(
        "Iterations of a template loop",
        1000,
        lambda n: SHORT_REQUEST | {"chat_template_kwargs": {"turns": n}},
        "/apply-template",
        flags=("--chat-template", LOOP_TEMPLATE),
    ),
    Case("Bytes of text, tokenized", 50_000, lambda n: {"content": SENTENCE * (n // len(SENTENCE))}, "/tokenize"),
    Case("Bytes of one word, tokenized", 50_000, lambda n: {"content": "the" * (n // 3)}, "/tokenize"),
    Case("Tools, compiled", 2, make_tools_request, caches_prompt=True),
    Case("Properties of a schema", 100, lambda n: make_schema_request(make_object_schema(n))),
    Case("Values of an enum", 100, lambda n: make_schema_request({"enum": [f"value {i}" for i in range(n)]})),
    Case(
        "Choices, with a 4 MB schema",
        1,
        lambda n: make_schema_request(make_object_schema(9) | {"description": "a" * 4_000_000}) | {"n": n},
    ),
    Case("Stop strings of 4,000 bytes", 2, make_stop_request),
    Case("Entries of `logit_bias`", 40, lambda n: SHORT_REQUEST | {"logit_bias": {f"word {i}": 0.1 for i in range(n)}}),
    Case("Images", 1, lambda n: make_image_request(n, 10_000), flags=("--image-max-tokens", 16)),
    Case("Pixels of an image", 500_000, lambda n: make_image_request(1, n)),
    Case("Output tokens, streamed", 100, lambda n: SHORT_REQUEST | {"max_tokens": n, "stream": True}),
    Case(
        "Output tokens, with 5 `top_logprobs`",
        100,
        lambda n: SHORT_REQUEST | {"max_tokens": n, "logprobs": True, "top_logprobs": 5},
    ),
]


def get_cpu_seconds(server: Server) -> float:
    return time.clock_gettime(~server.process.pid << 3 | 2)  # the clock ID from clock_getcpuclockid(3)


def measure_case(case: Case, size: int) -> str:
    request = case.make_request(size)
    with Server(make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl"), "--spec-type", "none", *case.flags) as server:
        server.post(
            CHAT,
            request | {"tool_choice": "none"} if case.caches_prompt else make_schema_request(make_object_schema(1)),
        )
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets VmHWM
        resident, start_seconds = server.get_resident_mib(), get_cpu_seconds(server)
        response = server.send(case.route, request)
        seconds = get_cpu_seconds(server) - start_seconds
        if response.status != case.status:
            sys.exit(f"{case.name}, {size}: status {response.status}: {response.text[:200]}")
        peak = server.get_resident_mib(peak=True)
    return f"{1000 * seconds:,.0f} ms, {max(peak - resident, 0):.0f} MiB"


def main(*words: str) -> None:
    print("| Dimension | Base size | 1x | 10x | 100x |\n|---|---|---|---|---|")
    for case in CASES:
        if not words or any(word.lower() in case.name.lower() for word in words):
            cells = " | ".join(measure_case(case, case.size * factor) for factor in (1, 10, 100))
            print(f"| {case.name} | {case.size:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
