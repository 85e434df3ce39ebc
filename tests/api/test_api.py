"""Tests the C API of librunnel through the ctypes declarations in examples/ask.py."""

import base64
import ctypes
import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from ask import NO_CALLBACK, Callback, load_library, open_model
from PIL import Image

from support.adapters import make_random_lora_tensors, save_peft_directory
from support.hub import run_mock_hub
from support.models import make_gguf_file, make_mmproj_file, make_scripted_model
from support.models_retrieval import make_retrieval_gguf
from support.programs import ROOT, find_program
from support.server import CHAT, GREEDY, TIMEOUT_SECONDS, Server, extract_choices, make_user_request, wait_until

UNBOUNDED_REQUEST = make_user_request("a") | {"ignore_eos": True}
SEEDED_SAMPLING = {"seed": 7, "temperature": 0.8, "max_tokens": 12, "cache_prompt": False}


def get_library_path():
    return find_program("runnel").parent / "librunnel.so.0"


@pytest.fixture(scope="module")
def library():
    return load_library(str(get_library_path()))


class Request:
    def __init__(self, model, route, body):
        text = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        self.library = model.library
        self.handle = self.library.runnel_request_new(model.handle, route.encode(), text)
        self.chunks = []

    def __del__(self):
        self.library.runnel_request_free(self.handle)

    def run(self, after_first_chunk=lambda: None):
        def on_chunk(text, _):
            self.chunks.append(json.loads(text))
            if len(self.chunks) == 1:
                after_first_chunk()

        self.status = self.library.runnel_request_run(self.handle, Callback(on_chunk), None)
        self.text = self.library.runnel_request_reply(self.handle).decode()
        return self

    def cancel(self):
        self.library.runnel_request_cancel(self.handle)

    def get_choice(self):
        assert self.status == 200, self.text
        [choice] = extract_choices(self.chunks or json.loads(self.text))
        return choice


