"""--cache-dir: pages persist across restarts, match only the model that wrote them, and never change the output."""

import json
import os
import resource
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest

from support.adapters import make_random_lora_tensors, save_peft_directory
from support.checkpoints import run_runnel
from support.models import make_gguf_file, make_hf_directory, make_mmproj_file
from support.parity import make_random_tokens
from support.programs import find_program
from support.server import Server, extract_choices, make_image_part, make_user_request, wait_until

PAGE_SIZE = 32
PAGE_COUNT = 6
PROMPT = make_random_tokens(PAGE_COUNT * PAGE_SIZE + 5, seed=1)
WARNING = "warning: pages are not being saved"


@pytest.fixture
def cache_directory(tmp_path):
    return tmp_path / "new" / "mes pages"


def list_entries(cache_directory):
    """Returns the page files, newest first, which is prompt order for a single prompt."""
    return sorted(cache_directory.glob("*.runnel-kv"), key=lambda path: -path.lstat().st_mtime_ns)


def wait_for_entries(cache_directory, count):
    wait_until(lambda: len(list(cache_directory.glob("*.runnel-kv"))) >= count, f"{count} entries")


def run_completion(server, prompt=PROMPT, **fields):
    """Returns the tokens with their log-probabilities, and the cached prompt token count."""
    request = {"prompt": prompt, "n_predict": 8, "n_probs": 3, "temperature": 0, "ignore_eos": True}
    response = server.post("/completion", request | fields)
    return response["completion_probabilities"], response["timings"]["cache_n"]


def run_in_new_server(cache_directory, model=None, *flags, **fields):
    with Server(model or make_gguf_file("dense"), "--cache-dir", cache_directory, *flags) as server:
        result = run_completion(server, **fields)
        assert WARNING not in server.read_log()
        return result


@pytest.fixture(scope="module")
def expected_output(text_server):
    return run_completion(text_server, cache_prompt=False)[0]


@pytest.mark.parametrize(
    ("name", "drafter", "flags"),
    [
        ("dense", None, ()),
        ("llama", None, ()),
        ("lfm3", None, ("-ctk", "q8_0", "-ctv", "q8_0")),
        ("moe", "drafter-reduced", ("--spec-fixed",)),
    ],
)
def test_disk_cache_restores_identical_output_after_sigkill(cache_directory, name, drafter, flags):
    flags = (make_gguf_file(name), *flags, *(("-md", make_hf_directory(drafter)) if drafter else ()), "-c", 1 << 20)
    unbounded_request = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True}
    with Server(*flags) as server:
        extended_prompt = (
            PROMPT + server.post("/completion", unbounded_request | {"n_predict": 100, "return_tokens": True})["tokens"]
        )
        expected = run_completion(server, extended_prompt, cache_prompt=False)[0]
    with (
        pytest.raises(AssertionError),  # Server asserts a clean exit
        Server(*flags, "--cache-dir", cache_directory) as killed_server,
        killed_server.start_request("/completion", unbounded_request),
    ):
        wait_for_entries(cache_directory, len(extended_prompt) // PAGE_SIZE)
        killed_server.process.kill()
    assert killed_server.process.returncode == -signal.SIGKILL
    actual, cached_token_count = run_in_new_server(cache_directory, *flags, "-t", 2, "-ub", 50, prompt=extended_prompt)
    assert actual == expected and cached_token_count > len(PROMPT)


def test_disk_cache_restores_pages_evicted_from_memory(cache_directory, expected_output):
    with Server(make_gguf_file("dense"), "--cache-dir", cache_directory, "--cache-ram", 0) as server:
        assert run_completion(server) == (expected_output, 0)
        wait_for_entries(cache_directory, PAGE_COUNT)
        actual, cached_token_count = run_completion(server)
        assert actual == expected_output and cached_token_count > (PAGE_COUNT - 1) * PAGE_SIZE
        metrics = server.get_metrics()
    assert (metrics["runnel_kv_pages_cached"], metrics["runnel_cached_prompt_tokens_total"]) == (0, cached_token_count)


def test_disk_cache_is_bypassed_when_cache_prompt_is_false(cache_directory):
    run_in_new_server(cache_directory, cache_prompt=False)
    assert list_entries(cache_directory) == []
    run_in_new_server(cache_directory)
    assert run_in_new_server(cache_directory, cache_prompt=False)[1] == 0


def test_disk_cache_permissions_are_owner_only(cache_directory):
    previous_umask = os.umask(0)
    try:
        run_in_new_server(cache_directory)
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (cache_directory, cache_directory.parent)} == {0o700}
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache_directory.iterdir()} == {0o600}


