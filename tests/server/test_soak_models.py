"""Soak test: three models with --models-max 2, under concurrent inference, load, unload, list and disconnect."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

from support.adapters import make_random_lora_tensors, save_peft_directory
from support.models import make_gguf_file
from support.models_retrieval import make_retrieval_gguf
from support.server import CHAT, GREEDY, Server, extract_choices, make_user_request

REQUEST_COUNT = int(os.environ.get("RUNNEL_SOAK_REQUESTS", "128"))
CLIENT_COUNT = 8
TEXTS = [f"the river and the mill {i}" for i in range(4)]
ROUTES = {"generator": CHAT, "embedder": "/v1/embeddings", "reranker": "/v1/rerank"}


def make_request(name, index):
    if name == "generator":
        return (
            GREEDY
            | make_user_request(TEXTS[0])
            | {"max_tokens": 6, "logprobs": True, "lora": [{"id": 0, "scale": index}]}
        )
    return {"input": TEXTS[index:]} if name == "embedder" else {"query": TEXTS[index], "documents": TEXTS}


def get_output(server, name, index):
    response = server.post(ROUTES[name], make_request(name, index) | {"model": name})
    return extract_choices(response) if name == "generator" else response["data" if name == "embedder" else "results"]


def test_output_is_unchanged_after_model_unload_and_reload(tmp_path):
    adapter = save_peft_directory(tmp_path / "adapter", make_random_lora_tensors("dense", seed=0))
    files = {
        "generator": make_gguf_file("dense"),
        "embedder": make_retrieval_gguf("embedding"),
        "reranker": make_retrieval_gguf("colbert"),
    }
    expected = {}
    for name, file in files.items():
        (tmp_path / f"{name}.gguf").symlink_to(file)
        with Server(file, *(("--lora", adapter) if name == "generator" else ())) as single_model_server:
            expected[name] = [get_output(single_model_server, name, index) for index in range(len(TEXTS))]
    (tmp_path / "broken.gguf").write_bytes(b"GGUF")
    (presets := tmp_path / "models.ini").write_text(f"[generator]\nlora = {adapter}")

    with Server(None, "--models-dir", tmp_path, "--models-preset", presets, "--models-max", 2, "-t", 2) as server:

        def run_random_action(seed):
            rng = random.Random(seed)
            name, index, action = rng.choice(list(files)), rng.randrange(len(TEXTS)), rng.randrange(10)
            if action == 0:
                server.post(rng.choice(["/models/load", "/models/unload"]), {"model": name})
            elif action == 1:
                entries = server.send("/models").json()["data"]
                assert sum(entry["status"]["value"] == "loaded" for entry in entries) <= 2
            elif action == 2:
                server.start_request(ROUTES[name], make_request(name, index) | {"model": name}).close()
            elif action == 3:
                server.send(ROUTES[name], make_request(name, index) | {"model": "broken"}).expect_error(500)
            else:
                assert get_output(server, name, index) == expected[name][index]

        with ThreadPoolExecutor(CLIENT_COUNT) as executor:
            list(executor.map(run_random_action, range(REQUEST_COUNT)))
        assert server.read_log().count(": unloaded") >= len(files)
