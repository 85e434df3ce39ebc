"""`import runnel`, with the server as its reference."""

import gc
import importlib
import io
import logging
import pickle
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from PIL import Image

from support.hub import run_mock_hub
from support.models import make_gguf_file, make_hf_directory, make_mmproj_file, make_scripted_model
from support.models_retrieval import make_retrieval_gguf
from support.programs import ROOT, find_program, get_build_directory
from support.server import (
    CHAT,
    GREEDY,
    TIMEOUT_SECONDS,
    Server,
    extract_choices,
    make_user_request,
    to_data_url,
    wait_until,
)

MESSAGES = make_user_request("Grüß dich, 猫")["messages"]
SEEDED_PARAMS = {"seed": 7, "temperature": 0.8, "max_tokens": 12, "logprobs": True}
IGNORE_EOS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """A directory with the package in wheel layout."""
    directory = tmp_path_factory.mktemp("site é")
    shutil.copytree(ROOT / "python/runnel", directory / "runnel")
    subprocess.run(
        ["cmake", "--install", get_build_directory(), "--component", "python", "--prefix", directory], check=True
    )
    return directory


@pytest.fixture(scope="module")
def runnel(site_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site_directory)
        return importlib.import_module("runnel")


@pytest.fixture(scope="module")
def model(runnel):
    with runnel.Model(make_gguf_file("dense"), threads=1, ctx_size=1024) as model:
        yield model


@pytest.fixture
def long_context_model(runnel, caplog):
    """A model whose context is so long that requests with IGNORE_EOS run until they are cancelled."""
    caplog.set_level(logging.INFO, "runnel")
    with runnel.Model(make_gguf_file("dense"), threads=1, ctx_size=1 << 20) as model:
        yield model


def start_python(site_directory, script, *arguments):
    command = [sys.executable, "-c", "import runnel, sys\n" + script, *arguments]
    return subprocess.Popen(command, cwd=site_directory, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_chat_matches_server(model, text_server):
    expected = extract_choices(text_server.post(CHAT, {"messages": MESSAGES} | SEEDED_PARAMS))
    response = model.chat(MESSAGES, **SEEDED_PARAMS)
    chunks = list(model.chat(MESSAGES, stream=True, **SEEDED_PARAMS))
    assert extract_choices(response) == extract_choices(chunks) == expected
    ChatCompletion.model_validate(response)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk)


def test_complete_matches_server(model, text_server):
    fields = {"seed": 7, "max_tokens": 9}
    expected = text_server.post("/v1/completions", {"prompt": "Once"} | fields)["choices"]
    assert model.complete("Once", **fields)["choices"] == expected
    chunks = model.complete("Once", stream=True, **fields)
    assert "".join(choice["text"] for chunk in chunks for choice in chunk["choices"]) == expected[0]["text"]


def test_embed_and_rerank_match_server(runnel):
    texts = ["It rained.", "Ada wrote it."]
    with runnel.Model(file := make_retrieval_gguf("embedding")) as model, Server(file) as server:
        expected = server.post("/v1/embeddings", {"input": texts, "dimensions": 8})
        assert model.embed(texts, dimensions=8)["data"] == expected["data"]
    with runnel.Model(file := make_retrieval_gguf("colbert")) as model, Server(file) as server:
        expected = server.post("/v1/rerank", {"query": "Who?", "documents": texts, "top_n": 1})
        assert model.rerank("Who?", texts, top_n=1)["results"] == expected["results"]