class Model:
    def __init__(self, library, *options, on_log=None):
        self.library, self.log = library, []
        self._on_log = Callback(on_log or (lambda line, _: self.log.append(line.decode())))
        self.handle = open_model(library, ["-t", "1", *map(str, options)], self._on_log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.library.runnel_close(self.handle)
        self.handle = None

    def send(self, route, body=None):
        return Request(self, route, body).run()

    def wait_for_load(self, running, waiting=0):
        lines = {f"vllm:num_requests_running {running}", f"vllm:num_requests_waiting {waiting}"}
        wait_until(lambda: lines <= set(self.send("/metrics").text.splitlines()), lines)


@pytest.fixture(scope="module")
def model(library):
    """A model with the same options as `text_server`."""
    with Model(library, "-m", make_gguf_file("dense"), "-c", 1024) as loaded_model:
        yield loaded_model


@pytest.fixture
def single_slot_model(library):
    with Model(library, "-m", make_gguf_file("dense"), "-c", 32768, "-np", 1, "--max-queue", 1) as loaded_model:
        yield loaded_model


@contextmanager
def run_in_background(request):
    thread = threading.Thread(target=request.run)
    thread.start()
    try:
        yield request
    except BaseException:
        request.cancel()
        raise
    finally:
        thread.join()


def remove_volatile_fields(value):
    """Removes timestamps, timings and completion IDs recursively. Token IDs are kept."""
    if isinstance(value, list):
        return [remove_volatile_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    volatile_keys = {"created", "modified_at", "timings"} | ({"id"} if "choices" in value else set())
    return {key: remove_volatile_fields(item) for key, item in value.items() if key not in volatile_keys}


def list_dynamic_symbols(filter_flag):
    listing = subprocess.check_output(
        ["nm", "--dynamic", filter_flag, "--format=just-symbols", get_library_path()], text=True
    )
    return {name.split("@")[0] for name in listing.split()}


def test_library_exports_only_functions_declared_in_header(library):
    declared = set(re.findall(r"^\w.* (runnel_\w+)\(", (ROOT / "include/runnel/runnel.h").read_text(), re.M))
    assert list_dynamic_symbols("--defined-only") == declared and len(declared) == 8
    assert "soname: [librunnel.so.0]" in subprocess.check_output(["readelf", "-d", get_library_path()], text=True)
    assert subprocess.check_output([find_program("runnel"), "--version"]).split()[1] == library.runnel_version()


def test_library_imports_no_signal_or_exit_functions():
    imported = list_dynamic_symbols("--undefined-only")
    assert "memcpy" in imported and not imported & {"signal", "sigaction", "exit", "_exit", "setlocale", "readline"}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, make_user_request("Héllo.") | SEEDED_SAMPLING | {"n": 2, "logprobs": True, "top_logprobs": 3}),
        (CHAT, make_user_request("Hello.") | SEEDED_SAMPLING | {"response_format": {"type": "json_object"}}),
        ("/v1/completions", {"prompt": "Once"} | SEEDED_SAMPLING),
        ("/completion", {"prompt": "Once", "return_tokens": True} | SEEDED_SAMPLING),
        ("/tokenize", {"content": "Héllo.", "with_pieces": True}),
        ("/detokenize", {"tokens": [70, 71]}),
        ("/apply-template", make_user_request("Hello.")),
        ("/props", None),
        ("/v1/models", None),
        (CHAT, make_user_request("a") | {"temperature": "hot"}),
        (CHAT, make_user_request("a b " * 2000)),
        (CHAT, b'{"messages": '),
        (CHAT, b"[" * 1000),
        ("/v1/embeddings", {}),
        ("/infill", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_responses_and_errors_match_server(model, text_server, route, body):
    response, expected = model.send(route, body), text_server.send(route, body)
    assert (response.status, remove_volatile_fields(json.loads(response.text)), response.chunks) == (
        expected.status,
        remove_volatile_fields(expected.json()),
        [],
    )


def test_lora_adapters_route_sets_scales_with_body_and_lists_without(library, tmp_path):
    adapter = save_peft_directory(tmp_path, make_random_lora_tensors("dense", seed=0))
    with Model(library, "-m", make_gguf_file("dense"), "--lora", adapter) as model:
        assert model.send("/lora-adapters", [{"id": 0, "scale": 0.25}]).status == 200
        assert json.loads(model.send("/lora-adapters").text) == [{"id": 0, "path": str(adapter), "scale": 0.25}]


@pytest.mark.parametrize(("name", "route"), [("embedding", "/v1/embeddings"), ("colbert", "/rerank")])
def test_embeddings_and_rerank_scores_match_server(library, name, route):
    body = {"input": ["a", "b c"], "query": "a", "texts": ["a", "b c"]}
    with Model(library, "-m", make_retrieval_gguf(name)) as loaded_model, Server(make_retrieval_gguf(name)) as server:
        assert json.loads(loaded_model.send(route, body).text) == server.post(route, body)
        cancelled = Request(loaded_model, route, body)
        cancelled.cancel()
        assert cancelled.run().status == 400 and "cancelled" in cancelled.text


def test_stream_chunks_match_server(model, text_server):
    body = make_user_request("Héllo.") | SEEDED_SAMPLING | {"stream": True, "stream_options": {"include_usage": True}}
    response = model.send(CHAT, body)
    assert (response.status, response.text) == (200, "") and len(response.chunks) > 3
    assert remove_volatile_fields(response.chunks) == remove_volatile_fields(
        text_server.send(CHAT, body).parse_events()[:-1]
    )


def test_image_request_output_matches_server(library, vision_server):
    image_buffer = io.BytesIO()
    Image.linear_gradient("L").save(image_buffer, "PNG")
    url = "data:image/png;base64," + base64.b64encode(image_buffer.getvalue()).decode()
    body = make_user_request([{"type": "image_url", "image_url": {"url": url}}]) | SEEDED_SAMPLING | {"logprobs": True}
    with Model(library, "-m", make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl")) as model:
        assert [model.send(CHAT, body).get_choice()] == extract_choices(vision_server.post(CHAT, body))


def test_output_is_invariant_to_concurrent_requests(model):
    bodies = [
        make_user_request(f"Question {n}.") | SEEDED_SAMPLING | {"stream": n % 2 == 0, "logprobs": True}
        for n in range(12)
    ]
    with ThreadPoolExecutor(12) as executor:
        concurrent_choices = list(executor.map(lambda body: model.send(CHAT, body).get_choice(), bodies))
    assert concurrent_choices == [model.send(CHAT, body).get_choice() for body in bodies]


def test_open_accepts_server_flags_and_ignores_environment_variables(library, monkeypatch, capfd):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "not a number")
    options = ("-m", make_scripted_model("<think>Hm.</think>Hi."), "--alias=mine", "--reasoning-format", "none")
    options += ("-ngl", "auto")
    with Model(library, *options) as model:
        response = model.send(CHAT, make_user_request("a"))
        assert (json.loads(response.text)["model"], response.get_choice()["content"]) == (
            "mine",
            "<think>Hm.</think>Hi.",
        )
        assert any(line.endswith("end of turn") for line in model.log)
    assert capfd.readouterr() == ("", "")


def test_download_logs_only_to_callback(library, monkeypatch, tmp_path, capfd):
    with run_mock_hub() as hub:
        hub.repositories["owner/name"] = {"name-Q4_0.gguf": make_gguf_file("dense", "Q4_0").read_bytes()}
        environment = hub.make_environment(tmp_path)
        for name in set(os.environ) - set(environment):
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        with Model(library, "-hf", "owner/name") as model:
            assert model.send("/health").status == 200 and any("name-Q4_0.gguf" in line for line in model.log)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ([], "no model"),
        (["-m", "absent.gguf"], "absent.gguf"),
        (["-c", "many"], "-c: expected a number"),
        (["--port", "80"], "unknown flag --port"),
        (["--help"], "unknown flag --help"),
        (["model.gguf"], "unexpected argument"),
    ],
)
def test_open_reports_cause_of_failure(library, options, expected_error, capfd):
    with pytest.raises(ValueError, match=expected_error):
        open_model(library, options)
    assert capfd.readouterr() == ("", "")


