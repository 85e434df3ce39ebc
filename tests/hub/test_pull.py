"""`runnel pull` against a mock Hub, with huggingface_hub as the reference for the cache layout."""

import fcntl
import os
import resource
import ssl
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

from support.hub import compute_content_hash, run_mock_hub
from support.programs import find_program
from support.pull_helpers import CONTENT, FILE, REPO, find_cached_fallback, get_error_line, get_pulled_paths

HASH = compute_content_hash(FILE, CONTENT)
DIRECTORY_FILES = {
    "config.json": b"{}",
    "tokenizer.json": b'{"model": 1}',
    "chat_template.jinja": b"",
    "model.safetensors": CONTENT,
    "onnx/model.onnx": b"unwanted",
    "training_args.bin": b"unwanted",
}


@pytest.fixture
def blob_directory(hf_home):
    return hf_home / "hub" / "models--acme--Tiny-GGUF" / "blobs"


def write_partial_blob(blob_directory, content):
    blob_directory.mkdir(parents=True)
    (blob_directory / f"{HASH}.incomplete").write_bytes(content)


def run_huggingface_hub(hub, hf_home, code):
    command = [sys.executable, "-c", f"import huggingface_hub as hf\n{code}"]
    result = subprocess.run(command, env=hub.make_environment(hf_home), capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_cache_is_interoperable_with_huggingface_hub(hub, hf_home, run_pull):
    hub.repositories["acme/Plain"] = DIRECTORY_FILES
    [runnel_path] = get_pulled_paths(run_pull(REPO))
    assert runnel_path.read_bytes() == CONTENT
    assert os.readlink(runnel_path) == f"../../blobs/{HASH}"

    offline, online, warnings, snapshot_path = run_huggingface_hub(
        hub,
        hf_home,
        f"print(hf.hf_hub_download({REPO!r}, {FILE!r}, local_files_only=True))\n"
        f"print(hf.hf_hub_download({REPO!r}, {FILE!r}))\n"
        "print(hf.scan_cache_dir().warnings)\n"
        "print(hf.snapshot_download('acme/Plain'))",
    )
    assert (offline, online, warnings) == (str(runnel_path), str(runnel_path), "[]")
    assert [download.path for download in hub.downloads].count(FILE) == 1

    hub.downloads.clear()
    assert (
        get_pulled_paths(run_pull("acme/Plain"))
        == get_pulled_paths(run_pull("acme/Plain", "--offline"))
        == [Path(snapshot_path)]
    )
    assert hub.downloads == []


QUANT_NAMES = ["BF16", "F16", "QAD-Q4_0", "Q4_0", "Q4_K_M", "Q8_0", "UD-Q4_K_XL", "IQ4_XS"]


@pytest.mark.parametrize(
    ("available", "tag", "expected"),
    [
        (QUANT_NAMES, "", "Q4_K_M"),
        (QUANT_NAMES, ":latest", "Q4_K_M"),
        (QUANT_NAMES, ":F16", "F16"),
        (QUANT_NAMES, ":bf16", "BF16"),
        (QUANT_NAMES, ":q4_0", "Q4_0"),
        (QUANT_NAMES, ":QAD-Q4_0", "QAD-Q4_0"),
        (QUANT_NAMES, ":UD-Q4_K_XL", "UD-Q4_K_XL"),
        (QUANT_NAMES, ":Q4_K_XL", "UD-Q4_K_XL"),
        (["Q8_0", "UD-IQ1_M", "UD-Q4_K_M"], "", "UD-Q4_K_M"),
        (["Q8_0", "UD-IQ1_M", "UD-Q4_K_M"], ":iq1_m", "UD-IQ1_M"),
        (["UD-Q4_K_M", "Q4_K_M"], "", "Q4_K_M"),
        (["UD-Q4_K_M", "Q4_K_M"], ":Q4_K_M", "Q4_K_M"),
        (["F16", "Q4_K_M", "QAD-Q4_0"], ":Q4_0", "QAD-Q4_0"),
        (["F16", "QAD-Q4_0"], "", "QAD-Q4_0"),
        (["BF16", "Q8_0"], "", "Q8_0"),
        (["F16"], "", "F16"),
        (["DSpark-Q4_K_M", "imatrix", "Q8_0"], "", "Q8_0"),
        (["DSpark-F16"], "", "DSpark-F16"),
        (["Q4_0-hip", "Q4_0"], ":Q4_0", "Q4_0"),
        (["Q4_0-hip", "Q4_0"], ":Q4_0-hip", "Q4_0-hip"),
        (["350M-Q4_0", "1.2B-Q4_0"], ":350M-Q4_0", "350M-Q4_0"),
        (["v2.q4_0", "v2_q8_0"], ":Q8_0", "v2_q8_0"),
    ],
)
def test_pull_selects_one_file_by_tag(hub, run_pull, available, tag, expected):
    hub.repositories[REPO] = {f"Tiny-{name}.gguf": name.encode() for name in available}
    [path] = get_pulled_paths(run_pull(REPO + tag))
    assert path.read_text() == expected
    assert len(hub.downloads) == 1


@pytest.mark.parametrize("tag", ["F16", "UD-Q4_K_M", "Q4_K", "Q4_XS"])
def test_pull_rejects_partially_matching_tag(hub, run_pull, tag):
    hub.repositories[REPO] = {f"Tiny-{name}.gguf": b"x" for name in ["BF16", "QAD-Q4_0", "Q4_K_M", "IQ4_XS"]}
    assert f"no {tag} file; the repository has BF16, IQ4_XS, Q4_K_M, QAD-Q4_0" in get_error_line(
        run_pull(f"{REPO}:{tag}")
    )


def test_pull_suggests_qad_file_only_on_untagged_download(hub, run_pull):
    hub.repositories[REPO] = {f"Tiny-{name}.gguf": name.encode() for name in QUANT_NAMES}
    assert f"{REPO}:QAD-Q4_0" in run_pull(REPO).stderr
    assert run_pull(REPO).stderr == ""
    assert "QAD" not in run_pull(f"{REPO}:Q8_0").stderr


@pytest.mark.parametrize(("tag", "mmproj"), [("F16", "F16"), ("BF16", "F16"), ("Q4_0", "Q8_0")])
def test_pull_downloads_matching_mmproj(hub, run_pull, tag, mmproj):
    names = [f"VL-450M-{name}" for name in ["F16", "BF16", "Q4_0"]]
    names += [f"mmproj-VL-{size}-{name}" for size in ["3B", "450m"] for name in ["F16", "Q8_0"]]
    hub.repositories[REPO] = {f"{name}.gguf": name.encode() for name in names}
    assert [path.stem for path in get_pulled_paths(run_pull(f"{REPO}:{tag}", "--no-mmproj"))] == [f"VL-450M-{tag}"]
    assert [path.stem for path in get_pulled_paths(run_pull(f"{REPO}:{tag}"))] == [
        f"VL-450M-{tag}",
        f"mmproj-VL-450m-{mmproj}",
    ]


def test_pull_downloads_all_shards_from_paginated_listing(hub, run_pull):
    shards = {f"Q8 é #1/Tiny-Q8_0-0000{i}-of-00003.gguf": bytes([i]) for i in (1, 2, 3)}
    hub.repositories[REPO] |= shards
    hub.page_size = 2
    [first] = get_pulled_paths(run_pull(REPO, "-hff", list(shards)[1]))
    assert first.name == "Tiny-Q8_0-00001-of-00003.gguf"
    assert [path.read_bytes() for path in sorted(first.parent.iterdir())] == list(shards.values())

    del hub.repositories[REPO][list(shards)[2]]
    assert get_pulled_paths(run_pull(f"{REPO}:Q8_0", "--offline")) == [first]
    assert "00003-of-00003.gguf is missing" in get_error_line(run_pull(f"{REPO}:Q8_0"))


def test_pull_downloads_directory_when_repository_has_no_gguf(hub, run_pull):
    hub.repositories[REPO] = DIRECTORY_FILES
    assert "not as Q4_K_M" in get_error_line(run_pull(f"{REPO}:Q4_K_M"))
    [directory] = get_pulled_paths(run_pull(f"https://huggingface.co/{REPO}:Q4_0"))
    expected = {name: content for name, content in DIRECTORY_FILES.items() if content != b"unwanted"}
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == expected


def test_pull_resumes_after_disconnect(hub, run_pull):
    hub.edit_body = lambda body: body[:500_000]
    assert get_pulled_paths(run_pull(REPO))[0].read_bytes() == CONTENT
    assert [download.range for download in hub.downloads] == [None, "bytes=500000-", "bytes=1000000-"]


def test_incomplete_download_is_not_used_and_resumes_on_next_run(hub, run_pull):
    hub.repositories[REPO] = {"Tiny-Q4_0.gguf": b"text", "mmproj-Tiny-F16.gguf": CONTENT}
    hub.edit_body = lambda body: body[:1000] if body in (b"text", CONTENT) else b""
    message = get_error_line(run_pull(REPO))
    assert "again to resume" in message
    assert "secret" not in message
    assert "offline" in get_error_line(run_pull(REPO, "--offline"))

    hub.edit_body = lambda body: body
    hub.downloads.clear()
    assert get_pulled_paths(run_pull(REPO))[1].read_bytes() == CONTENT
    assert [download.range for download in hub.downloads] == ["bytes=1000-"]


@pytest.mark.parametrize(
    ("partial", "supports_range", "expected_ranges"),
    [
        (CONTENT[:1000], False, ["bytes=1000-"]),
        (b"damaged", True, ["bytes=7-", None]),
        (CONTENT, True, []),
        (CONTENT + b"more", True, [None]),
    ],
    ids=["no ranges", "corrupt", "complete", "too long"],
)
def test_pull_resumes_or_discards_partial_blob(hub, run_pull, blob_directory, partial, supports_range, expected_ranges):
    write_partial_blob(blob_directory, partial)
    hub.supports_range = supports_range
    assert get_pulled_paths(run_pull(REPO))[0].read_bytes() == CONTENT
    assert [download.range for download in hub.downloads] == expected_ranges
    assert [path.name for path in blob_directory.iterdir()] == [HASH]


@pytest.mark.parametrize("files", [{FILE: CONTENT}, DIRECTORY_FILES], ids=["SHA-256", "SHA-1"])
def test_pull_leaves_no_file_when_checksum_mismatches(hub, run_pull, blob_directory, files):
    hub.repositories[REPO] = files
    hub.edit_body = lambda body: body[::-1]
    assert "checksum" in get_error_line(run_pull(REPO))
    assert [path for path in blob_directory.parent.rglob("*") if not path.is_dir()] == []


def test_pull_rejects_body_larger_than_listed_size(hub, run_pull):
    hub.edit_body = lambda body: body + b"more"
    assert f"more than the {len(CONTENT)} bytes" in get_error_line(run_pull(REPO))


@pytest.mark.parametrize(
    ("edit", "expected_error"),
    [
        ({"path": "../../../../Tiny-Q4_0.gguf"}, "not a path inside"),
        ({"path": "{outside}/Tiny-Q4_0.gguf"}, "not a path inside"),
        ({"lfs": {"oid": "../../../x"}}, "checksum was expected"),
        ({"lfs": {"oid": "*" * 64}}, "gated"),
        ({"size": -1}, "size of -1"),
        ({"size": 2**44}, "not enough disk space"),
        ({"size": "big"}, "expected form"),
    ],
)
def test_pull_downloads_nothing_when_listing_is_invalid(hub, run_pull, tmp_path, edit, expected_error):
    edit = {key: value.format(outside=tmp_path) if key == "path" else value for key, value in edit.items()}
    hub.edit_entry = lambda entry: entry["path"] == FILE and entry.update(edit)
    assert expected_error in get_error_line(run_pull(REPO))
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


def test_pull_fails_and_publishes_no_model_when_write_fails(run_pull, blob_directory):
    result = run_pull(REPO, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)))
    assert "cannot write" in get_error_line(result)
    assert [path.name for path in blob_directory.iterdir()] == [f"{HASH}.incomplete"]


