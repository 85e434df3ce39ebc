"""A Hub that is overloaded, denies access, is unreachable or fails during an update."""

import json
import re
import socket
import time

import pytest

from support.pull_helpers import CONTENT, FILE, REPO, find_cached_fallback, get_error_line, get_pulled_paths

RETRY_IMMEDIATELY = {"Retry-After": "0"}


def inject_responses(hub, target, responses):
    """Serves `responses` to the first requests whose role is `target` or whose path contains it.

    Returns a list that collects the time of every matching request.
    """
    pending, request_times = list(responses), []

    def intercept(role, path):
        if target != role and target not in path:
            return None
        request_times.append(time.monotonic())
        return pending.pop(0) if pending else None

    hub.intercept = intercept
    return request_times


def parse_retry_delays(result):
    return [float(seconds) for seconds in re.findall(r"retry \d of \d in ([\d.]+) s", result.stderr)]


@pytest.mark.parametrize("target", ["/revision/", "/tree/", "/resolve/", "storage"])
def test_download_retries_transient_http_errors(hub, run_pull, target):
    inject_responses(hub, target, [(status, b"", RETRY_IMMEDIATELY) for status in (429, 500, 502, 503, 408)])
    result = run_pull(REPO)
    assert get_pulled_paths(result)[0].read_bytes() == CONTENT
    assert parse_retry_delays(result) == [0] * 5


