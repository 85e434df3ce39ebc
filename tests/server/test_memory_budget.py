"""Requests that exceed the memory budget, and their effect on concurrent requests."""

import contextlib
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.models import make_gguf_file, make_mmproj_file
from support.server import CHAT, Response, Server, extract_choices, make_image_part, make_user_request, wait_until

MIB = 1 << 20
SEEDED_REQUEST = make_user_request("Hello.") | {"max_tokens": 400, "ignore_eos": True, "temperature": 1, "seed": 1}
KV_BYTES_PER_TOKEN = 512  # dense model: 2 attention layers, 1 KV head of size 64, F16
RESERVED_BYTES_METRIC = "runnel_memory_granted_bytes"


def parse_mib_sizes(message):
    return [float(size) for size in re.findall(r"([\d.]+) MiB", message)]


def hold_request_bodies(server, exit_stack, min_reserved_bytes):
    """Starts requests with incomplete bodies until the server has reserved `min_reserved_bytes` in total."""
    while (reserved_bytes := server.get_metrics()[RESERVED_BYTES_METRIC]) < min_reserved_bytes:
        exit_stack.enter_context(server.start_request("/tokenize", b" " * 60_000, {"Content-Length": MIB}))
        wait_until(
            lambda: server.get_metrics()[RESERVED_BYTES_METRIC] > reserved_bytes, "the body's memory reservation"
        )


def test_oversized_prompt_is_rejected_without_affecting_other_requests():
    with Server(make_gguf_file("dense"), "-c", 400_000) as server, ThreadPoolExecutor(3) as executor:
        expected = extract_choices(server.chat(SEEDED_REQUEST))
        server.limit_memory(150)
        futures = [executor.submit(server.chat, SEEDED_REQUEST) for _ in range(3)]
        response = server.send("/completion", {"prompt": [5] * 300_000})
        required_mib, available_mib = parse_mib_sizes(response.expect_error(400)["message"])
        assert (
            required_mib == pytest.approx(300_000 * KV_BYTES_PER_TOKEN / MIB, abs=1)
            and 50 < available_mib < required_mib
        )
        assert "Retry-After" not in response.headers
        assert [extract_choices(future.result()) for future in futures] == [expected] * 3


def test_prompt_waits_when_request_bodies_hold_memory():
    with Server(make_gguf_file("dense"), "-c", 8192, "--memory-budget", 8) as server:
        with contextlib.ExitStack() as bodies:
            hold_request_bodies(server, bodies, 5 * MIB)
            waiting = server.start_request("/completion", {"prompt": [5] * 7000, "n_predict": 1})
            server.wait_for_load(0, 1)
            assert server.chat(SEEDED_REQUEST, max_tokens=1)["usage"]["completion_tokens"] == 1
            server.wait_for_load(0, 1)
        with waiting:
            assert Response.read(waiting).status == 200


def test_concurrent_large_bodies_succeed_or_get_429():
    body = b'{"content": "a", "padding": [%s0]}' % (b"0," * 500_000)
    with Server(make_gguf_file("dense"), "--memory-budget", 60) as server, ThreadPoolExecutor(8) as executor:
        responses = list(executor.map(lambda _: server.send("/tokenize", body), range(8)))
        assert any(response.status == 200 for response in responses)
        for response in responses:
            assert response.status == 200 or (
                "for now" in response.expect_error(429)["message"] and response.headers["Retry-After"]
            )
        assert server.send("/tokenize", body).status == 200
        assert (
            "at most 60.0 MiB" in server.send("/tokenize", body.replace(b"0,", b"0,0,0,")).expect_error(400)["message"]
        )


def test_prefix_cache_is_evicted_when_request_needs_memory():
    with Server(make_gguf_file("dense"), "--memory-budget", 8) as server:
        for token in range(16):
            server.post("/completion", {"prompt": [token] * 1000, "n_predict": 1})
        cached_page_count = server.get_metrics()["runnel_kv_pages_cached"]
        assert cached_page_count * 32 * KV_BYTES_PER_TOKEN > 6 * MIB
        assert server.send("/tokenize", b'{"content": "a", "padding": [%s0]}' % (b"0," * 70_000)).status == 200
        assert 0 < server.get_metrics()["runnel_kv_pages_cached"] < cached_page_count / 2