def test_open_truncates_error_at_utf8_boundary(library):
    options = (ctypes.c_char_p * 2)("--ééé".encode(), None)
    for size, expected in [(0, b"#"), (1, b"\0#"), (19, "unknown flag --é\0##".encode())]:
        buffer = ctypes.create_string_buffer(b"#" * 32)
        assert library.runnel_open(options, NO_CALLBACK, None, buffer, size) is None
        assert buffer.raw.startswith(expected)


def test_api_rejects_null_pointers_and_invalid_calls(library, model):
    assert library.runnel_open(None, NO_CALLBACK, None, None, 99) is None
    for function in (library.runnel_close, library.runnel_request_cancel, library.runnel_request_free):
        function(None)
    assert (library.runnel_request_run(None, NO_CALLBACK, None), library.runnel_request_reply(None)) == (500, b"")
    for handle, route, status in [
        (None, b"/health", 503),
        (model.handle, None, 404),
        (model.handle, b"/tokenize", 400),
    ]:
        request = library.runnel_request_new(handle, route, None)
        assert library.runnel_request_run(request, NO_CALLBACK, None) == status
        assert json.loads(library.runnel_request_reply(request))["error"]["code"] == status
        library.runnel_request_free(request)

    stream = Request(model, CHAT, UNBOUNDED_REQUEST | {"stream": True})
    assert library.runnel_request_run(stream.handle, NO_CALLBACK, None) == 400
    assert stream.run().status == 409 and "needs a callback" in stream.text