@pytest.mark.parametrize(
    ("responses", "expected"),
    [
        ([(503, b"", {}), (429, b"", {"Retry-After": "soon", "RateLimit": '"api";r=7;t=200'})], [0.5, 1]),
        ([(429, b"", {"retry-after": "1"})], [1]),
        ([(503, b"", {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"})], [0]),
        ([(429, b"", {"RateLimit": '"api"; r=0; t=0', "Retry-After": "200"})], [1]),
        ([(0, b"", {})], [0.5]),
    ],
    ids=["back-off", "seconds", "date", "rate limit", "disconnect"],
)
def test_download_retry_delays(hub, run_pull, responses, expected):
    request_times = inject_responses(hub, "/revision/", responses)
    result = run_pull(REPO)
    assert get_pulled_paths(result)
    assert parse_retry_delays(result) == expected
    assert request_times[-1] - request_times[0] >= sum(expected)


@pytest.mark.parametrize("target", ["/revision/", "storage"])
@pytest.mark.parametrize(
    ("retry_after", "attempt_count"), [("0", 6), ("3600", 1), ("9" * 30, 1), ("Fri, 01 Jan 2100 00:00:00 GMT", 1)]
)
def test_download_retries_are_bounded(hub, run_pull, target, retry_after, attempt_count):
    request_times = inject_responses(hub, target, [(429, b"", {"Retry-After": retry_after})] * 10)
    message = get_error_line(run_pull(REPO))
    assert "status 429 and asks to wait" in message
    assert "cannot reach" not in message
    assert len(request_times) == attempt_count


def test_run_uses_cached_copy_without_waiting_when_rate_limited(hub, hf_home, run_pull):
    cached = get_pulled_paths(run_pull(REPO))
    inject_responses(hub, "hub", [(429, b"", {"Retry-After": "60"})])
    assert [find_cached_fallback(hub, hf_home)] == cached


@pytest.mark.parametrize("target", ["/revision/", "storage"])
@pytest.mark.parametrize(("status", "token"), [(401, ""), (403, ""), (403, "hf_abc"), (404, "hf_abc")])
def test_download_does_not_retry_client_error_or_report_it_as_network_error(hub, run_pull, target, status, token):
    request_times = inject_responses(hub, target, [(status, b'{"error": "Refused."}', RETRY_IMMEDIATELY)])
    result = run_pull(REPO, HF_TOKEN=token)
    assert f"status {status}" in get_error_line(result)
    assert "cannot reach" not in result.stderr
    assert len(request_times) == 1


def test_download_reports_unreachable_hub_and_run_uses_cache(hub, hf_home, run_pull):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        unreachable_endpoint = f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}"
        result = run_pull(REPO, HF_ENDPOINT=unreachable_endpoint)
        assert re.search("cannot reach .* -m PATH", get_error_line(result))
        assert parse_retry_delays(result) == []
        cached = get_pulled_paths(run_pull(REPO))
        assert "cannot reach" in get_error_line(run_pull(REPO, HF_ENDPOINT=unreachable_endpoint))
        assert [find_cached_fallback(hub, hf_home, HF_ENDPOINT=unreachable_endpoint)] == cached


def test_download_retries_without_token_when_token_is_expired(hub, run_pull):
    hub.expired_token = "hf_old"
    result = run_pull(REPO, HF_TOKEN="hf_old")
    assert get_pulled_paths(result)[0].read_bytes() == CONTENT
    assert "without the token" in result.stderr
    assert [header for _, header in hub.authorizations if header] == ["Bearer hf_old"]

    hub.token = "hf_new"
    assert "renew your token" in get_error_line(run_pull(f"{REPO}:Q8_0", HF_TOKEN="hf_old"))


@pytest.mark.parametrize(("value", "is_sent"), [("1", False), ("True", False), ("ON", False), ("0", True), ("2", True)])
def test_implicit_token_can_be_disabled(hub, hf_home, run_pull, value, is_sent):
    def collect_authorization_headers(*flags, **environment_overrides):
        hub.authorizations.clear()
        assert get_pulled_paths(run_pull(REPO, *flags, HF_HUB_DISABLE_IMPLICIT_TOKEN=value, **environment_overrides))
        return {header for role, header in hub.authorizations if role == "hub"}

    hf_home.mkdir()
    (hf_home / "token").write_text("hf_file")
    assert collect_authorization_headers() == {"Bearer hf_file" if is_sent else None}
    assert collect_authorization_headers(HF_TOKEN="hf_variable") == {"Bearer hf_variable" if is_sent else None}
    assert collect_authorization_headers("-hft", "hf_flag") == {"Bearer hf_flag"}


SHARDS = [f"model-0000{part}-of-00002.safetensors" for part in (1, 2)]
CONFIG_FILES = {
    "config.json": b'{"model_type": "lfm2"}',
    "model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode(),
}
LAYOUTS = {
    "one file": [FILE],
    "split": [f"Tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)],
    "mmproj": [FILE, "mmproj-Tiny-F16.gguf"],
    "shards": ["tokenizer.json", *SHARDS],
}


def publish_version(hub, names, version):
    hub.repositories[REPO] = CONFIG_FILES | {name: f"{version} {name}".encode() for name in names}


def read_versions(result, names):
    path = get_pulled_paths(result)[0]
    directory = path if path.is_dir() else path.parent
    return {(directory / name).read_text().split()[0] for name in names}


@pytest.mark.parametrize("fault", ["truncated", "corrupt", "forbidden"])
@pytest.mark.parametrize("names", LAYOUTS.values(), ids=LAYOUTS)
def test_update_keeps_previous_snapshot_when_last_file_fails(hub, hf_home, run_pull, names, fault):
    publish_version(hub, names, "old")
    old_paths, old_commit = get_pulled_paths(run_pull(REPO)), hub.compute_commit_hash(REPO)
    publish_version(hub, names, "new")
    last_content = hub.repositories[REPO][names[-1]]
    responses = {
        "truncated": [
            (200, last_content[:5], {"Content-Length": str(len(last_content))}),
            *[(503, b"", RETRY_IMMEDIATELY)] * 6,
        ]
    }
    responses |= {"corrupt": [(200, last_content[::-1], {})], "forbidden": [(403, b"", {})]}
    inject_responses(hub, names[-1], responses[fault])

    assert "cannot fetch" in get_error_line(run_pull(REPO))
    result = run_pull(REPO, "--offline")
    assert get_pulled_paths(result) == old_paths
    assert read_versions(result, names) == {"old"}
    assert next(hf_home.rglob("refs/main")).read_text() == old_commit
    assert read_versions(run_pull(REPO), names) == {"new"}


@pytest.mark.parametrize(("layout", "missing_index"), [("split", -1), ("mmproj", -1), ("shards", -1), ("shards", 0)])
def test_partial_snapshot_does_not_shadow_complete_snapshot(hub, hf_home, run_pull, layout, missing_index):
    """huggingface_hub moves refs/main first, and links each file as it arrives."""
    names = LAYOUTS[layout]
    publish_version(hub, names, "old")
    old_paths = get_pulled_paths(run_pull(REPO))
    publish_version(hub, names, "new")
    assert get_pulled_paths(run_pull(REPO)) != old_paths
    next(hf_home.rglob(f"{hub.compute_commit_hash(REPO)}/{names[missing_index]}")).resolve().unlink()
    inject_responses(hub, names[missing_index], [(403, b"", {})])
    assert "status 403" in get_error_line(run_pull(REPO))
    assert get_pulled_paths(run_pull(REPO, "--offline")) == old_paths


def test_snapshot_is_incomplete_when_mmproj_is_missing(hub, run_pull):
    publish_version(hub, LAYOUTS["mmproj"], "old")
    assert get_pulled_paths(run_pull(REPO, "--no-mmproj"))
    inject_responses(hub, "mmproj", [(403, b"", {})])
    assert "status 403" in get_error_line(run_pull(REPO))