@pytest.mark.parametrize("name", ["Tiny", "a/b/c", "../Tiny", "acme/..", "acme/a b", "a--b/c", ""])
def test_pull_rejects_invalid_name_before_any_request(hub, run_pull, name):
    assert "OWNER/NAME" in get_error_line(run_pull(name))
    assert hub.authorizations == []


@pytest.mark.parametrize("source", ["variable", "flag", "utf-8", "utf-8-sig", "utf-16"])
def test_token_is_sent_to_hub_but_not_to_storage(hub, hf_home, run_pull, source):
    hub.token = "hf_abc"
    assert "HF_TOKEN" in get_error_line(run_pull(REPO))
    hub.authorizations.clear()
    if source.startswith("utf"):
        hf_home.mkdir(exist_ok=True)
        (hf_home / "token").write_bytes("hf_abc\r\n".encode(source))
    flags = ["-hft", "hf_abc"] if source == "flag" else []
    assert get_pulled_paths(run_pull(REPO, *flags, HF_TOKEN="hf_abc" if source == "variable" else ""))
    assert set(hub.authorizations) == {("hub", "Bearer hf_abc"), ("storage", None)}


def test_cache_is_used_when_offline_or_hub_is_unavailable(hub, hf_home, run_pull):
    assert "offline mode" in get_error_line(run_pull(REPO, HF_HUB_OFFLINE="1"))
    assert hub.authorizations == []
    cached = get_pulled_paths(run_pull(REPO))

    hub.authorizations.clear()
    assert get_pulled_paths(run_pull(REPO, HF_HUB_OFFLINE="TRUE")) == cached
    assert hub.authorizations == []

    hub.listing_status = 503
    assert "status 503" in get_error_line(run_pull(REPO))
    assert get_pulled_paths(run_pull(REPO, "--offline")) == cached
    assert find_cached_fallback(hub, hf_home) == cached[0]
    assert "status 503" in get_error_line(run_pull(f"{REPO}:Q8_0"))


