"""Tests `runnel batch`: responses match the server, every line gets a result, and interrupted runs resume."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import zlib
from contextlib import contextmanager
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion
from PIL import Image

from support.adapters import make_random_lora_tensors, save_peft_directory
from support.checkpoints import HfCheckpoint
from support.models import make_gguf_file, make_hf_directory, make_mmproj_file
from support.programs import find_program
from support.server import CHAT, GREEDY, TIMEOUT_SECONDS, Server, make_image_part, make_user_request, wait_until

SYSTEM_PROMPT = "Find the name and the year in the text, and answer with nothing else. " * 6
VOLATILE_KEYS = {"id", "created", "created_at", "completed_at", "timings"}
# These keys depend on the prefix cache.
VOLATILE_KEYS |= {"prompt_tokens_details", "input_tokens_details", "cache_read_input_tokens", "input_tokens"}


def make_batch_request(custom_id, body, url=CHAT):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


# This request keeps the process running until the test stops it.
UNBOUNDED_REQUEST = make_batch_request("endless", make_user_request("Hi") | {"n": 128, "ignore_eos": True})


def make_requests(count):
    """Returns `count` requests with different max_tokens, so that they finish out of order."""
    messages = [
        [{"role": "system", "content": SYSTEM_PROMPT}, *make_user_request(f"Zoë, {1800 + i}")["messages"]]
        for i in range(count)
    ]
    return [
        make_batch_request(f"q{i}", GREEDY | {"messages": messages[i], "max_tokens": 9 - i % 7}) for i in range(count)
    ]


def remove_volatile_fields(value):
    """Removes the fields that differ between two responses to the same request."""
    if isinstance(value, dict):
        return {
            k: remove_volatile_fields(v)
            for k, v in value.items()
            if k not in VOLATILE_KEYS and not k.endswith("_duration")
        }
    return [remove_volatile_fields(item) for item in value] if isinstance(value, list) else value


class Batch:
    """Runs `runnel batch` on one input file and one output file."""

    def __init__(self, directory, environment):
        self.input, self.output = directory / "requêtes.jsonl", directory / "out.jsonl"
        self.model = make_gguf_file("dense")
        self.environment = environment

    def write_input(self, lines):
        encoded = [line if isinstance(line, bytes) else json.dumps(line, ensure_ascii=False).encode() for line in lines]
        self.input.write_bytes(b"".join(line + b"\n" for line in encoded))

    def make_command(self, *flags):
        arguments = ("batch", self.input, "-o", self.output, "-m", self.model, "-t", 1, "-c", 1024, *flags)
        return [find_program("runnel"), *map(str, arguments)]

    def run(self, *flags, status=0, **run_options):
        """Runs the command, asserts that it exits with `status`, and returns its stderr."""
        result = subprocess.run(
            self.make_command(*flags),
            capture_output=True,
            text=True,
            env=self.environment,
            timeout=TIMEOUT_SECONDS,
            **run_options,
        )
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        return result.stderr

    @contextmanager
    def start_process(self, min_result_count, *flags):
        """Yields the running process once the output has `min_result_count` lines."""
        with subprocess.Popen(
            self.make_command(*flags), stderr=subprocess.PIPE, text=True, env=self.environment
        ) as process:
            try:
                self.wait_for_results(process, min_result_count)
                yield process
            finally:
                process.kill()

    def wait_for_results(self, process, count):
        def has_enough_results():
            assert process.poll() is None, process.stderr.read()
            return self.output.exists() and len(self.read_complete_lines()) >= count

        wait_until(has_enough_results, f"{count} results")

    def read_complete_lines(self):
        return self.output.read_bytes().split(b"\n")[:-1]

    def read_results(self):
        assert self.output.read_bytes().endswith(b"\n")
        return [json.loads(line) for line in self.read_complete_lines()]

    def run_expecting_rejection(self):
        """Asserts that the command fails without modifying the output, and returns its stderr."""
        original_output = self.output.read_bytes()
        message = self.run(status=1)
        assert self.output.read_bytes() == original_output
        return message


@pytest.fixture
def batch(tmp_path, environment):
    return Batch(tmp_path, environment)


def assert_results_match_server(batch, requests, server):
    """Asserts that each request has one result, in input order, equal to the response of `server`."""
    results = batch.read_results()
    assert [result["custom_id"] for result in results] == [line["custom_id"] for line in requests]
    for line, result in zip(requests, results, strict=True):
        response = server.send(line["url"], {"stream": False} | line["body"])
        assert result["response"]["status_code"] == response.status
        assert remove_volatile_fields(result["response"]["body"]) == remove_volatile_fields(response.json())
        assert (result["error"] is None) == (response.status == 200)


def test_results_match_server_on_every_route(batch, text_server):
    chat = make_user_request("Größe?\n\u2028 日本") | {"max_tokens": 6}
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}
    requests = [
        make_batch_request(
            "sampled", chat | {"temperature": 1, "seed": 5, "n": 3, "logprobs": True, "top_logprobs": 2}
        ),
        make_batch_request("schema", chat | GREEDY | {"response_format": schema}),
        make_batch_request("text", GREEDY | {"prompt": ["One", "Two"], "max_tokens": 4}, "/v1/completions"),
        make_batch_request(
            "responses", {"input": "Hi", "max_output_tokens": 16, "temperature": 0, "store": False}, "/v1/responses"
        ),
        make_batch_request("messages", chat | {"temperature": 0}, "/v1/messages?beta=true"),
        make_batch_request(
            "ollama",
            make_user_request("Hi") | {"model": "m", "options": {"temperature": 0, "num_predict": 3}},
            "/api/chat",
        ),
        make_batch_request("tokens", {"content": "Hello"}, "/tokenize"),
        make_batch_request("refused", {"messages": 7}),
        make_batch_request("too long", make_user_request("word " * 3000)),
    ]
    batch.write_input(requests)
    assert "7 succeeded, 2 failed" in batch.run()
    assert_results_match_server(batch, requests, text_server)
    assert len(ChatCompletion.model_validate(batch.read_results()[0]["response"]["body"]).choices) == 3


def test_result_id_has_documented_format(batch):
    batch.write_input([b"", *make_requests(2)])
    batch.run()
    lines = batch.input.read_bytes().splitlines()[1:]
    for index, (line, result) in enumerate(zip(lines, batch.read_results(), strict=True), start=1):
        assert re.fullmatch(f"batch_req_v2_{index}_{zlib.crc32(line):08x}(_[0-9a-f]{{8}}){{2}}", result["id"])


def test_version_1_output_is_resumed(batch):
    batch.write_input(make_requests(3))
    weights = batch.model.read_bytes()
    model_checksum = zlib.crc32(b"".join(weights[len(weights) // 1024 * i :][:256] for i in range(1024)))
    request_checksum = zlib.crc32(batch.input.read_bytes().splitlines()[1])
    result_id = f"batch_req_v1_2_{request_checksum:08x}_{model_checksum:08x}"
    stored = (
        f'{{"id":"{result_id}","custom_id":"q1","response":{{"status_code":200,"body":{{}}}},"error":null}}'.encode()
    )
    batch.output.write_bytes(stored + b'\n{"id":"batch_req_v1_3_0')
    original_model, batch.model = batch.model, make_gguf_file("moe")
    assert "another model" in batch.run_expecting_rejection()
    batch.model = original_model
    assert "resuming after 1 of 3 lines" in batch.run()
    assert [result["custom_id"] for result in batch.read_results()] == ["q0", "q1", "q2"]
    assert batch.read_complete_lines()[1] == stored
    assert "all requests already have results" in batch.run()


def test_invalid_line_gets_error_result(batch):
    valid_request = make_requests(1)[0]
    cases = [
        (b'{"custom_id": "cut', None, "not valid JSON"),
        (b"[1]", None, "must be a JSON object"),
        (json.dumps(valid_request, ensure_ascii=False).encode("cp1252"), None, "UTF-8"),
        (b"x" * (65 << 20), None, "longer than the limit of 64.0 MiB"),
        ({"url": CHAT, "body": valid_request["body"]}, None, "custom_id"),
        (valid_request | {"custom_id": "a", "method": "GET"}, "a", "method must be"),
        (valid_request | {"custom_id": "b", "url": "/v1/models"}, "b", "url must be a POST route"),
        (valid_request | {"custom_id": "c", "url": "/api/pull"}, "c", "/api/pull is not supported"),
        (valid_request | {"custom_id": "d", "body": "Hi"}, "d", "body must be a JSON object"),
        (
            valid_request | {"custom_id": "e", "body": valid_request["body"] | {"stream": True}},
            "e",
            "body.stream must be false",
        ),
    ]
    batch.write_input([b" ", *(line for line, _, _ in cases), valid_request])
    log = batch.run()
    assert f"1 succeeded, {len(cases)} failed" in log and "first error: line " in log
    *failures, success = batch.read_results()
    for line_number, ((_, custom_id, expected_error), result) in enumerate(zip(cases, failures, strict=True), start=2):
        assert (result["custom_id"], result["response"], result["error"]["line"]) == (custom_id, None, line_number)
        assert result["error"]["code"] == "invalid_line" and expected_error in result["error"]["message"]
    assert (success["error"], success["response"]["status_code"]) == (None, 200)
    assert f"1 succeeded, {len(cases)} failed" in batch.run()


def test_duplicate_custom_id_is_processed_with_warning(batch, text_server):
    requests = [line | {"custom_id": custom_id} for line, custom_id in zip(make_requests(3), "aba", strict=True)]
    batch.write_input(requests)
    assert "lines 1 and 3" in batch.run()
    assert_results_match_server(batch, requests, text_server)


@pytest.mark.parametrize(
    "reformat",
    [
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b"\n", b" \n\n\xef\xbb\xbf"),
    ],
    ids=["windows", "cr", "no last line end", "joined files"],
)
def test_batch_resumes_when_line_endings_or_bom_change(batch, text_server, reformat):
    requests = make_requests(4)
    batch.write_input(requests[:2])
    batch.run()
    batch.write_input(requests)
    batch.input.write_bytes(reformat(batch.input.read_bytes()))
    assert "resuming after 2 of 4 lines" in batch.run()
    assert_results_match_server(batch, requests, text_server)


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        (json.dumps(make_requests(1)[0]).encode("utf-16"), "UTF-16"),
        (json.dumps(make_requests(2), indent=1).encode(), "JSON"),
    ],
    ids=["utf-16", "array"],
)
def test_input_in_unsupported_format_is_rejected(batch, data, expected_error):
    batch.input.write_bytes(data)
    message = batch.run(status=1)
    assert "has no valid request" in message and expected_error in message.partition("line 1:")[2]
    assert not batch.output.exists()


def test_empty_input_produces_empty_output(batch):
    batch.write_input([])
    assert "0 succeeded, 0 failed" in batch.run()
    assert batch.output.read_bytes() == b""


def test_requests_share_cached_prefix(batch):
    batch.write_input(make_requests(200))
    batch.run()
    usages = [result["response"]["body"]["usage"] for result in batch.read_results()]
    assert sum(usage["prompt_tokens_details"]["cached_tokens"] < usage["prompt_tokens"] / 2 for usage in usages) == 1


@pytest.mark.parametrize("name", ["dense", "moe", "lfm3"])
def test_prefix_is_reused_up_to_first_difference_with_identical_output(batch, name):
    shared_prefix = list(range(300, 400))
    settings = GREEDY | {"max_tokens": 3, "logprobs": 2}
    bodies = [settings | {"prompt": [*shared_prefix, 500 + i, *range(400, 400 + i)]} for i in range(12)]
    requests = [make_batch_request(str(i), body, "/v1/completions") for i, body in enumerate(bodies)]
    batch.model = make_gguf_file(name, "Q4_0")
    batch.write_input(requests)
    batch.run("-np", 2)
    cached_token_counts = [result["response"]["body"]["timings"]["cache_n"] for result in batch.read_results()]
    # One request computes the prefix, and one request per slot may recompute the convolution state.
    assert cached_token_counts.count(len(shared_prefix)) >= len(requests) - 3
    with Server(batch.model, "--no-cache-prompt") as server:
        assert_results_match_server(batch, requests, server)


def test_results_match_server_when_requests_share_image(batch, vision_server):
    contents = [[make_image_part(64 + 32 * (i // 4)), {"type": "text", "text": f"{i} or so?"}] for i in range(8)]
    settings = GREEDY | {"max_tokens": 3, "logprobs": True}
    requests = [make_batch_request(str(i), settings | make_user_request(content)) for i, content in enumerate(contents)]
    batch.model = make_gguf_file("vl")
    batch.write_input(requests)
    assert "8 succeeded" in batch.run("--mmproj", make_mmproj_file("vl"), "-np", 2)
    assert_results_match_server(batch, requests, vision_server)


def test_progress_log_includes_remaining_time(batch):
    batch.write_input([*make_requests(3), UNBOUNDED_REQUEST])
    with batch.start_process(3) as process:
        assert any(re.match(r" 75% \[=* *\] 3/4, \d+:\d\d left", line) for line in process.stderr)


@pytest.mark.parametrize(("flags", "expects_growth"), [((), False), (("--cache-ram", 1000), True)])
def test_memory_is_constant_unless_cache_ram_is_set(batch, flags, expects_growth):
    def read_peak_rss_mib(process):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024

    batch.write_input(make_requests(10000))
    with batch.start_process(400, *flags) as process:
        initial_peak_mib = read_peak_rss_mib(process)
        batch.wait_for_results(process, len(batch.read_complete_lines()) + 800)
        assert (read_peak_rss_mib(process) - initial_peak_mib > 5) == expects_growth


def test_all_requests_complete_when_max_queue_is_small(batch, text_server):
    requests = make_requests(12)
    batch.write_input(requests)
    batch.run("--max-queue", 1, "-np", 4)
    assert_results_match_server(batch, requests, text_server)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_batch_resumes_after_signal(batch, text_server, signal_number):
    requests = make_requests(300)
    saved_lines = set()
    for count in (100, 200, 300):
        batch.write_input([*requests[:count], UNBOUNDED_REQUEST])
        with batch.start_process(len(saved_lines) + 20) as process:
            process.send_signal(signal_number)
            assert process.wait(TIMEOUT_SECONDS) == (-signal_number if signal_number == signal.SIGKILL else 130)
        assert saved_lines < set(batch.read_complete_lines())
        saved_lines = set(batch.read_complete_lines())
    batch.write_input(requests)
    batch.run()
    assert saved_lines <= set(batch.read_complete_lines())  # a recomputed result would have a new completion ID
    assert_results_match_server(batch, requests, text_server)


def test_batch_resumes_after_partial_write_at_any_offset(batch, text_server):
    requests = make_requests(3)
    batch.write_input(requests)
    batch.run()
    first, second, third = batch.read_complete_lines()
    for size in [*range(56), *range(56, len(first), 97), len(first) - 1, len(first)]:
        batch.output.write_bytes(third + b"\n" + first[:size])
        batch.run()
        assert_results_match_server(batch, requests, text_server)
        lines = batch.read_complete_lines()
        assert (lines[0] == first, lines[1] == second, lines[2] == third) == (size == len(first), False, True)


def test_batch_stops_and_resumes_when_disk_is_full(batch, text_server):
    requests = make_requests(30)
    batch.write_input(requests)
    message = batch.run(status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)))
    assert f"cannot write {batch.output}" in message and batch.output.stat().st_size == 5000
    saved_lines = set(batch.read_complete_lines())
    batch.run()
    assert saved_lines < set(batch.read_complete_lines())
    assert_results_match_server(batch, requests, text_server)


def test_sorting_output_preserves_results_symlink_and_permissions(batch, tmp_path):
    batch.write_input(make_requests(5))
    batch.run()
    lines = batch.read_complete_lines()
    target = batch.output.rename(tmp_path / "private.jsonl")
    target.write_bytes(b"".join(line + b"\n" for line in reversed(lines)))
    target.chmod(0o600)
    batch.output.symlink_to(target)
    assert "all requests already have results" in batch.run()
    assert batch.read_complete_lines() == lines and batch.output.is_symlink() and target.stat().st_mode & 0o777 == 0o600


def test_resume_is_rejected_when_adapter_or_scale_differs(batch, tmp_path):
    first, second = (
        save_peft_directory(tmp_path / str(seed), make_random_lora_tensors("dense", seed)) for seed in (1, 2)
    )
    batch.write_input(make_requests(1))
    batch.run("--lora", first)
    assert "all requests already have results" in batch.run("--lora", first)
    for flags in ((), ("--lora", second), ("--lora-scaled", f"{first}:0.5")):
        assert "another model" in batch.run(*flags, status=1)


def test_request_is_rerun_when_its_result_is_removed(batch, text_server):
    requests = make_requests(3)
    batch.write_input([requests[0], b"oops", requests[2]])
    batch.run()
    batch.write_input(requests)
    assert "line 2 does not match the checksum of request 2" in batch.run_expecting_rejection()
    batch.output.write_bytes(
        b"".join(line + b"\n" for line in batch.read_complete_lines() if line.endswith(b'"error":null}'))
    )
    assert "resuming after 2 of 3 lines" in batch.run()
    assert_results_match_server(batch, requests, text_server)


def test_resume_is_rejected_when_output_does_not_match_input(batch):
    requests = make_requests(3)
    batch.write_input(requests)
    batch.run()
    lines = batch.read_complete_lines()
    batch.write_input(requests[:2])
    assert "line 3 refers to request 3, but the input has only 2" in batch.run_expecting_rejection()
    batch.write_input(requests[::-1])
    assert "line 1 does not match the checksum of request 1" in batch.run_expecting_rejection()
    batch.output.write_bytes(lines[0][:100])
    assert "line 1 does not match the checksum of request 1" in batch.run_expecting_rejection()
    batch.write_input(requests)
    batch.output.write_bytes(b"\n".join([*lines, lines[1], b""]))
    assert "line 4 is a duplicate result for request 2" in batch.run_expecting_rejection()
    for foreign_output in (
        b"my notes",
        b'{"id":"batch_req_1"}\n',
        lines[0].replace(b"_v2_", b"_v3_"),
        lines[0][:100] + b"\n",
    ):
        batch.output.write_bytes(foreign_output)
        assert "line 1 is not a result" in batch.run_expecting_rejection()
    batch.output = batch.input
    assert "is the input file" in batch.run_expecting_rejection()


@pytest.mark.parametrize(
    ("make_model", "copy_model"), [(make_gguf_file, shutil.copy), (make_hf_directory, shutil.copytree)]
)
def test_model_is_identified_by_weights(batch, tmp_path, make_model, copy_model):
    batch.model = make_model("dense")
    batch.write_input(make_requests(1))
    batch.run()
    batch.write_input(make_requests(2))
    batch.model = make_model("moe")
    assert "line 1 was generated by another model" in batch.run_expecting_rejection()
    batch.model = copy_model(make_model("dense"), tmp_path / "moved")
    assert "resuming after 1 of 2 lines" in batch.run()


def test_second_process_is_rejected_when_output_is_locked(batch):
    batch.write_input([*make_requests(1), UNBOUNDED_REQUEST])
    with batch.start_process(1):
        assert "another run is writing" in batch.run(status=1)


OUTPUT_AFFECTING_FLAGS = """
    --quantize=Q8_0 --ctx-size=512 --gpu-layers=all --cache-type-k=q8_0 --cache-type-v=q8_0 --predict=3 --temp=0.7
    --top-k=3 --top-p=0.5 --min-p=0.5 --repeat-penalty=2 --presence-penalty=1 --frequency-penalty=1 --repeat-last-n=3
    --typical=0.5 --top-n-sigma=1 --xtc-probability=1 --xtc-threshold=0.2 --dry-multiplier=1 --dry-base=2
    --dry-allowed-length=3 --dry-penalty-last-n=3 --dry-sequence-breaker=none --samplers=top_k --sampler-seq=k --seed=1
    --ignore-eos --json-schema={"type":"object"} --grammar=root::="a" --chat-template={{1}}
    --reasoning=off --reasoning-budget=1 --reasoning-preserve --image-max-tiles=1 --image-min-tiles=1
    --image-max-tokens=99 --image-min-tokens=9 --no-image-thumbnail --image-resample=bicubic --alias=other
    --reasoning-format=none --tool-grammar=off --no-prefill-assistant --allow-remote-images --media-path=.
    --pooling=mean --embd-normalize=1 --truncate --chat-template-kwargs={"a":1}