def test_request_is_cancelled_before_run(single_slot_model):
    request = Request(single_slot_model, CHAT, UNBOUNDED_REQUEST)
    request.cancel()
    assert (request.run().get_choice()["finish"], request.get_choice()["content"]) == ("cancelled", "")


@pytest.mark.parametrize("stream", [False, True])
def test_waiting_and_running_requests_are_cancelled_from_another_thread(single_slot_model, stream):
    model, body = single_slot_model, UNBOUNDED_REQUEST | {"stream": stream}
    with run_in_background(Request(model, CHAT, body)) as running:
        model.wait_for_load(1)
        with run_in_background(Request(model, CHAT, body)) as waiting:
            model.wait_for_load(1, 1)
            assert model.send(CHAT, body).status == 429
            waiting.cancel()
        model.wait_for_load(1, 0)
        running.cancel()
    assert (waiting.get_choice()["finish"], waiting.get_choice()["content"]) == ("cancelled", "")
    assert running.get_choice()["finish"] == "cancelled" and running.get_choice()["content"]


def test_chunk_callback_can_run_and_cancel_requests(single_slot_model):
    request, inner = (
        Request(single_slot_model, CHAT, UNBOUNDED_REQUEST | {"stream": True}),
        Request(single_slot_model, "/props", None),
    )
    request.run(lambda: (inner.run(), request.cancel()))
    assert (inner.status, request.get_choice()["finish"]) == (200, "cancelled")


def list_thread_ids():
    return set(os.listdir("/proc/self/task"))


def test_models_share_thread_pool_when_thread_counts_match(library):
    initial_thread_ids = list_thread_ids()

    def wait_for_thread_count(count):
        wait_until(lambda: len(list_thread_ids() - initial_thread_ids) == count, f"{count} threads")

    # Each model has one engine thread, which counts toward -t; the other threads are pool workers.
    with Model(library, "-m", make_gguf_file("dense"), "-t", 4) as first:
        wait_for_thread_count(1 + 3)
        with Model(library, "-m", make_gguf_file("moe"), "-t", 4) as second:
            wait_for_thread_count(2 + 3)
            with Model(library, "-m", make_gguf_file("moe"), "-t", 3):
                wait_for_thread_count(3 + 3 + 2)
            first.close()
            wait_for_thread_count(1 + 3)
            assert second.send(CHAT, make_user_request("a") | SEEDED_SAMPLING).status == 200
    wait_for_thread_count(0)


def test_model_loads_and_generates_when_another_model_is_busy(library):
    body = make_user_request("river stone " * 40) | SEEDED_SAMPLING | {"logprobs": True, "ignore_eos": True}
    with Model(library, "-m", make_gguf_file("moe"), "-t", 2) as other:
        other_expected = other.send(CHAT, body).get_choice()
    with Model(library, "-m", make_gguf_file("dense"), "-c", 32768, "-t", 2) as busy:
        busy_expected = busy.send(CHAT, body).get_choice()
        with run_in_background(Request(busy, CHAT, UNBOUNDED_REQUEST)) as unbounded_request:
            busy.wait_for_load(1)
            with Model(library, "-m", make_gguf_file("moe"), "-t", 2) as other, ThreadPoolExecutor(2) as executor:
                concurrent_choices = list(
                    executor.map(lambda model: model.send(CHAT, body).get_choice(), [busy, other] * 3)
                )
            unbounded_request.cancel()
    assert concurrent_choices == [busy_expected, other_expected] * 3
    assert unbounded_request.get_choice()["finish"] == "cancelled"