@pytest.mark.parametrize(("mode", "image_format"), [("RGB", "JPEG"), ("RGBA", "PNG"), ("P", "GIF"), ("CMYK", "JPEG")])
def test_chat_output_is_identical_for_every_image_input_type(runnel, vision_server, tmp_path, mode, image_format):
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotated by 90 degrees
    pixels = np.random.default_rng(0).integers(0, 256, (40, 64, 4), np.uint8)
    Image.fromarray(pixels).convert(mode).save(path := tmp_path / "é.image", image_format, exif=exif)
    data = path.read_bytes()
    fields = GREEDY | {"max_tokens": 3, "logprobs": True}

    def make_request_with_part(image_part):
        return make_user_request([image_part, {"type": "text", "text": "What?"}])

    expected = extract_choices(
        vision_server.chat(
            make_request_with_part({"type": "image_url", "image_url": {"url": to_data_url(data)}}) | fields
        )
    )
    image_inputs = [path, data, Image.open(io.BytesIO(data))]
    image_inputs += [{"type": "image_url", "image_url": {"url": url}} for url in (*image_inputs, to_data_url(data))]
    image_inputs += [{"type": "image_url", "image_url": path}]
    with runnel.Model(make_gguf_file("vl"), mmproj=make_mmproj_file("vl"), c=4096) as model:
        for image_input in image_inputs:
            assert extract_choices(model.chat(make_request_with_part(image_input)["messages"], **fields)) == expected
        messages = make_user_request([path, "What?"])["messages"]
        assert extract_choices(model.chat(messages, **fields)) == expected
        assert messages == make_user_request([path, "What?"])["messages"]
        for text in (str(path), path.as_uri()):
            for image_url in (text, {"url": text}):
                with pytest.raises(runnel.Error) as error_info:
                    model.chat(
                        make_request_with_part({"type": "image_url", "image_url": image_url})["messages"], **fields
                    )
                assert error_info.value.status == 400
        with pytest.raises(FileNotFoundError):
            model.chat(make_user_request([tmp_path / "absent.png"])["messages"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body", [make_user_request("word " * 2000), {"messages": MESSAGES, "temperature": "hot"}, {"messages": [7]}]
)
def test_chat_raises_server_error_message_when_request_is_invalid(runnel, model, text_server, body, stream):
    with pytest.raises(runnel.Error) as error_info:
        model.chat(**body, stream=stream)
    expected = (text_server.send(CHAT, body).expect_error(400)["message"], 400)
    for error in (error_info.value, pickle.loads(pickle.dumps(error_info.value))):
        assert (str(error), error.status) == expected


@pytest.mark.parametrize(
    ("source", "options", "expected_error"),
    [
        ("models/absent.gguf", {}, "models/absent.gguf"),
        (None, {"colour": 1}, "unknown flag --colour"),
        (None, {"ctx_size": "big"}, "--ctx-size: expected"),
        (None, {"alias": "a\0b"}, "NUL character"),
    ],
)
def test_model_constructor_reports_load_error(runnel, source, options, expected_error):
    with pytest.raises(runnel.Error, match=expected_error) as error_info:
        runnel.Model(source or make_gguf_file("dense"), **options)
    assert error_info.value.status is None


def test_model_options_map_to_flags(runnel):
    template = "{{ greeting }}{{ messages[0].content }}"
    options = {"chat_template": template, "chat_template_kwargs": {"greeting": "Hi " * 40}, "seed": None}
    with runnel.Model(
        make_hf_directory("dense"), alias=["first", "-last"], n=3, ignore_eos=True, cache_prompt=False, **options
    ) as model:
        for _ in range(2):
            response = model.chat(MESSAGES)
    assert response["usage"]["prompt_tokens"] > 40 and response["usage"]["completion_tokens"] == 3
    assert response["model"] in ("first", "-last") and response["timings"]["cache_n"] == 0


def test_model_downloads_repository_unless_local_path_exists(site_directory, tmp_path):
    script = (
        "print(runnel.Model(sys.argv[1]).chat([{'role': 'user', 'content': 'Hi'}])['choices'][0]['message']['content'])"
    )

    def run_chat(source):
        command = [sys.executable, "-c", "import runnel, sys\n" + script, source]
        environment = hub.make_environment(tmp_path / "home", PYTHONPATH=str(site_directory))
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=TIMEOUT_SECONDS)

    with run_mock_hub() as hub:
        hub.repositories["owner/name"] = {"name-Q4_0.gguf": make_scripted_model("From the Hub.").read_bytes()}
        assert run_chat("owner/name") == run_chat("owner/name:Q4_0") == "From the Hub.\n"
        (tmp_path / "owner").mkdir()
        shutil.copy(make_scripted_model("From here."), tmp_path / "owner/name")
        assert run_chat("owner/name") == "From here.\n"