def test_pull_downloads_only_changed_files_of_new_commit(hub, run_pull):
    [old] = get_pulled_paths(run_pull(REPO))
    hub.repositories[REPO]["Tiny-Q8_0.gguf"] = b"new"
    [other] = get_pulled_paths(run_pull(f"{REPO}:Q8_0"))
    assert other.parent.name == hub.compute_commit_hash(REPO) == (other.parents[2] / "refs" / "main").read_text()
    assert get_pulled_paths(run_pull(f"{REPO}:Q4_K_M", "--offline")) == [old]
    assert get_pulled_paths(run_pull(REPO)) == [other.parent / FILE]
    assert [download.path for download in hub.downloads] == [FILE, "Tiny-Q8_0.gguf"]


def test_concurrent_pulls_download_once(hub, hf_home):
    lock = hf_home / "hub" / ".locks" / "models--acme--Tiny-GGUF" / f"{HASH}.lock"
    lock.parent.mkdir(parents=True)
    command, pipes = [find_program("runnel"), "pull", REPO], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with lock.open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        processes = [subprocess.Popen(command, env=hub.make_environment(hf_home), text=True, **pipes) for _ in range(3)]
        assert all("waiting for another download" in process.stderr.readline() for process in processes)
        assert hub.downloads == []
    assert [Path(process.communicate(timeout=30)[0].strip()).read_bytes() == CONTENT for process in processes] == [
        True
    ] * 3
    assert len(hub.downloads) == 1