def test_log_callback_can_open_and_run_model_on_shared_thread_pool(library):
    """The engine logs the low draft acceptance warning during a step."""
    statuses = []

    def on_log(line, _):
        if b"may not match" in line:
            with Model(library, "-m", make_gguf_file("moe"), "-t", 2) as inner:
                statuses.append(inner.send(CHAT, make_user_request("a") | SEEDED_SAMPLING).status)

    options = ("-m", make_gguf_file("dense"), "-md", make_gguf_file("drafter"), "--spec-fixed", "-t", 2)
    with Model(library, *options, on_log=on_log) as outer:
        assert outer.send(CHAT, UNBOUNDED_REQUEST | {"max_tokens": 30}).status == 200
    assert statuses == [200]


def test_close_from_callback_cancels_requests_and_stops_threads(library):
    def read_signal_dispositions():
        return re.findall(r"Sig(?:Ign|Cgt):.*", Path("/proc/self/status").read_text())

    ThreadPoolExecutor().submit(int).result()  # glibc installs a signal handler when the first thread starts
    initial_thread_ids, dispositions = list_thread_ids(), read_signal_dispositions()
    model = Model(library, "-m", make_gguf_file("dense"), "-c", 32768, "-t", 2)
    closing, after_close = (
        Request(model, CHAT, UNBOUNDED_REQUEST | {"stream": True}),
        Request(model, CHAT, UNBOUNDED_REQUEST),
    )
    with run_in_background(Request(model, CHAT, UNBOUNDED_REQUEST)) as other:
        model.wait_for_load(1)
        assert read_signal_dispositions() == dispositions
        closing.run(model.close)
    assert closing.get_choice()["finish"] == other.get_choice()["finish"] == "cancelled"
    assert after_close.run().status == 503
    wait_until(lambda: list_thread_ids() <= initial_thread_ids, "the model's threads to end")


def make_example_environment():
    return os.environ | {"LD_LIBRARY_PATH": str(get_library_path().parent)}


def test_c_example_prints_responses_and_errors(tmp_path):
    compiler_flags = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{ROOT / 'include'}"]
    subprocess.run(
        ["cc", *compiler_flags, ROOT / "examples/ask.c", get_library_path(), "-o", tmp_path / "ask"], check=True
    )

    def run_example(body):
        command = [tmp_path / "ask", json.dumps(body), "-m", make_scripted_model("Héllo, you.")]
        return subprocess.run(
            command, capture_output=True, text=True, env=make_example_environment(), timeout=TIMEOUT_SECONDS
        )

    chunks = [
        json.loads(line) for line in run_example(make_user_request("a") | GREEDY | {"stream": True}).stdout.splitlines()
    ]
    assert extract_choices(chunks)[0]["content"] == "Héllo, you."
    assert extract_choices(json.loads(run_example(make_user_request("a")).stdout)) == extract_choices(chunks)
    rejected = run_example({})
    assert (rejected.returncode, rejected.stdout) == (1, "") and "messages" in rejected.stderr


def test_python_example_prints_output_and_exits_on_sigint():
    command = [sys.executable, ROOT / "examples/ask.py", "Hi.", "-t", "1", "-m"]
    output = subprocess.check_output(
        [*command, make_scripted_model("Héllo, you.")], env=make_example_environment(), text=True
    )
    assert output == "Héllo, you.\n"

    unbounded_command = [*command, make_gguf_file("dense"), "--ignore-eos", "-c", "1000000"]
    pipe = subprocess.PIPE
    with subprocess.Popen(unbounded_command, stdout=pipe, env=make_example_environment()) as process:
        try:
            process.stdout.read(20)
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert process.returncode == 0


def test_disk_cache_is_reused_after_model_is_reopened(library, tmp_path):
    def send_to_new_model():
        with Model(library, "-m", make_gguf_file("dense"), "--cache-dir", tmp_path) as model:
            return model.send(
                CHAT, GREEDY | make_user_request("river stone " * 60) | {"max_tokens": 4, "logprobs": True}
            )

    cold, warm = send_to_new_model(), send_to_new_model()
    assert warm.get_choice() == cold.get_choice()
    assert json.loads(warm.text)["timings"]["cache_n"] > 0
