"""Soak test: concurrent mixed requests, images, disconnects and oversized requests under KV and memory pressure.

RUNNEL_SOAK_REQUESTS sets the number of requests.
"""

import json
import os
import random
import re
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

from support.models import make_gguf_file, make_mmproj_file
from support.programs import find_program
from support.server import CHAT, Server, extract_choices, make_image_part, make_user_request

REQUEST_COUNT = int(os.environ.get("RUNNEL_SOAK_REQUESTS", "128"))
DISTINCT_REQUEST_COUNT = min(max(REQUEST_COUNT // 8, 16), 400)
CLIENT_COUNT = 32
MAX_MEMORY_GROWTH_MIB = 8
BUDGET_MIB = 12

WORDS = ["the", "river", "mill", "town", "story", "rain", "weather", "fox", "dog", "home", "image", "evening"]
PREFIXES = ["", "the rain " * 4, "the rain " * 12, "the rain " * 12 + "the mill " * 8]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
REQUEST_VARIANTS = [
    {},
    {"max_tokens": 30, "ignore_eos": True},
    {"stop": ["e", "in"]},
    {"n": 3},
    {"cache_prompt": False},
    {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
    make_user_request([make_image_part(40), {"type": "text", "text": "the fox"}]),
    make_user_request([make_image_part(90), make_image_part(40)]),
]
KV_EXHAUSTING_VARIANT = {"n": 3, "max_tokens": 90, "ignore_eos": True}
OVERSIZED_REQUESTS = [
    make_user_request([make_image_part(4000)]),
    make_user_request("the rain " * 2000),
    make_user_request("a") | {"padding": [0] * 250_000},
    b" " * ((BUDGET_MIB + 1) << 20),
]


def make_request(rng, variant):
    prompt = rng.choice(PREFIXES) + " ".join(rng.choices(WORDS, k=rng.randint(1, 5)))
    sampling = {"temperature": rng.choice([0, 1]), "seed": rng.randrange(1000), "max_tokens": rng.randint(1, 20)}
    return {"messages": [{"role": "user", "content": prompt}], "logprobs": True} | sampling | variant


def send_and_disconnect(server, rng, request):
    """Disconnects in the middle of the body or shortly after it, with either FIN or RST."""
    body = json.dumps(request | {"stream": rng.random() < 0.5}).encode()
    sent = body[: len(body) // 2] if rng.random() < 0.1 else body
    with server.start_request(CHAT, sent, {"Content-Length": len(body)}) as connection:
        if rng.random() < 0.5:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if sent == body and rng.random() < 0.5:
            connection.recv(1)
        else:
            time.sleep(rng.random() * 0.05)


def assert_no_leaked_pages(server):
    server.wait_for_load(0)
    metrics = server.get_metrics()
    assert metrics["runnel_kv_pages_used"] == 0
    assert metrics["runnel_kv_pages_allocated"] == metrics["runnel_kv_pages_cached"]


def test_server_output_and_memory_are_stable_under_load():
    variants = (
        KV_EXHAUSTING_VARIANT if i % 16 == 0 else REQUEST_VARIANTS[i % len(REQUEST_VARIANTS)]
        for i in range(DISTINCT_REQUEST_COUNT)
    )
    requests = [make_request(random.Random(i), variant) for i, variant in enumerate(variants)]
    model_arguments = (
        make_gguf_file("vl", "Q8_0"),
        "--mmproj",
        make_mmproj_file("vl"),
        "--image-max-tiles",
        1,
        "--image-max-tokens",
        4,
        "-c",
        256,
    )
    with Server(*model_arguments, "-np", 1, "--spec-type", "none") as server:
        expected = [extract_choices(server.chat(request, cache_prompt=False)) for request in requests]

    flags = ("--cache-ram", 1, "-t", 2, "--memory-budget", BUDGET_MIB)
    with Server(*model_arguments, *flags) as server, ThreadPoolExecutor(CLIENT_COUNT) as executor:

        def run_client(number):
            rng = random.Random(f"visit {number}")
            index = rng.randrange(DISTINCT_REQUEST_COUNT)
            if rng.random() < 0.2:
                send_and_disconnect(server, rng, rng.choice([requests[index]] * 9 + OVERSIZED_REQUESTS[:3]))
            elif rng.random() < 0.1:
                assert server.send(CHAT, rng.choice(OVERSIZED_REQUESTS)).status in (400, 429)
            else:
                send_request = rng.choice([server.chat, server.stream_chat])
                assert extract_choices(send_request(requests[index])) == expected[index], (
                    f"request {number}: {requests[index]}"
                )

        rss_mib = []
        for quarter in range(4):
            list(executor.map(run_client, range(quarter, REQUEST_COUNT, 4)))
            assert_no_leaked_pages(server)
            rss_mib.append(server.get_resident_mib())

        metrics = server.get_metrics()
        preemptions, cancelled = metrics["runnel_preemptions_total"], server.read_log().count("cancelled")
        print(
            f"{REQUEST_COUNT} requests, {preemptions:.0f} preemptions, {cancelled} cancelled, MiB by quarter: {rss_mib}"
        )
        assert preemptions > 0 and cancelled > 0 and metrics["runnel_cached_prompt_tokens_total"] > 0
        assert "status 400" in server.read_log() and metrics["runnel_encoded_views_total"] > 0
        if not re.search(rb"__[at]san_init", find_program("runnel").read_bytes()):  # sanitizers retain freed memory
            assert rss_mib[-1] <= rss_mib[0] + MAX_MEMORY_GROWTH_MIB
