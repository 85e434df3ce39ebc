"""Embedding and rerank routes. tests/service/test_retrieval.py compares their values with the reference."""

import json
import select
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import openai
import pytest

from support.checkpoints import rewrite_gguf, run_expecting_error, run_runnel
from support.models import make_gguf_file
from support.models_retrieval import make_retrieval_gguf
from support.models_tokenizer import get_tokenizer
from support.programs import find_program
from support.server import CHAT, TIMEOUT_SECONDS, Server, make_user_request, wait_until

EMBEDDINGS_ROUTE = "/v1/embeddings"
TEXTS = ["Hello, world!", "a", "The quick brown fox jumps over the lazy dog. " * 9, "", "Größe"]
OVERLONG_TEXT = "What is the weather in Paris today? " * 90
RERANK_REQUEST = {"query": "the weather", "documents": TEXTS}


@pytest.fixture(scope="module")
def embedding_server():
    with Server(make_retrieval_gguf("embedding"), "--embeddings", "-c", 8192) as server:
        yield server


@pytest.fixture(scope="module")
def colbert_server():
    with Server(make_retrieval_gguf("colbert"), "--reranking", "--pooling", "rank") as server:
        yield server


def get_embeddings(server, texts, **overrides):
    return np.float32(
        [item["embedding"] for item in server.post(EMBEDDINGS_ROUTE, {"input": texts, **overrides})["data"]]
    )


def encode_text(text):
    return get_tokenizer().encode(text).ids


def test_openai_embeddings_support_base64_token_ids_and_dimensions(embedding_server):
    client = openai.OpenAI(base_url=f"{embedding_server.url}/v1", api_key="none")
    expected = get_embeddings(embedding_server, TEXTS)
    response = client.embeddings.create(model="any", input=TEXTS)  # the SDK requests base64 encoding
    assert [item.index for item in response.data] == list(range(len(TEXTS)))
    assert np.array_equal(np.float32([item.embedding for item in response.data]), expected)
    assert response.usage.prompt_tokens == response.usage.total_tokens == sum(len(encode_text(text)) for text in TEXTS)
    assert np.array_equal(get_embeddings(embedding_server, [encode_text(text) for text in TEXTS]), expected)
    assert np.array_equal(get_embeddings(embedding_server, encode_text(TEXTS[0])), expected[:1])
    truncated = expected[:, :7] / np.linalg.norm(expected[:, :7], axis=1, keepdims=True)
    np.testing.assert_allclose(get_embeddings(embedding_server, TEXTS, dimensions=7), truncated, atol=1e-6)


def test_embeddings_are_equal_across_protocols(embedding_server):
    expected, client = get_embeddings(embedding_server, TEXTS), ollama.Client(embedding_server.url)
    assert np.array_equal(np.float32(embedding_server.post("/embed", {"inputs": TEXTS})), expected)
    assert np.array_equal(np.float32(client.embed("any", TEXTS).embeddings), expected)
    assert client.embed("any", []).embeddings == []
    assert client.show("any").capabilities == ["embedding"]
    raw = np.array(client.embeddings("any", TEXTS[0]).embedding)
    divisors = {-1: 1, 0: np.abs(raw).max() / 32760} | {p: np.linalg.norm(raw, p) for p in (1, 2, 3)}
    for norm, divisor in divisors.items():
        [item] = embedding_server.post("/embeddings", {"content": TEXTS[0], "embd_normalize": norm})
        np.testing.assert_allclose(item["embedding"], [raw / divisor], rtol=1e-6)
    for fields in ({"embd_normalize": -1}, {"normalize": False}):
        np.testing.assert_allclose(get_embeddings(embedding_server, TEXTS[0], **fields), [raw], rtol=1e-6)
    np.testing.assert_allclose(raw / divisors[2], expected[0], rtol=1e-6)


@pytest.mark.parametrize("name", ["embedding", "colbert", "colbert-causal", "encoder"])
@pytest.mark.parametrize("flags", [(), ("--quantize", "Q4_0")])
def test_embeddings_are_batch_invariant(name, flags):
    def embed_texts(server, texts):
        return [item["embedding"] for item in server.post("/embedding", {"input": texts})]

    with Server(make_retrieval_gguf(name), "-ub", 16, *flags) as server:
        expected = [embed_texts(server, text)[0] for text in TEXTS]
    with Server(make_retrieval_gguf(name), "-t", 3, *flags) as server, ThreadPoolExecutor(8) as executor:
        assert embed_texts(server, TEXTS[::-1] * 5) == expected[::-1] * 5
        assert list(executor.map(lambda text: embed_texts(server, text)[0], TEXTS * 4)) == expected * 4