"""
NEUTRAL_FLAGS = """
    --threads=2 --parallel=3 --ubatch-size=1024 --batch-size=64 --cache-ram=5 --cache-dir-size=9 --max-queue=7
    --no-cache-prompt --tool-stream --offline --hf-token=token --spec-type=none --spec-draft-n-max=2
    --spec-draft-n-min=1 --spec-draft-p-min=0.5 --spec-fixed --gpu-exact
"""
FILE_FLAGS = """
    --help --output --model --hf-repo --hf-file --mmproj --mmproj-auto --lora --lora-init-without-apply --cache-dir
    --model-draft --hf-repo-draft --grammar-file --chat-template-file
"""


def test_resume_allows_only_flags_that_cannot_affect_output(batch, run_runnel):
    classified = {flag.partition("=")[0] for flag in (OUTPUT_AFFECTING_FLAGS + NEUTRAL_FLAGS + FILE_FLAGS).split()}
    declarations = re.findall(r"^  (-.*?)(?:  |$)", run_runnel("batch", "--help").stdout.decode(), re.M)
    assert [text for text in declarations if not classified.intersection(re.findall(r"--[\w-]+", text))] == []
    batch.write_input(make_requests(1))
    batch.run()
    for flag in OUTPUT_AFFECTING_FLAGS.split():
        assert "other settings" in batch.run(flag, status=1), flag
    assert "all requests already have results" in batch.run(*NEUTRAL_FLAGS.split())
    batch.environment = batch.environment | {"LLAMA_ARG_TEMPERATURE": "0.7"}
    assert "other settings" in batch.run_expecting_rejection()


def test_resume_is_rejected_when_model_or_settings_file_changes(batch, tmp_path):
    batch.model = HfCheckpoint("dense", tmp_path / "model").path
    adapter = save_peft_directory(tmp_path / "adapter", make_random_lora_tensors("dense", 1))
    template, grammar = tmp_path / "template.jinja", tmp_path / "grammar.gbnf"
    template.write_text("A{{ messages[-1].content }}")
    grammar.write_text('root ::= "yes"')
    flags = ("--lora", adapter, "--chat-template-file", template, "--grammar-file", grammar)
    batch.write_input(make_requests(1))
    batch.run(*flags)
    for path, modify, expected_error in [
        (template, lambda data: b"B" + data[1:], "other settings"),
        (grammar, lambda data: data.replace(b"yes", b"no"), "other settings"),
        (adapter / "adapter_config.json", lambda data: data.replace(b"8", b"4"), "another model"),
        (batch.model / "chat_template.jinja", lambda data: b"B" + data, "another model"),
        (
            batch.model / "model.safetensors",
            lambda data: data[:-4] + bytes([data[-4] ^ 1]) + data[-3:],
            "another model",
        ),
    ]:
        original = path.read_bytes()
        path.write_bytes(modify(original))
        assert expected_error in batch.run(*flags, status=1), path
        path.write_bytes(original)
    assert "all requests already have results" in batch.run(*flags)


def test_resume_is_rejected_when_mmproj_differs(batch):
    batch.model = make_gguf_file("vl")
    batch.write_input(make_requests(1))
    batch.run("--mmproj", make_mmproj_file("vl"))
    assert "another model, mmproj" in batch.run("--mmproj", make_mmproj_file("vl", "F32"), status=1)
    assert "another model, mmproj" in batch.run_expecting_rejection()


@pytest.mark.parametrize("change", ["replace output", "remove output", "truncate output", "append to input"])
def test_batch_fails_when_file_changes_during_run(batch, tmp_path, change):
    batch.write_input(make_requests(400))
    with batch.start_process(1) as process:
        process.send_signal(signal.SIGSTOP)
        assert len(batch.read_complete_lines()) < 400
        if change == "replace output":
            Path(shutil.copy(batch.output, tmp_path / "copy")).replace(batch.output)
        elif change == "remove output":
            batch.output.unlink()
        elif change == "truncate output":
            os.truncate(batch.output, 0)
        else:
            batch.write_input(make_requests(401))
        process.send_signal(signal.SIGCONT)
        assert process.wait(TIMEOUT_SECONDS) == 1
        assert batch.output.name in process.stderr.read().splitlines()[-1]


def test_batch_fails_when_every_request_fails(batch):
    batch.write_input([make_batch_request(name, {"messages": 7}) for name in "ab"])
    for _ in range(2):
        assert "every request failed" in batch.run(status=1)
    assert [result["response"]["status_code"] for result in batch.read_results()] == [400, 400]


def test_request_text_cannot_inject_log_line(batch):
    tools = [{"type": "function", "function": {"name": "f"}}]
    tool_choice = {"type": "function", "function": {"name": "x\nforged\u2028forged"}}
    batch.write_input([make_batch_request("a", make_user_request("Hi") | {"tools": tools, "tool_choice": tool_choice})])
    lines = [line for line in batch.run(status=1).splitlines() if "forged" in line]
    assert len(lines) == 1 and lines[0].startswith("first error: ")


def test_resume_is_rejected_when_image_file_changes(batch, tmp_path):
    batch.model = make_gguf_file("vl")
    flags = ("--mmproj", make_mmproj_file("vl"), "--media-path", tmp_path)
    body = make_user_request([{"type": "image_url", "image_url": {"url": "file://a.png"}}]) | {"max_tokens": 1}
    batch.write_input([make_batch_request("image", body)])
    Image.new("RGB", (64, 64), "red").save(tmp_path / "a.png")
    assert "1 succeeded" in batch.run(*flags)
    assert "1 succeeded" in batch.run(*flags)
    Image.new("RGB", (64, 64), "blue").save(tmp_path / "a.png")
    assert "file:// image" in batch.run(*flags, status=1)
