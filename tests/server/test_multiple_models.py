"""Multi-model serving: model names, presets, loading and eviction."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest

from support.adapters import make_random_lora_tensors, save_peft_directory
from support.models import make_gguf_file, make_hf_directory, make_mmproj_file, make_scripted_model
from support.models_retrieval import make_retrieval_gguf
from support.programs import ROOT
from support.server import (
    CHAT,
    Server,
    extract_choices,
    make_clean_environment,
    make_image_part,
    make_serve_command,
    make_user_request,
    wait_until,
)

HELLO_REQUEST = make_user_request("Hello.") | {"max_tokens": 12}
UNBOUNDED_REQUEST = {"prompt": "a", "ignore_eos": True}


@pytest.fixture
def models_directory(tmp_path):
    models = tmp_path / "mes modèles"
    (models / "sees").mkdir(parents=True)
    for name in ("one", "two", "three"):
        (models / f"{name}.gguf").symlink_to(make_scripted_model(f"I am {name}."))
    (models / "dense.gguf").symlink_to(make_gguf_file("dense"))
    (models / "from hub").symlink_to(make_hf_directory("dense"))
    (models / "sees" / "vl.gguf").symlink_to(make_gguf_file("vl"))
    (models / "sees" / "mmproj-vl.gguf").symlink_to(make_mmproj_file("vl"))
    (models / "broken.gguf").write_bytes(make_gguf_file("dense").read_bytes()[:5000])
    for ignored_name in ("._one.gguf", "mmproj-other.gguf", "notes.txt"):
        (models / ignored_name).touch()
    return models


def get_model_states(server):
    return {entry["id"]: entry["status"]["value"] for entry in server.send("/models").json()["data"]}


def get_loaded_models(server):
    return {name for name, state in get_model_states(server).items() if state == "loaded"}


def get_chat_content(server, model, **overrides):
    return server.chat(make_user_request("Hello."), model=model, **overrides)["choices"][0]["message"]["content"]


def is_busy(server, model):
    return any(slot["is_processing"] for slot in server.send(f"/slots?model={model}").json())


def test_models_directory_serves_models_by_name(models_directory, text_server):
    with Server(None, "--models-dir", models_directory, "--models-max", 0) as server:
        assert get_model_states(server) == dict.fromkeys(
            ["broken", "dense", "from hub", "one", "sees", "three", "two"], "unloaded"
        )
        assert [get_chat_content(server, name) for name in ("one", "two")] == ["I am one.", "I am two."]
        response = server.chat(HELLO_REQUEST, model="dense")
        assert response["model"] == "dense" and extract_choices(response) == extract_choices(
            text_server.chat(HELLO_REQUEST)
        )
        server.chat(make_user_request([make_image_part(40)]), model="sees", max_tokens=1)
        server.chat(HELLO_REQUEST, model="from hub")
        assert server.send("/props?model=from+hub").json()["model_alias"] == "from hub"
        assert get_loaded_models(server) == {"one", "two", "dense", "sees", "from hub"}
        assert server.send("/v1/models/from%20hub").json()["meta"]["n_embd"] > 0
        assert server.send("/v1/models/sees").json()["architecture"]["input_modalities"] == ["text", "image"]
        assert server.send("/health").status == 200


def test_model_field_selects_model_in_every_protocol(models_directory):
    with Server(None, "--models-dir", models_directory, "--models-max", 1) as server:
        assert (
            server.post("/v1/messages", HELLO_REQUEST | {"model": "one", "max_tokens": 99})["content"][0]["text"]
            == "I am one."
        )
        first = server.post("/v1/responses", {"model": "two", "input": "Hello."})
        client = ollama.Client(server.url)
        assert "three:latest" in [model.model for model in client.list().models]
        assert client.chat("three:latest", HELLO_REQUEST["messages"]).message.content == "I am three."
        assert [model.model for model in client.ps().models] == ["three:latest"]
        follow_up = server.post(
            "/v1/responses", {"model": "two", "input": "Again.", "previous_response_id": first["id"]}
        )
        assert follow_up["usage"]["input_tokens"] > first["usage"]["total_tokens"]


def test_model_name_is_not_resolved_as_path(models_directory):
    with Server(None, "--models-dir", models_directory) as server:
        for name in (
            "one.gguf",
            str(models_directory / "one.gguf"),
            f"../{models_directory.name}/one",
            "sees/vl",
            "acme/Tiny-GGUF",
        ):
            for path in (CHAT, "/models/load", "/models/unload"):
                assert (
                    "there is no model"
                    in server.send(path, HELLO_REQUEST | {"model": name}).expect_error(400)["message"]
                )
        assert "model is missing" in server.send(CHAT, HELLO_REQUEST).expect_error(400)["message"]
        assert "model is missing" in server.send("/props").expect_error(400)["message"]
        assert "model" in server.send(CHAT, HELLO_REQUEST | {"model": 1}).expect_error(400)["message"]
        assert not get_loaded_models(server)


def test_corrupt_model_fails_only_its_requests_until_replaced(models_directory):
    with Server(None, "--models-dir", models_directory) as server:
        assert get_chat_content(server, "one") == "I am one."
        assert "broken.gguf" in server.send(CHAT, HELLO_REQUEST | {"model": "broken"}).expect_error(500)["message"]
        assert server.send("/v1/models/broken").json()["status"] == {"value": "unloaded", "failed": True}
        assert get_chat_content(server, "one") == "I am one."
        (models_directory / "broken.gguf").write_bytes((models_directory / "two.gguf").read_bytes())
        assert get_chat_content(server, "broken") == "I am two."


def test_least_recently_used_idle_model_is_evicted(models_directory):
    with Server(None, "--models-dir", models_directory, "--models-max", 2, "-c", 400_000) as server:
        for name in ("one", "two", "one", "three"):
            get_chat_content(server, name)
        assert get_loaded_models(server) == {"one", "three"}
        with server.start_request("/completion", UNBOUNDED_REQUEST | {"model": "dense"}):
            wait_until(lambda: is_busy(server, "dense"), "the generation")
            for name in ("one", "two"):
                get_chat_content(server, name)
                assert get_loaded_models(server) == {"dense", name}


def test_load_and_unload_wait_for_running_requests(models_directory):
    with (
        Server(None, "--models-dir", models_directory, "--models-max", 1, "-c", 400_000) as server,
        ThreadPoolExecutor() as executor,
    ):
        with server.start_request("/completion", UNBOUNDED_REQUEST | {"model": "dense"}):
            wait_until(lambda: is_busy(server, "dense"), "the generation")
            with server.start_request(CHAT, HELLO_REQUEST | {"model": "two"}):
                wait_until(lambda: get_model_states(server)["two"] == "loading", "a load")
            wait_until(lambda: get_model_states(server)["two"] == "unloaded", "the abandoned load to be cancelled")
            pending_load = executor.submit(get_chat_content, server, "one")
            unload = executor.submit(server.post, "/models/unload", {"model": "dense"})
            wait_until(lambda: get_model_states(server)["one"] == "loading", "a load")
            assert get_loaded_models(server) == {"dense"} and not pending_load.done() and not unload.done()
        assert pending_load.result() == "I am one." and unload.result() == {"success": True}


def test_busy_model_does_not_starve_pending_load(models_directory):
    with (
        Server(None, "--models-dir", models_directory, "--models-max", 1, "-c", 400_000) as server,
        ThreadPoolExecutor() as executor,
    ):
        with server.start_request("/completion", UNBOUNDED_REQUEST | {"model": "dense"}):
            wait_until(lambda: is_busy(server, "dense"), "the generation")
            pending_load = executor.submit(get_chat_content, server, "one")
            wait_until(
                lambda: "dense: accepts no more requests" in server.read_log(), "the busy model to start draining"
            )
            queued_request = executor.submit(server.chat, HELLO_REQUEST, model="dense")
        assert pending_load.result() == "I am one." and queued_request.result()["model"] == "dense"
        assert server.read_log().count("dense: loaded") == 2


def test_models_load_explicitly_when_autoload_is_disabled(models_directory):
    with Server(None, "--models-dir", models_directory, "--no-models-autoload") as server:
        assert "is not loaded" in server.send(CHAT, HELLO_REQUEST | {"model": "one"}).expect_error(400)["message"]
        assert server.post("/models/load", {"model": "one"}) == {"success": True}
        assert get_chat_content(server, "one") == "I am one."
        server.post(CHAT + "?autoload=true", HELLO_REQUEST | {"model": "two"})
        assert server.post("/models/unload", {"model": "one"}) == {"success": True}
        assert get_loaded_models(server) == {"two"}


def test_unload_releases_model_memory(models_directory):
    with Server(None, "--models-dir", models_directory) as server:
        get_chat_content(server, "one")
        baseline_mib = server.get_resident_mib()
        server.post("/completion", {"model": "dense", "prompt": [[i] * 500 for i in range(100)], "n_predict": 1})
        growth_mib = server.get_resident_mib() - baseline_mib
        server.post("/models/unload", {"model": "dense"})
        assert growth_mib > 10 and server.get_resident_mib() - baseline_mib < growth_mib / 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_presets_configure_models(models_directory, tmp_path, encoding):
    presets = tmp_path / "models.ini"
    text = f"""version = 1
        ; For all.
        [*]
        c = 300
        temp = 0.5
        LLAMA_ARG_N_PARALLEL = 3
        [dense]
        ctx-size = 200
        top_k = 7
        no-cache-prompt = true
        jinja = true
        load-on-startup = true
        [my/parrot-1.2:Q8]
        model = {models_directory / "one.gguf"}
        alias = polly
    """
    presets.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    with Server(None, "--models-dir", models_directory, "--models-preset", presets, "--temp", 0.25) as server:
        wait_until(lambda: get_loaded_models(server) == {"dense"}, "the load on startup")
        get_chat_content(server, "polly")
        for name, context_length in (("dense", 200), ("my%2Fparrot-1.2%3AQ8", 300)):
            props = server.send(f"/props?model={name}").json()
            settings = props["default_generation_settings"]
            assert (settings["n_ctx"], props["total_slots"], settings["params"]["temperature"]) == (
                context_length,
                3,
                0.25,
            )
            assert (settings["params"]["top_k"] == 7) == (name == "dense")
        assert [server.chat(HELLO_REQUEST, model="dense")["timings"]["cache_n"] for _ in range(2)] == [0, 0]
        assert server.chat(HELLO_REQUEST, model="polly")["model"] == "my/parrot-1.2:Q8"


@pytest.mark.parametrize(
    ("text", "flags", "expected_error"),
    [
        ("[a]\nmodel = a\nctx = 1", [], "[a] unknown key ctx"),
        ("[a]\nmodel = a\nc = many", [], "[a] -c: expected a number"),
        ("[a]\nc = 1", [], "[a] no model"),
        ("[a]\nmodel", [], "line 2"),
        ("c = 1", [], "c is outside any section"),
        ("", [], "no models in"),
        ("[a]\nmodel = a\napi-key = k", [], "[a] API keys must be set on the command line"),
        ("[a]\nmodel = a\nhost = 127.0.0.2\nmodels-max = 1", [], "[a] a flag of the whole server"),
        ("[a]\nmodel = a\nc = 1 # tokens", [], "[a] -c: expected a number"),
        ("[a]\nmodel = a\n[b]\nmodel = b\nalias = a", [], 'two models have the name "a"'),
        ("[*]\nload-on-startup = 1\n[a]\nm = a\n[b]\nm = b", ["--models-max", 1], "2 models have load-on-startup"),
        ("[a]\nmodel = a", ["-m", "b"], "cannot be combined with -m"),
        ("", ["--models-dir", "absent"], "cannot list absent"),
    ],
)
def test_invalid_preset_fails_startup(tmp_path, text, flags, expected_error):
    (tmp_path / "models.ini").write_text(text)
    command = make_serve_command(None, "--models-preset", "models.ini", *flags)
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and expected_error in result.stderr


def test_adapter_scales_persist_across_eviction(models_directory, tmp_path):
    adapter = save_peft_directory(tmp_path / "adapter", make_random_lora_tensors("dense", seed=0))
    (presets := tmp_path / "models.ini").write_text(f"[dense]\nlora = {adapter}")
    with Server(None, "--models-dir", models_directory, "--models-preset", presets, "--models-max", 1) as server:
        assert server.send("/lora-adapters?model=dense", [{"id": 0, "scale": 0.5}]).status == 200
        get_chat_content(server, "one")
        assert server.send("/lora-adapters?model=dense").json()[0]["scale"] == 0.5 and get_loaded_models(server) == {
            "one"
        }
        server.chat(HELLO_REQUEST, model="adapter")
        assert server.send("/lora-adapters?model=dense").json()[0]["scale"] == 0.5
        assert server.read_log().count("dense: loaded") == 2


def test_embedding_model_rejects_adapter(tmp_path):
    adapter = save_peft_directory(tmp_path, make_random_lora_tensors("dense", seed=0, modules="q_proj"))
    result = subprocess.run(
        make_serve_command(make_retrieval_gguf("embedding"), "--lora", adapter), capture_output=True, text=True
    )
    assert result.returncode == 1 and "an embedding model and does not support adapters" in result.stderr


def test_rag_example_prints_output_and_sources(tmp_path):
    models = {"embedder": make_retrieval_gguf("embedding"), "reranker": make_retrieval_gguf("colbert")}
    for name, file in (models | {"generator": make_scripted_model("The mill.")}).items():
        (tmp_path / f"{name}.gguf").symlink_to(file)
    passages = ["The river runs.", "The mill is old.", "It rains in town.", "A fox and a dog.", "Évening comes."]
    (tmp_path / "passages.txt").write_text("\n\n".join(passages), "utf-8")
    with Server(None, "--models-dir", tmp_path) as server:
        example = [sys.executable, ROOT / "examples" / "answer_from_documents.py", tmp_path / "passages.txt", "What?"]
        output = subprocess.check_output(
            [*example, "--url", f"{server.url}/v1"], env=make_clean_environment(), text=True
        )
        assert get_loaded_models(server) == {"embedder", "reranker", "generator"}
        ranking = server.post("/rerank", {"model": "reranker", "query": "What?", "documents": passages})["results"]
    assert output.splitlines() == ["The mill.", "", "Sources:", *(passages[result["index"]] for result in ranking[:3])]


def test_load_route_returns_501_in_single_model_mode(text_server):
    text_server.send("/models/load", {"model": "any"}).expect_error(501)