def test_cls_pooling_is_bit_identical_to_first_unpooled_row(embedding_server):
    with Server(make_retrieval_gguf("embedding"), "--pooling", "none") as server:
        first_rows = [item["embedding"][:1] for item in server.post("/embedding", {"input": TEXTS})]
    assert [
        item["embedding"] for item in embedding_server.post("/embedding", {"input": TEXTS, "embd_normalize": -1})
    ] == first_rows


def test_overlong_input_is_rejected_or_truncated(embedding_server):
    message = embedding_server.send(EMBEDDINGS_ROUTE, {"input": ["a", OVERLONG_TEXT]}).expect_error(400)["message"]
    assert f"input[1] has {len(encode_text(OVERLONG_TEXT))} tokens" in message
    assert all(part in message for part in ("512", '"truncate": true', "--truncate"))
    assert (
        embedding_server.send("/embed", {"inputs": OVERLONG_TEXT, "truncate": False}).json()["error_type"]
        == "Validation"
    )
    assert embedding_server.send("/api/embed", {"input": OVERLONG_TEXT, "truncate": False}).status == 400
    assert (
        "has about"
        in embedding_server.send(EMBEDDINGS_ROUTE, {"input": OVERLONG_TEXT * 400}).expect_error(400)["message"]
    )

    truncated = get_embeddings(embedding_server, encode_text(OVERLONG_TEXT)[:512])
    assert np.array_equal(get_embeddings(embedding_server, OVERLONG_TEXT * 400, truncate=True), truncated)
    assert np.array_equal(
        np.float32(embedding_server.post("/api/embed", {"input": OVERLONG_TEXT})["embeddings"]), truncated
    )
    assert np.array_equal(np.float32(embedding_server.post("/embed", {"inputs": OVERLONG_TEXT})), truncated)
    with Server(make_retrieval_gguf("embedding"), "-c", 2048, "-ub", 2048) as server:
        assert server.post(EMBEDDINGS_ROUTE, {"input": OVERLONG_TEXT})["usage"]["prompt_tokens"] == len(
            encode_text(OVERLONG_TEXT)
        )


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input must not be empty"),
        ({"input": [[]]}, "input[0] has no tokens"),
        ({"input": ["a", {}]}, "a string, a list of token ids"),
        ({"input": [[1, 9906]]}, "check_embedding_ctx_length=False"),
        ({"input": [1, -1]}, "a token id in input"),
        ({"dimensions": 193}, "dimensions must be at most 192"),
        ({"dimensions": 0}, "dimensions"),
        ({"encoding_format": "int8"}, "float or base64"),
        ({"prompt_name": "query"}, "the model has no prompts"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens is not supported"),
        ({"truncation_direction": "Left"}, "truncation_direction"),
        ({"add_special_tokens": False}, "add_special_tokens"),
    ],
)
def test_embeddings_route_rejects_invalid_request(embedding_server, fields, expected_error):
    assert (
        expected_error in embedding_server.send(EMBEDDINGS_ROUTE, {"input": "a"} | fields).expect_error(400)["message"]
    )


def test_rerank_supports_all_request_and_response_formats(colbert_server):
    results = colbert_server.post("/rerank", RERANK_REQUEST)["results"]
    scores = [result["relevance_score"] for result in results]
    assert scores == sorted(set(scores), reverse=True) and len(scores) == len(TEXTS)
    for path in ("/reranking", "/v1/rerank", "/v1/reranking", "/v2/rerank"):
        response = colbert_server.post(path, RERANK_REQUEST | {"top_n": 2})
        assert response["results"] == results[:2] and {"id", "meta", "model", "usage"} <= response.keys()
    jina_request = RERANK_REQUEST | {"documents": [{"text": text} for text in TEXTS], "return_documents": True}
    assert colbert_server.post("/v1/rerank", jina_request)["results"] == [
        result | {"document": {"text": TEXTS[result["index"]]}} for result in results
    ]
    assert colbert_server.post("/rerank", {"query": RERANK_REQUEST["query"], "texts": TEXTS, "return_text": True}) == [
        {"index": result["index"], "score": result["relevance_score"], "text": TEXTS[result["index"]]}
        for result in results
    ]
    raw = colbert_server.post("/rerank", {"query": RERANK_REQUEST["query"], "texts": TEXTS, "raw_scores": True})
    np.testing.assert_allclose([result["score"] for result in raw], 32 * np.array(scores), rtol=1e-6)
    assert (
        "dimensions"
        in colbert_server.send("/embedding", {"content": "a", "dimensions": 2}).expect_error(400)["message"]
    )
    document_prefix = get_tokenizer().decode(encode_text(OVERLONG_TEXT)[1:6])
    truncated = colbert_server.post(
        "/v2/rerank", RERANK_REQUEST | {"documents": [OVERLONG_TEXT], "max_tokens_per_doc": 5}
    )
    assert (
        truncated["results"]
        == colbert_server.post("/v2/rerank", RERANK_REQUEST | {"documents": [document_prefix]})["results"]
    )


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"query": None}, "query"),
        ({"documents": []}, "one or more texts"),
        ({"documents": ["a", {"image": "b"}]}, "documents[1].text"),
        ({"documents": [OVERLONG_TEXT], "truncate": False}, "documents[0] has"),
        ({"rank_fields": ["title"]}, "rank_fields"),
    ],
)
def test_rerank_rejects_invalid_request(colbert_server, fields, expected_error):
    assert expected_error in colbert_server.send("/rerank", RERANK_REQUEST | fields).expect_error(400)["message"]