@pytest.mark.parametrize(
    ("environment_overrides", "expected_directory"),
    [
        ({"HF_HUB_CACHE": "~/a", "HUGGINGFACE_HUB_CACHE": "~/b"}, "a"),
        ({"LLAMA_CACHE": "~/l", "HF_HUB_CACHE": "~/a"}, "l"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"HF_HOME": ""}, ".cache/huggingface/hub"),
    ],
)
def test_cache_directory_follows_environment_variables(run_pull, tmp_path, environment_overrides, expected_directory):
    assert (
        get_pulled_paths(run_pull(REPO, HOME=str(tmp_path), **environment_overrides))[0].parents[3]
        == tmp_path / expected_directory
    )


def test_certificates_are_verified_against_configured_ca_bundle(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    openssl_command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*openssl_command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with run_mock_hub(tls) as hub:
        hub.repositories[REPO] = {FILE: b"x"}
        for variable in ["UNRELATED", "SSL_CERT_FILE", "CURL_CA_BUNDLE"]:
            env = hub.make_environment(tmp_path / variable, **{variable: str(certificate)})
            result = subprocess.run([find_program("runnel"), "pull", REPO], env=env, capture_output=True, text=True)
            assert "certificate" in get_error_line(result) if variable == "UNRELATED" else get_pulled_paths(result)


def test_progress_bar_is_drawn_only_on_terminal(hub, run_pull, tmp_path):
    assert run_pull(REPO).stderr == f"downloading {FILE} (1.2 MiB)\n"
    terminal_output = pexpect.run(
        f"'{find_program('runnel')}' pull {REPO}", env=hub.make_environment(tmp_path / "other"), timeout=30
    )
    assert b"100% [================] 1.2 MiB" in terminal_output
