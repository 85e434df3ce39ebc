"""Caches are isolated by API key and by cache_salt."""

import pytest

from support.models import make_gguf_file, make_mmproj_file
from support.server import CHAT, Server, make_image_part, make_user_request

SECRET = "The PIN is 4821. " * 30
MESSAGES = make_user_request(SECRET)
API_KEY_FLAGS = ("--api-key", "first,second")


def post_with_key(server, key, path, body):
    response = server.send(path, body, {"Authorization": f"Bearer {key}"})
    assert response.status == 200, response.text
    return response.json()


def get_metric(server, name):
    text = server.send("/metrics", headers={"Authorization": "Bearer first"}).text
    return next(float(line.split()[-1]) for line in text.splitlines() if line.startswith(name))


def get_cached_tokens(server, key, **fields):
    usage = post_with_key(server, key, CHAT, MESSAGES | {"max_tokens": 1} | fields)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, MESSAGES | {"max_tokens": 1}),
        ("/v1/completions", {"prompt": SECRET, "max_tokens": 1}),
        ("/completion", {"prompt": SECRET, "n_predict": 1}),
        ("/v1/responses", {"input": SECRET, "max_output_tokens": 1}),
        ("/v1/messages", MESSAGES | {"max_tokens": 1}),
        ("/api/chat", MESSAGES | {"stream": False, "options": {"num_predict": 1}}),
        ("/api/generate", {"prompt": SECRET, "stream": False, "options": {"num_predict": 1}}),
    ],
)
def test_prefix_cache_is_scoped_by_key_and_salt(path, body):
    with Server(make_gguf_file("dense"), *API_KEY_FLAGS) as server:

        def is_cache_hit(key, **fields):
            before = get_metric(server, "runnel_cached_prompt_tokens_total")
            post_with_key(server, key, path, body | fields)
            return get_metric(server, "runnel_cached_prompt_tokens_total") > before

        scopes = [("first", None), ("second", None), ("first", "a"), ("first", "b"), ("second", "a")]
        assert [is_cache_hit(key, cache_salt=salt) for key, salt in scopes] == [False] * len(scopes)
        assert [is_cache_hit(key, cache_salt=salt) for key, salt in scopes] == [True] * len(scopes)
        assert not is_cache_hit("first", cache_prompt=False)


def test_disk_cache_is_scoped_by_key(tmp_path):
    flags = (make_gguf_file("dense"), *API_KEY_FLAGS, "--cache-dir", tmp_path)
    with Server(*flags) as server:
        get_cached_tokens(server, "first")
    with Server(*flags) as server:
        assert get_cached_tokens(server, "second") == 0
        assert get_cached_tokens(server, "first") > 0


def test_encoder_cache_is_scoped_by_key_and_skipped_without_cache_prompt():
    with Server(make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl"), *API_KEY_FLAGS) as server:
        counts = []
        for index, (key, uses_cache) in enumerate(
            [("first", False), ("first", True), ("first", True), ("second", True)]
        ):
            request = make_user_request([{"type": "text", "text": str(index)}, make_image_part(64)])
            post_with_key(server, key, CHAT, request | {"max_tokens": 1, "cache_prompt": uses_cache})
            counts.append(get_metric(server, "runnel_encoded_views_total"))
    assert counts == [1, 2, 2, 3]


def test_nothing_is_stored_when_cache_prompt_is_false():
    with Server(make_gguf_file("dense"), *API_KEY_FLAGS) as server:
        get_cached_tokens(server, "first", cache_prompt=False, n=2)
        assert get_metric(server, "runnel_kv_pages_cached") == 0
        assert get_cached_tokens(server, "first") == 0


def test_request_cannot_override_no_cache_prompt():
    with Server(make_gguf_file("dense"), *API_KEY_FLAGS, "--no-cache-prompt") as server:
        assert [get_cached_tokens(server, "first", cache_prompt=True) for _ in range(2)] == [0, 0]
        assert get_metric(server, "runnel_kv_pages_cached") == 0


def test_stored_responses_are_scoped_by_salt(text_server):
    request = {"input": "Hello.", "max_output_tokens": 1, "cache_salt": "a"}
    follow_up = request | {"previous_response_id": text_server.post("/v1/responses", request)["id"]}
    assert text_server.send("/v1/responses", follow_up).status == 200
    assert "not found" in text_server.send("/v1/responses", follow_up | {"cache_salt": "b"}).text