def test_concurrent_chats_are_batched_and_match_sequential_output(long_context_model):
    conversations = [make_user_request(f"Question {i}")["messages"] for i in range(8)]
    expected = [extract_choices(long_context_model.chat(messages, **SEEDED_PARAMS)) for messages in conversations]
    active_stream = long_context_model.chat(MESSAGES, stream=True, **IGNORE_EOS)
    with ThreadPoolExecutor(8) as pool:
        assert (
            list(
                pool.map(
                    lambda messages: extract_choices(long_context_model.chat(messages, **SEEDED_PARAMS)), conversations
                )
            )
            == expected
        )
    assert next(active_stream)["choices"][0]["finish_reason"] is None


@pytest.mark.parametrize("consumed_count", [0, 3])
@pytest.mark.parametrize("calls_close", [False, True])
def test_closing_or_deleting_stream_cancels_request(long_context_model, caplog, consumed_count, calls_close):
    chunks = long_context_model.chat(MESSAGES, stream=True, **IGNORE_EOS)
    for _ in range(consumed_count):
        next(chunks)
    if calls_close:
        chunks.close()
    else:
        del chunks
    wait_until(lambda: "cancelled" in caplog.text, "the request to end")


def test_close_cancels_running_requests_and_rejects_new_ones(runnel, long_context_model):
    chunks = long_context_model.chat(MESSAGES, stream=True, **IGNORE_EOS)
    long_context_model.close()
    assert extract_choices(list(chunks))[0]["finish"] == "cancelled"
    with pytest.raises(runnel.Error, match="not open"):
        long_context_model.chat(MESSAGES)


def test_stream_keeps_model_alive(runnel):
    chunks = runnel.Model(make_gguf_file("dense"), threads=1).chat(MESSAGES, stream=True, max_tokens=500, **IGNORE_EOS)
    gc.collect()
    assert extract_choices(list(chunks))[0]["finish"] == "length"


def test_ctrl_c_cancels_request_and_model_remains_usable(long_context_model, caplog):
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
        long_context_model.chat(MESSAGES, **IGNORE_EOS)
    wait_until(lambda: "cancelled" in caplog.text, "the request to end")
    assert long_context_model.chat(MESSAGES, max_tokens=2, **IGNORE_EOS)["usage"]["completion_tokens"] == 2


def test_interpreter_exits_cleanly_during_stream(site_directory):
    script = "kept = runnel.Model(sys.argv[1], c=1 << 20).complete('Once', stream=True, ignore_eos=True)"
    process = start_python(site_directory, script, make_gguf_file("dense"))
    assert process.communicate(timeout=TIMEOUT_SECONDS) == ("", "") and process.returncode == 0


def test_module_entry_point_matches_executable(runnel, site_directory):
    def run_command(*command):
        result = subprocess.run(command, cwd=site_directory, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        return result.returncode, result.stdout, result.stderr

    assert run_command(sys.executable, "-m", "runnel", "--version") == (0, f"runnel {runnel.__version__}\n", "")
    assert run_command(sys.executable, "-m", "runnel", "é ?") == run_command(find_program("runnel"), "é ?")


def test_type_hints_distinguish_streaming_from_non_streaming(site_directory, tmp_path):
    statements = "reveal_type(m.chat([], top_k=1)); reveal_type(m.chat([], stream=True))"
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--cache-dir",
        tmp_path,
        "-c",
        f"import runnel; m = runnel.Model('a'); {statements}",
    ]
    revealed = subprocess.check_output(command, cwd=site_directory, text=True)
    assert re.findall(r'type is "(?:\w+\.)*(\w+)', revealed) == ["dict", "Generator"]