@pytest.mark.parametrize("is_directory", [False, True])
def test_disk_cache_hits_when_model_is_moved(cache_directory, tmp_path, is_directory):
    model, copy = (
        (make_hf_directory("dense"), shutil.copytree) if is_directory else (make_gguf_file("dense"), shutil.copy)
    )
    first = run_in_new_server(cache_directory, model)
    moved = run_in_new_server(cache_directory, copy(model, tmp_path / "another name"))
    assert moved[0] == first[0] and moved[1] > 0


def flip_bit_in_place(path, name):
    """Flips one bit of metadata key `name`, or of the last row of tensor `name`. Preserves file size and mtime."""
    before = path.stat()
    reader = gguf.GGUFReader(path, "r+")
    if name in reader.fields:
        reader.fields[name].parts[-1].view("u1")[0] ^= 1
    else:
        [tensor] = [tensor for tensor in reader.tensors if tensor.name.endswith(name)][-1:]
        tensor.data.reshape(-1).view("u1")[-4] ^= 1
    reader.data.flush()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("-m", "token_embd.weight"),
        ("-m", "lfm2.rope.freq_base"),
        ("-m", "lfm2.attention.layer_norm_rms_epsilon"),
        ("--mmproj", "ffn_up.weight"),
        ("-md", "attn_k.weight"),
    ],
)
def test_disk_cache_misses_when_model_file_is_modified_in_place(cache_directory, tmp_path, flag, name):
    files = {"-m": make_gguf_file("vl"), "--mmproj": make_mmproj_file("vl"), "-md": make_gguf_file("drafter")}
    files[flag] = changed = shutil.copy(files[flag], tmp_path / "copy.gguf")
    flags = [argument for pair in files.items() for argument in pair][1:]
    run_in_new_server(cache_directory, *flags)
    assert run_in_new_server(cache_directory, *flags)[1] > 0
    flip_bit_in_place(changed, name)
    assert run_in_new_server(cache_directory, *flags)[1] == 0


def test_disk_cache_has_separate_entries_for_each_numeric_setting(cache_directory, tmp_path):
    def make_adapter(name, seed, **config):
        return save_peft_directory(
            tmp_path / name, make_random_lora_tensors("dense", seed, modules="feed_forward"), **config
        )

    first, second, higher_alpha = (
        make_adapter("first", 1),
        make_adapter("second", 2),
        make_adapter("stronger", 1, lora_alpha=16),
    )
    settings = [(), ("--quantize", "Q8_0"), ("--quantize", "Q4_0"), ("-ctk", "q8_0"), ("-ctv", "q8_0")]
    settings += [("--lora", path) for path in (first, f"{first}:0.5", second, higher_alpha)]
    cold = [run_in_new_server(cache_directory, None, *flags) for flags in settings]
    assert [cached_token_count for _, cached_token_count in cold] == [0] * len(settings)
    for flags, (expected, _) in zip(settings, cold, strict=True):
        actual, cached_token_count = run_in_new_server(cache_directory, None, *flags)
        assert actual == expected and cached_token_count > 0