def test_error_names_model_type_when_route_is_unsupported(embedding_server, colbert_server, text_server):
    request = (
        make_user_request(OVERLONG_TEXT)
        | RERANK_REQUEST
        | {"prompt": OVERLONG_TEXT, "input": "a", "inputs": "a", "max_tokens": 1}
    )
    generation_routes = [
        CHAT,
        "/v1/completions",
        "/completion",
        "/v1/responses",
        "/v1/messages",
        "/api/chat",
        "/api/generate",
    ]
    for server, model_type, paths in [
        (embedding_server, "an embedding model", [*generation_routes, "/rerank"]),
        (colbert_server, "a ColBERT model", [CHAT, EMBEDDINGS_ROUTE, "/embed", "/api/embed"]),
        (text_server, "a text generator", [EMBEDDINGS_ROUTE, "/embedding", "/embed", "/api/embeddings", "/rerank"]),
    ]:
        for path in paths:
            response = server.send(path, {"input": OVERLONG_TEXT} if path == "/v1/responses" else request)
            assert response.status == 400 and f"the model is {model_type}, which" in response.text, (
                path,
                response.text,
            )
    assert "the model is an encoder" in run_expecting_error("run", "-m", make_retrieval_gguf("encoder"), "Hi")
    assert "the model is a text generator" in run_expecting_error("embed", "-m", make_gguf_file("dense"), input="")


def test_large_request_does_not_block_others_and_is_cancelled_on_disconnect():
    with Server(make_retrieval_gguf("embedding"), "-np", 1) as server:
        with server.start_request(EMBEDDINGS_ROUTE, {"input": [TEXTS[2] * 3] * 20_000, "dimensions": 1}) as connection:
            wait_until(lambda: server.get_metrics()["llamacpp:prompt_tokens_total"], "the large request to start")
            assert len(get_embeddings(server, "a")) == 1
            assert select.select([connection], [], [], 0)[0] == []
        server.wait_for_load(0)
        assert server.get_metrics()["llamacpp:prompt_tokens_total"] < 10_000 * len(encode_text(TEXTS[2] * 3))


def test_embedding_forward_pass_counts_against_memory_budget():
    with Server(make_retrieval_gguf("encoder"), "--memory-budget", 24) as server:
        assert "memory" in server.send("/embedding", {"input": [5] * 8000}).expect_error(400)["message"]
        assert len(server.post("/embedding", {"input": [5] * 600})[0]["embedding"]) == 600


def test_newer_retrieval_settings_version_is_rejected(tmp_path):
    model_path = rewrite_gguf(make_retrieval_gguf("colbert"), tmp_path / "later.gguf", {"runnel.retrieval.version": 2})
    assert "runnel.retrieval.version is 2" in run_expecting_error("inspect", model_path)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_embed_command_writes_one_embedding_per_line(embedding_server, tmp_path, line_end):
    command = ("embed", "-m", make_retrieval_gguf("embedding"), "-t", 1)
    (tmp_path / "lines").write_bytes(line_end.join(TEXTS).encode("utf-8-sig"))
    lines = [
        json.loads(line) for line in run_runnel(*command, tmp_path / "lines", "--prefix", "q: ").stdout.splitlines()
    ]
    assert [line["index"] for line in lines] == list(range(len(TEXTS)))
    expected = get_embeddings(embedding_server, [f"q: {text}" for text in TEXTS])
    assert np.array_equal(np.float32([line["embedding"] for line in lines]), expected)
    (tmp_path / "lines").write_text("a\nb", "utf-16")
    assert "line 1 is not UTF-8" in run_expecting_error(*command, tmp_path / "lines")
    assert "line 2 has" in run_expecting_error(*command, input=f"a\n{OVERLONG_TEXT}\n")
    assert len(run_runnel(*command, "--truncate", input=f"a\n{OVERLONG_TEXT}\n").stdout.splitlines()) == 2


def test_embed_command_writes_output_before_end_of_input(colbert_server):
    command = [find_program("runnel"), "embed", "-m", make_retrieval_gguf("colbert"), "-t", "1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"[D] Hello\n")
        assert select.select([process.stdout], [], [], TIMEOUT_SECONDS)[0]
        assert [json.loads(process.stdout.readline())] == colbert_server.post("/embedding", {"content": "[D] Hello"})
    assert process.returncode == 0
