"""Complete models on the GPU, against transformers, the CPU and other GPU configurations."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from sentence_transformers import MultiVectorEncoder, SentenceTransformer

from support.models import make_gguf_file, make_hf_directory, make_mmproj_file
from support.models_retrieval import make_retrieval_directory, make_retrieval_gguf
from support.parity import F16_TOLERANCE, compute_row_errors, load_reference_model, make_random_tokens, run_driver
from support.retrieval_reference import TOLERANCE, assert_vectors_close, load_retrieval_reference
from support.server import GREEDY, Server, extract_choices, make_user_request, to_data_url

pytestmark = pytest.mark.usefixtures("gpu")

LOGPROB_PARAMS = {"max_tokens": 8, "logprobs": True, "top_logprobs": 2, "ignore_eos": True}
LONG_REQUEST = (
    make_user_request("river stone a the 7 über " * 6) | LOGPROB_PARAMS
)  # over 64 tokens, so prefill uses cuBLASLt


def make_gpu_server(model, *flags):
    return Server(model, "-ngl", 99, "--spec-type", "none", *flags)


def extract_logprobs(response):
    return {
        (i, entry["token"]): entry["logprob"] for i, entry in enumerate(response["choices"][0]["logprobs"]["content"])
    }


@pytest.mark.parametrize(
    ("name", "matrix_type"), [("dense", "F16"), ("moe", "BF16"), ("llama", "F32"), ("lfm3", "F16")]
)
def test_gpu_logits_match_transformers(name, matrix_type, monkeypatch):
    import torch

    monkeypatch.setenv("RUNNEL_TEST_GPU", "1")
    tokens = make_random_tokens(75, seed=94)[:40]  # no expert selection is near a tie
    actual = run_driver("text", make_gguf_file(name, matrix_type), 16, stdin=tokens)
    expected = load_reference_model(name)(input_ids=torch.tensor([tokens])).logits[0].numpy()
    assert compute_row_errors(actual, expected).max() < F16_TOLERANCE


def test_gpu_prompt_rows_match_cpu(monkeypatch):
    def compute_rows():
        values = run_driver("rows", make_gguf_file("dense"), 3, 9, "crowded", stdin=make_random_tokens(12, 1))
        return values[2:-3].reshape(6, -1)[:, 1:], values[-3:]

    monkeypatch.delenv("RUNNEL_TEST_GPU", raising=False)
    expected, expected_logprobs = compute_rows()
    monkeypatch.setenv("RUNNEL_TEST_GPU", "1")
    actual, logprobs = compute_rows()
    assert compute_row_errors(actual, expected).max() < F16_TOLERANCE
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=0.02)


@pytest.mark.parametrize("drafter", ["drafter", "drafter-reduced"])
def test_gpu_drafts_match_cpu(drafter, monkeypatch):
    def compute_drafts():
        values = run_driver(
            "draft",
            make_gguf_file("dense"),
            make_gguf_file(drafter),
            6,
            1 << 20,
            1 << 20,
            stdin=make_random_tokens(12, 1),
        )
        return values.reshape(6, -1)

    monkeypatch.delenv("RUNNEL_TEST_GPU", raising=False)
    expected = compute_drafts()
    monkeypatch.setenv("RUNNEL_TEST_GPU", "1")
    actual = compute_drafts()
    np.testing.assert_array_equal(actual[:, 0], expected[:, 0])
    np.testing.assert_allclose(actual[:, 1], expected[:, 1], atol=F16_TOLERANCE)
    assert compute_row_errors(actual[:, 2:], expected[:, 2:]).max() < F16_TOLERANCE


@pytest.mark.parametrize("name", ["vl", "lfm3-vl"])
def test_gpu_image_logprobs_match_cpu(name):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)).save(file, "PNG")
    request = (
        make_user_request([{"type": "image_url", "image_url": {"url": to_data_url(file.getvalue())}}])
        | LOGPROB_PARAMS
        | {"max_tokens": 3}
    )
    with Server(make_gguf_file(name), "--mmproj", make_mmproj_file(name)) as server:
        expected = extract_logprobs(server.chat(request))
    with make_gpu_server(make_gguf_file(name), "--mmproj", make_mmproj_file(name)) as server:
        # Logits are of order 1, and each of about 20 matmuls rounds its input with relative error 2^-11.
        assert extract_logprobs(server.chat(request)) == pytest.approx(expected, abs=0.02)
        assert "using the GPU" in server.read_log()


def test_gpu_output_is_bit_identical_with_drafter():
    """The drafter reads a layer after the last attention layer, which changes where prefill drops unneeded rows."""
    with make_gpu_server(make_gguf_file("dense", "Q4_0")) as server:
        non_speculative = server.chat(LONG_REQUEST)
    flags = ("--spec-type", "draft-dspark", "-md", make_hf_directory("drafter"), "--spec-fixed")
    with Server(make_gguf_file("dense", "Q4_0"), "-ngl", 99, *flags) as server:
        speculative = server.chat(LONG_REQUEST)
        assert "using the GPU" in server.read_log()
    assert non_speculative["usage"]["prompt_tokens"] > 64 and speculative["timings"]["draft_n"] > 10
    assert extract_choices(speculative) == extract_choices(non_speculative)


def test_gpu_output_is_bit_identical_when_drafter_is_paused():
    """No draft is accepted, so target hidden states are buffered on the device and passed across a page boundary."""
    request = make_user_request("Hi") | LOGPROB_PARAMS | {"max_tokens": 30}
    with make_gpu_server(make_gguf_file("dense", "Q4_0")) as server:
        non_speculative = server.chat(request)
    with Server(make_gguf_file("dense", "Q4_0"), "-ngl", 99, "-md", make_hf_directory("drafter")) as server:
        assert extract_choices(server.chat(request)) == extract_choices(non_speculative)
        assert "using the GPU" in server.read_log()


@pytest.mark.parametrize(("name", "pooling"), [("embedding", "cls"), ("embedding", "mean"), ("encoder", "none")])
def test_gpu_embeddings_match_sentence_transformers(name, pooling):
    model = load_retrieval_reference(SentenceTransformer, make_retrieval_directory("embedding"))
    texts = ["a", "Hello, world!", "river stone a the 7 über " * 6 + "End"]
    pool = {"cls": lambda rows: rows[:1], "mean": lambda rows: rows.mean(0)[None], "none": lambda rows: rows}[pooling]
    expected = [pool(rows).numpy() for rows in model.encode(texts, batch_size=1, output_value="token_embeddings")]
    with Server(make_retrieval_gguf(name), "-ngl", 99, "--pooling", pooling, "--embd-normalize", -1) as server:
        for item, rows in zip(server.post("/embedding", {"content": texts}), expected, strict=True):
            assert_vectors_close(item["embedding"], rows)
        assert "using the GPU" in server.read_log()


@pytest.mark.parametrize("name", ["colbert", "colbert-causal"])
def test_gpu_rerank_masks_query_padding(name):
    model = load_retrieval_reference(MultiVectorEncoder, make_retrieval_directory(name))
    documents = ["It rained.", "Ada wrote it, in 1843."]
    query_embeddings = model.encode_query(["Who?"])
    expected = model.similarity(query_embeddings, model.encode_document(documents, batch_size=1))[0].numpy() / len(
        query_embeddings[0]
    )
    with Server(make_retrieval_gguf(name), "-ngl", 99) as server:
        results = server.post("/rerank", {"query": "Who?", "documents": documents})["results"]
        assert "using the GPU" in server.read_log()
    scores = {result["index"]: result["relevance_score"] for result in results}
    assert scores == pytest.approx(dict(enumerate(expected)), abs=TOLERANCE / 10)


def test_gpu_draft_tokens_do_not_switch_step_to_cublaslt():
    """With one draft token each, 33 sequences would have 66 rows."""
    request = {"prompt": [[token] for token in range(300, 333)], "max_tokens": 3, "logprobs": 1, "ignore_eos": True}
    flags = ("-ngl", 99, "-np", 33, "-md", make_hf_directory("drafter"), "--spec-fixed")
    with Server(make_gguf_file("dense", "Q4_0"), *flags, "--spec-type", "none") as server:
        non_speculative = server.post("/v1/completions", request | GREEDY)
    with Server(make_gguf_file("dense", "Q4_0"), *flags) as server:
        assert server.post("/v1/completions", request | GREEDY)["choices"] == non_speculative["choices"]
        assert server.get_metrics()["llamacpp:spec_decode_num_draft_tokens_total"] >= 31
        assert "using the GPU" in server.read_log()


def test_gpu_exact_output_is_invariant_to_chunking_cache_and_batching():
    flags = ("--gpu-exact", "-ctk", "q8_0", "-ctv", "q8_0")
    with make_gpu_server(make_gguf_file("moe", "Q8_0"), *flags) as server:
        expected = extract_choices(server.chat(LONG_REQUEST))
    with make_gpu_server(make_gguf_file("moe", "Q8_0"), *flags, "-ub", 13) as server, ThreadPoolExecutor(3) as pool:
        responses = list(pool.map(server.chat, [LONG_REQUEST, make_user_request("Hi") | LOGPROB_PARAMS, LONG_REQUEST]))
        assert server.get_metrics()["runnel_cached_prompt_tokens_total"] > 0
        assert "using the GPU" in server.read_log()
    assert extract_choices(responses[0]) == extract_choices(responses[2]) == expected


def test_gpu_disk_cache_reuses_only_gpu_pages(tmp_path):
    def run_request(*flags):
        with make_gpu_server(make_gguf_file("dense"), "--gpu-exact", "--cache-dir", tmp_path, *flags) as server:
            response = server.chat(LONG_REQUEST)
        return extract_choices(response), response["timings"]["cache_n"]

    run_request("-ngl", 0)
    cold, warm = run_request(), run_request()
    assert cold == (warm[0], 0) and warm[1] > 0