def test_disk_cache_misses_when_build_or_isa_differs(cache_directory, tmp_path, monkeypatch):
    run_in_new_server(cache_directory)
    executable = find_program("runnel").read_bytes()
    build_id_offset = executable.index(b"\x03\0\0\0GNU\0") + 8  # after the type and the name of an ELF note
    (rebuilt := tmp_path / "runnel").write_bytes(
        executable[:build_id_offset] + b"another " + executable[build_id_offset + 8 :]
    )
    rebuilt.chmod(0o700)
    with Server(make_gguf_file("dense"), "--cache-dir", cache_directory, runnel=rebuilt) as server:
        assert run_completion(server)[1] == 0
    monkeypatch.setenv("RUNNEL_ISA", "portable")
    assert run_in_new_server(cache_directory)[1] == 0


def test_disk_cache_skips_encoder_for_same_image_and_misses_for_another(cache_directory):
    def run_image_request(color):
        with Server(make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl"), "--cache-dir", cache_directory) as server:
            request = make_user_request([make_image_part(64, color), {"type": "text", "text": "river stone " * 40}])
            response = server.chat(request, max_tokens=4, logprobs=True)
            return (
                extract_choices(response),
                response["timings"]["cache_n"],
                server.get_metrics()["runnel_encoded_views_total"],
            )

    cold, warm, other = run_image_request(0), run_image_request(0), run_image_request(1)
    assert cold[1:] == other[1:] == (0, 1)
    assert warm[0] == cold[0] and warm[1] > 0 and warm[2] == 0


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 2
    path.write_bytes(content)


def replace_file(path, create):
    path.unlink()
    create(path)


CORRUPTIONS = {
    "empty": lambda path, _: path.write_bytes(b""),
    "truncated": lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
    "longer": lambda path, _: path.write_bytes(path.read_bytes() + b"\n"),
    "flipped": lambda path, _: flip_bit(path, -100),
    "version": lambda path, _: flip_bit(path, 12),
    "swapped": lambda path, other: path.write_bytes(other.read_bytes()),
    "fifo": lambda path, _: replace_file(path, os.mkfifo),
    "directory": lambda path, _: replace_file(path, os.mkdir),
    "link": lambda path, other: replace_file(path, lambda link: link.symlink_to(other)),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_disk_cache_misses_and_rewrites_corrupt_entries(cache_directory, expected_output, corruption):
    run_in_new_server(cache_directory)
    valid_entries = {path: path.read_bytes() for path in list_entries(cache_directory)}
    first, _, *later = valid_entries
    for path in later:
        CORRUPTIONS[corruption](path, first)
    actual, cached_token_count = run_in_new_server(cache_directory)
    assert actual == expected_output and PAGE_SIZE < cached_token_count <= 2 * PAGE_SIZE
    assert {path: path.read_bytes() for path in list_entries(cache_directory)} == valid_entries


def test_disk_cache_keeps_foreign_files_and_removes_stale_temporary_file(cache_directory):
    run_in_new_server(cache_directory)
    replace_file(conflicting_path := list_entries(cache_directory)[0], os.mkdir)
    replace_file(cache_directory / "runnel-kv.ledger", os.mkfifo)
    foreign_paths = [
        conflicting_path / "inside",
        *(cache_directory / name for name in ("notes.tmp", "a" * 64, "mine.runnel-kv")),
    ]
    for path in (*foreign_paths, cache_directory / "runnel-kv.tmp"):
        path.write_bytes(b"x" * 2**20)
        os.utime(path, (0, 0))
    run_in_new_server(cache_directory, None, "--cache-dir-size", 1, cache_prompt=False)
    assert not (cache_directory / "runnel-kv.tmp").exists()
    run_in_new_server(cache_directory, None, "--cache-dir-size", 1)
    assert conflicting_path.is_file()
    assert all(len(list(cache_directory.rglob(path.name))) == 1 for path in foreign_paths)


def test_disk_cache_entries_and_size_limit_are_shared_between_servers(cache_directory):
    flags = (make_gguf_file("dense"), "--cache-dir", cache_directory, "--cache-dir-size", 1)
    with Server(*flags) as first_server, Server(*flags) as second_server, ThreadPoolExecutor(4) as pool:
        expected = run_completion(first_server)[0]
        wait_for_entries(cache_directory, PAGE_COUNT)
        actual, cached_token_count = run_completion(second_server)
        assert actual == expected and cached_token_count > 0
        list(
            pool.map(
                lambda seed: run_completion((first_server, second_server)[seed % 2], make_random_tokens(500, seed)),
                range(2, 18),
            )
        )
        assert WARNING not in first_server.read_log() + second_server.read_log()
    assert 2**19 < sum(path.stat().st_size for path in list_entries(cache_directory)) <= 2**20


def test_disk_cache_is_shared_between_models_of_one_server(cache_directory, tmp_path):
    (models := tmp_path / "models").mkdir()
    for name in ("dense", "moe"):
        (models / f"{name}.gguf").symlink_to(make_gguf_file(name))
    with Server(None, "--models-dir", models, "--models-max", 1, "--cache-dir", cache_directory) as server:
        cold, warm = ([run_completion(server, model=name) for name in ("dense", "moe")] for _ in range(2))
    for before, after in zip(cold, warm, strict=True):
        assert before == (after[0], 0) and after[1] > 0


def test_disk_cache_is_refilled_from_memory_when_directory_is_deleted(cache_directory, expected_output):
    with Server(make_gguf_file("dense"), "--cache-dir", cache_directory) as server:
        run_completion(server)
        wait_for_entries(cache_directory, PAGE_COUNT)
        shutil.rmtree(cache_directory)
        assert run_completion(server, PROMPT + PROMPT)[1] > 0
    actual, cached_token_count = run_in_new_server(cache_directory)
    assert actual == expected_output and cached_token_count > (PAGE_COUNT - 1) * PAGE_SIZE


def test_disk_cache_warns_once_when_directory_cannot_be_created(tmp_path, expected_output):
    (tmp_path / "file").touch()
    with Server(make_gguf_file("dense"), "--cache-dir", tmp_path / "file" / "pages") as server:
        assert WARNING in server.read_log()
        assert [run_completion(server)[0] for _ in range(3)] == [expected_output] * 3
        assert server.read_log().count(WARNING) == 1


def test_disk_cache_warns_once_and_resumes_when_disk_is_full(cache_directory, expected_output):
    with Server(make_gguf_file("dense"), "--cache-dir", cache_directory) as server:
        _, hard_limit = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (8000, hard_limit))  # fits the log, not a page
        assert run_completion(server)[0] == expected_output
        wait_until(lambda: run_completion(server) and WARNING in server.read_log(), "the warning")
        assert list_entries(cache_directory) == []
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (hard_limit, hard_limit))
        run_completion(server, PROMPT + PROMPT)
        wait_for_entries(cache_directory, 2 * PAGE_COUNT)
        assert server.read_log().count(WARNING) == 1


def test_run_saves_pages_before_exit(cache_directory):
    def run_prompt():
        flags = ("-m", make_gguf_file("dense"), "--cache-dir", cache_directory, "-n", 8, "--temp", 0, "-t", 1)
        return run_runnel("run", *flags, "river stone " * 60, check=True).stdout

    cold = run_prompt()
    saved = {path: path.stat() for path in list_entries(cache_directory)}
    assert len(saved) >= 3 and run_prompt() == cold
    assert all(path.stat().st_mtime_ns > before.st_mtime_ns for path, before in saved.items())


def test_batch_reads_pages_saved_by_server(cache_directory, tmp_path):
    run_in_new_server(cache_directory)
    request = {
        "custom_id": "a",
        "method": "POST",
        "url": "/v1/completions",
        "body": {"prompt": PROMPT, "max_tokens": 1},
    }
    (requests := tmp_path / "in.jsonl").write_text(json.dumps(request))
    run_runnel(
        "batch", requests, "-o", tmp_path / "out.jsonl", "-m", make_gguf_file("dense"), "--cache-dir", cache_directory
    )
    usage = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > (PAGE_COUNT - 1) * PAGE_SIZE
