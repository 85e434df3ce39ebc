"""What may load or evict a model of the pool, and what may not."""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import numpy as np
import ollama
import pytest

from support.hub import running_hub
from support.models import cached, gguf_file, hf_folder, mmproj_file, scripted_model
from support.models_gguf import write_text_gguf
from support.models_random import RANDOM_MODELS, WIDTH
from support.models_retrieval import retrieval_gguf
from support.pulls import CONTENT, FILE, REPO
from support.server import CHAT, PATIENCE, Server, serve_command, user, wait_for

HELLO = user("Hello.") | {"max_tokens": 1}


@pytest.fixture
def directory(tmp_path):
    (models := tmp_path / "models").mkdir()
    (models / "vision").mkdir()
    files = {
        "first.gguf": gguf_file("dense"),
        "second.gguf": gguf_file("moe"),
        "embedder.gguf": retrieval_gguf("embedding"),
        "safetensors": hf_folder("dense"),
        "vision/vl.gguf": gguf_file("vl"),
        "vision/mmproj-vl.gguf": mmproj_file("vl"),
    }
    for name, target in files.items():
        (models / name).symlink_to(target)
    return models


@pytest.fixture
def server(directory):
    with Server(None, "--models-dir", directory, "--models-max", 1) as running:
        running.chat(HELLO, model="first")
        yield running


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub() as running:
        running.repositories[REPO] = {FILE: CONTENT}
        monkeypatch.setenv("MODEL_ENDPOINT", running.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        yield running


def get_loaded(server):
    return {entry["id"] for entry in server.send("/models").json()["data"] if entry["status"]["value"] != "unloaded"}


def test_no_get_loads_a_model(server):
    for path in ("/props", "/slots", "/metrics", "/metrics/plain", "/lora-adapters", "/api/tags", "/v1/models/second"):
        assert server.send(f"{path}?model=second&autoload=true", headers={"Sec-Fetch-Site": "cross-site"}).status == 200
        assert get_loaded(server) == {"first"}
    assert "\nllamacpp:prompt_tokens_total 0" in server.send("/metrics?model=second").text


@pytest.mark.parametrize("name", ["second", "embedder", "safetensors", "vision"])
def test_metadata_is_the_same_before_and_after_a_load(server, name):
    def read_metadata():
        [tag] = [entry for entry in server.send("/api/tags").json()["models"] if entry["name"] == f"{name}:latest"]
        properties = server.send(f"/props?model={name}").json()
        return (
            server.post("/api/show", {"model": name}) | {"modified_at": None},
            tag | {"modified_at": None, "size": None},  # the size before a load includes padding
            [properties[key] for key in ("modalities", "chat_template", "model_path", "model_alias")],
            properties["default_generation_settings"]["n_ctx"],
        )

    before = read_metadata()
    assert get_loaded(server) == {"first"}
    server.post("/api/embed" if name == "embedder" else "/api/generate", {"model": name})
    assert get_loaded(server) == {name} and read_metadata() == before


def test_metrics_do_not_count_as_a_use(directory):
    with Server(None, "--models-dir", directory, "--models-max", 2) as server:
        for name in ("first", "second"):
            server.chat(HELLO, model=name)
        assert server.send("/metrics?model=first").status == 200
        server.chat(HELLO, model="vision")
        assert get_loaded(server) == {"second", "vision"}


def test_a_failed_load_evicts_nothing(directory, tmp_path, hub):
    content = gguf_file("dense").read_bytes()
    (directory / "truncated.gguf").write_bytes(content[:-1000])
    (directory / "unsupported.gguf").write_bytes(content.replace(b"lfm2", b"gpt2"))
    settings = {
        "missing": "model = absent.gguf",
        "download": "hf-repo = acme/absent",
        "second": "grammar = root ::= undefined",
        "safetensors": "lora = absent",
        "vision": "mmproj = absent.gguf",
    }
    (presets := tmp_path / "models.ini").write_text("".join(f"[{k}]\n{v}\n" for k, v in settings.items()))
    with Server(None, "--models-dir", directory, "--models-preset", presets, "--models-max", 1) as server:
        server.chat(HELLO, model="first")
        tags = {entry["name"]: entry["details"] for entry in server.send("/api/tags").json()["models"]}
        assert tags["download:latest"]["family"] == tags["truncated:latest"]["family"] == "unknown"
        assert not hub.authorizations
        for name in ("truncated", "unsupported", *settings):
            assert "failed to load" in server.send(CHAT, HELLO | {"model": name}).error(500)["message"]
            assert get_loaded(server) == {"first"}


@pytest.mark.parametrize("path", ["/api/generate", "/api/chat", "/api/embed", "/api/embeddings"])
def test_an_unload_request_loads_nothing(server, path):
    server.post(path, {"model": "second", "keep_alive": "0h0m"})
    assert get_loaded(server) == {"first"}
    reply = server.post(path, {"model": "first:latest", "keep_alive": 0})
    assert not get_loaded(server) and "second: loaded" not in server.log()
    assert "embed" in path or reply["done_reason"] == "unload"


def test_keep_alive_is_an_idle_timeout(server):
    client = ollama.Client(server.url)
    for keep_alive in (0, "50ms", 0.05):
        assert client.generate("first", "Hello.", options={"num_predict": 1}, keep_alive=keep_alive).eval_count == 1
        wait_for(lambda: not get_loaded(server), "the idle timeout")
    created_at = client.generate("first", keep_alive="1h30m").created_at
    [running] = client.ps().models
    assert abs(running.expires_at.timestamp() - datetime.fromisoformat(created_at).timestamp() - 5400) < PATIENCE
    client.generate("first", keep_alive=-1)
    assert client.ps().models[0].expires_at.year > running.expires_at.year + 50
    for invalid in ("soon", "5x", "", "1h30", True):
        assert server.send("/api/generate", {"model": "second", "keep_alive": invalid}).status == 400
    assert get_loaded(server) == {"first"}


def test_ollama_routes_answer_404_for_an_unknown_model(server):
    for path in ("/api/generate", "/api/chat", "/api/show", "/api/embed", "/api/embeddings"):
        reply = server.send(path, {"model": "absent"})
        assert (reply.status, reply.json()) == (404, {"error": "model 'absent' not found"})


def test_no_model_of_the_directory_is_hidden(directory):
    for name in ("a", "b"):
        (directory / "pair").mkdir(exist_ok=True)
        (directory / "pair" / f"{name}.gguf").symlink_to(scripted_model(f"I am {name}."))
    with Server(None, "--models-dir", directory) as server:
        for name in ("a", "b"):
            assert server.chat(user("Hi"), model=f"pair/{name}")["choices"][0]["message"]["content"] == f"I am {name}."
    (directory / "vision.gguf").symlink_to(gguf_file("dense"))
    command = serve_command(None, "--models-dir", directory)
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1 and 'both have the name "vision"' in result.stderr


def test_a_preset_value_runs_to_the_end_of_its_line(tmp_path):
    (presets := tmp_path / "models.ini").write_text(f'[a]\nmodel = {gguf_file("dense")}\ngrammar = root ::= "a #1 ;b"')
    with Server(None, "--models-preset", presets) as server:
        assert server.chat(user("Hello."), model="a")["choices"][0]["message"]["content"] == "a #1 ;b"


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("stage", ["/revision/", "/resolve/", "backoff"])
def test_a_signal_interrupts_a_download(hub, tmp_path, stop, stage):
    started, finished = threading.Event(), threading.Event()

    def stall(role, path):
        if stage == "backoff":
            started.set()
            return 429, b"", {"Retry-After": "300"}
        if stage in path:
            started.set()
            finished.wait(2 * PATIENCE)
        return None

    hub.intercept = stall
    (presets := tmp_path / "models.ini").write_text(f"[{REPO}]\ntemp = 0")
    with ThreadPoolExecutor() as executor, Server(None, "--models-preset", presets) as server:
        try:
            pending = executor.submit(server.send, CHAT, HELLO | {"model": REPO})
            assert started.wait(PATIENCE)
            server.process.send_signal(stop)
            assert pending.result().error(503) and server.process.wait(PATIENCE) == 0
            assert "the download was interrupted" in server.log()
        finally:
            finished.set()


def write_large_model(path):
    """The dense model with about 180 MiB of feed-forward weights."""
    model = RANDOM_MODELS["dense"]()
    for name in model.tensors:
        if ".feed_forward." in name:
            model.tensors[name] = np.zeros((WIDTH, 32768) if ".w2." in name else (32768, WIDTH), np.float32)
    write_text_gguf(model, "large", "F16", path)


@pytest.fixture
def large_server(directory):
    for name in ("large", "other-large"):
        (directory / f"{name}.gguf").symlink_to(cached("large.gguf", write_large_model))
    with Server(None, "--models-dir", directory, "-c", 2_000_000) as running:
        running.chat(HELLO, model="first")
        yield running


def test_a_model_that_cannot_fit_alone_evicts_nothing(large_server):
    large_server.cap_memory(100)
    assert "not enough memory" in large_server.send(CHAT, HELLO | {"model": "large"}).error(500)["message"]
    assert get_loaded(large_server) == {"first"}


def test_a_load_waits_for_the_memory_of_a_busy_model(large_server):
    server = large_server
    server.post("/models/unload", {"model": "first"})
    server.chat(HELLO, model="large")
    server.cap_memory(150)
    with ThreadPoolExecutor() as executor:
        with server.begin("/completion", {"model": "large", "prompt": "a", "ignore_eos": True}):
            wait_for(lambda: server.send("/slots?model=large").json()[0]["is_processing"], "the generation")
            pending = executor.submit(server.chat, HELLO, model="other-large")
            wait_for(lambda: "large: takes no more requests" in server.log(), "the busy model to be drained")
            assert get_loaded(server) == {"large", "other-large"} and not pending.done()
        assert pending.result()["model"] == "other-large" and get_loaded(server) == {"other-large"}


def test_an_idle_model_is_evicted_only_for_a_context_that_then_fits(large_server):
    server = large_server
    server.chat(HELLO, model="large")
    server.cap_memory(150)
    # 512 bytes of K/V a token: 391 MiB, and then 205 MiB.
    server.send("/completion", {"model": "first", "prompt": [5] * 800_000}).error(400)
    assert get_loaded(server) == {"first", "large"}
    with server.begin("/completion", {"model": "first", "prompt": [5] * 420_000}):
        wait_for(lambda: server.send("/slots?model=first").json()[0]["is_processing"], "the prompt to start")
        assert get_loaded(server) == {"first"}