@pytest.mark.parametrize("allocating_thread", ["engine", "request"])
def test_encoder_cache_is_evicted_when_request_needs_memory(allocating_thread):
    request_indices = itertools.count()

    def request_image_and_count_encodings():
        prefix = {"type": "text", "text": str(next(request_indices))}  # keeps the image out of the cached prefix
        server.chat(make_user_request([prefix, make_image_part(64)]), max_tokens=1)
        return server.get_metrics()["runnel_encoded_views_total"]

    with Server(make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl"), "-c", 8192, "--memory-budget", 8) as server:
        assert request_image_and_count_encodings() == 1
        with contextlib.ExitStack() as bodies:
            hold_request_bodies(server, bodies, 6 * MIB)
            assert request_image_and_count_encodings() == 1
            if allocating_thread == "engine":
                waiting = server.start_request("/completion", {"prompt": [5] * 3000, "n_predict": 1})
                wait_until(lambda: request_image_and_count_encodings() > 1, "the eviction of the embeddings")
            else:  # this body takes all remaining memory, so no other request can run until it finishes
                assert server.get_metrics()["runnel_kv_pages_cached"] > 0
                waiting = server.start_request("/tokenize", {"content": "a", "padding": [0] * 70_000})
                wait_until(lambda: server.get_metrics()["runnel_kv_pages_cached"] == 0, "the eviction of all caches")
        with waiting:
            assert Response.read(waiting).status == 200
        assert request_image_and_count_encodings() > 1


@pytest.mark.parametrize("route", ["/v1/completions", "/completion"])
def test_response_may_exceed_memory_budget(route):
    request = {"prompt": "Once", "max_tokens": 60, "n_probs": 100, "seed": 1, "temperature": 1, "ignore_eos": True}
    with Server(make_gguf_file("dense"), "--memory-budget", 30) as server:
        response = server.send(route, request | {"n": 80})
        assert (
            response.status == 200
            and len(response.text) > 30 * MIB
            and response.headers["Transfer-Encoding"] == "chunked"
        )
        multi_choice, single_choice = response.json(), server.post(route, request | {"seed": 80})
    if route == "/completion":
        assert multi_choice[79]["completion_probabilities"] == single_choice["completion_probabilities"]
    else:
        assert multi_choice["choices"][79] == single_choice["choices"][0] | {"index": 79}


def test_batch_is_split_when_scratch_allocation_fails():
    request = {"prompt": [5 + i % 50 for i in range(12_000)], "n_predict": 2, "n_probs": 1, "temperature": 0}
    flags = ("-c", 16384, "-t", 2, "--no-cache-prompt")
    with Server(make_gguf_file("dense"), *flags) as server:
        expected = server.post("/completion", request)["completion_probabilities"]
    with Server(make_gguf_file("dense"), *flags, "-ub", 12_000) as server:
        server.limit_memory(56)
        assert server.post("/completion", request)["completion_probabilities"] == expected
        assert server.get_metrics()["llamacpp:n_decode_total"] > 2


def test_memory_is_released_after_requests_finish(tmp_path):
    body = make_user_request("a") | {"max_tokens": 1, "chat_template_kwargs": {"a": [{"a": {}}] * 500_000}}
    with (
        Server(make_gguf_file("dense"), "--cache-ram", 0, "--cache-dir", tmp_path) as server,
        ThreadPoolExecutor(4) as executor,
    ):
        baseline_mib = server.get_resident_mib()
        list(executor.map(server.chat, [body] * 4))
        assert server.get_resident_mib(peak=True) > baseline_mib + 64
        wait_until(lambda: server.get_resident_mib() < baseline_mib + 24, "the memory to be returned")
        wait_until(lambda: server.get_metrics()[RESERVED_BYTES_METRIC] == 0, "all reservations to be released")


@pytest.mark.parametrize("available_mib", [None, 100])
def test_request_burst_succeeds(available_mib):
    with Server(make_gguf_file("dense")) as server, contextlib.ExitStack() as stack:
        if available_mib:
            server.limit_memory(available_mib)
        connections = [
            stack.enter_context(server.start_request(CHAT, SEEDED_REQUEST | {"max_tokens": 20, "seed": i}))
            for i in range(600)
        ]
        assert {Response.read(connection).status for connection in connections} == {200}


def test_image_decoding_stops_when_client_disconnects():
    parts = [make_image_part(4000 + i, detail="low") for i in range(30)]
    with Server(make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl"), "-c", 16384) as server:
        with server.start_request(CHAT, make_user_request(parts)):
            wait_until(lambda: server.get_metrics()[RESERVED_BYTES_METRIC] > 40 * MIB, "an image to be decoded")
            assert server.chat(make_user_request([make_image_part(8)]), max_tokens=1)["usage"]["completion_tokens"] == 1
        log_match = wait_until(
            lambda: re.search(r"(\d+) prompt tokens.*cancelled", server.read_log()), "the request to end"
        )
        assert int(log_match[1]) < 15 * 256
