"""Compares embedding, ColBERT and encoder models with sentence-transformers, from directories and GGUF files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import MultiVectorEncoder, SentenceTransformer

from support.checkpoints import convert_and_read, run_expecting_error, run_runnel
from support.models_retrieval import (
    make_retrieval_directory,
    make_retrieval_gguf,
    write_dense_module,
    write_json,
    write_modules,
)
from support.retrieval_reference import TOLERANCE, assert_vectors_close, load_retrieval_reference
from support.server import Server

SENTENCE = "The quick brown fox, it's said, jumps (over) the lazy dog; Größe: 21 degrees!! "
TEXTS = ["a", "Hello, world!", "日本語\nand <|im_end|> too", SENTENCE.strip(), SENTENCE * 7 + "End"]
OVERLONG_TEXT = SENTENCE * 40 + "End"
QUERIES = ["fox", "What is the weather in Paris, today?", SENTENCE * 3 + "End"]


def normalize_vectors(vectors):
    vectors = np.asarray(vectors, np.float64)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def get_embeddings(server, texts, **overrides):
    return [item["embedding"] for item in server.post("/v1/embeddings", {"input": texts, **overrides})["data"]]


def get_rerank_scores(server, query, documents):
    results = server.post("/rerank", {"query": query, "documents": documents})["results"]
    return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]


def assert_rerank_matches_reference(model, server):
    documents = [*TEXTS, OVERLONG_TEXT]
    document_embeddings = model.encode_document(documents, batch_size=1)
    for query in QUERIES:
        query_embeddings = model.encode_query([query])
        expected = model.similarity(query_embeddings, document_embeddings)[0].numpy() / len(query_embeddings[0])
        np.testing.assert_allclose(get_rerank_scores(server, query, documents), expected, rtol=0, atol=TOLERANCE / 10)


def make_model_sources(directory, tmp_path):
    convert_and_read(directory, tmp_path / "converted.gguf", "--type", "F32")
    return [directory, tmp_path / "converted.gguf"]


def resave_model(model, directory, tmp_path):
    """Saves `model` in the latest sentence-transformers layout and returns the directory."""
    model.save(str(tmp_path / "saved"), create_model_card=False)
    shutil.copy(directory / "config.json", tmp_path / "saved")  # restores Liquid AI's architecture name
    return tmp_path / "saved"


def copy_model_directory(name, tmp_path):
    return Path(shutil.copytree(make_retrieval_directory(name), tmp_path / name))


def update_json_file(file, **changes):
    write_json(file, json.loads(file.read_text()) | changes)


def test_cls_pooling_matches_reference(tmp_path):
    directory = make_retrieval_directory("embedding")
    expected = load_retrieval_reference(SentenceTransformer, directory).encode([*TEXTS, OVERLONG_TEXT], batch_size=1)
    for source in (*make_model_sources(directory, tmp_path), make_retrieval_gguf("embedding")):
        with Server(source) as server:
            assert_vectors_close(
                get_embeddings(server, [*TEXTS, OVERLONG_TEXT], truncate=True), normalize_vectors(expected)
            )
            assert_vectors_close(server.post("/embed", {"inputs": TEXTS, "normalize": False}), expected[:-1])


@pytest.mark.parametrize(
    ("mode", "flag", "architecture"),
    [
        ("mean", "mean", "Lfm2BidirectionalModel"),
        ("lasttoken", "last", "Lfm2BidirectionalModel"),
        ("lasttoken", None, "Lfm2Model"),
    ],
)
def test_mean_and_last_token_pooling_match_reference(tmp_path, mode, flag, architecture):
    directory = copy_model_directory("embedding", tmp_path)
    update_json_file(directory / "config.json", architectures=[architecture])
    write_json(directory / "1_Pooling/config.json", {"embedding_dimension": 192, "pooling_mode": mode})
    expected = normalize_vectors(load_retrieval_reference(SentenceTransformer, directory).encode(TEXTS, batch_size=1))
    for source, *flags in [(directory,), *([(make_retrieval_gguf("embedding"), "--pooling", flag)] if flag else [])]:
        with Server(source, *flags) as server:
            assert_vectors_close(get_embeddings(server, TEXTS), expected)


def test_fine_tune_saved_by_sentence_transformers_matches_reference(tmp_path):
    directory = copy_model_directory("embedding", tmp_path)
    names = ("1_Pooling", "2_Dense", "3_Normalize")
    write_modules(directory, *((name, f"sentence_transformers.models.{name[2:]}") for name in names))
    write_dense_module(directory / "2_Dense")
    model = load_retrieval_reference(SentenceTransformer, directory)
    model.max_seq_length = 40
    expected = model.encode(TEXTS, batch_size=1)
    for source in make_model_sources(resave_model(model, directory, tmp_path), tmp_path):
        with Server(source, "--truncate") as server:
            assert_vectors_close(get_embeddings(server, TEXTS), expected)


def test_saved_truncate_dim_and_prompts_are_applied(tmp_path):
    directory = copy_model_directory("embedding", tmp_path)
    prompts = {"query": "query: ", "document": "document: "}
    settings = {"prompts": prompts, "default_prompt_name": "document", "truncate_dim": 24}
    write_json(directory / "config_sentence_transformers.json", settings)
    model = load_retrieval_reference(SentenceTransformer, directory)
    cases = [
        ({}, {}),
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"prompt_name": "", "dimensions": 40}, {"prompt": "", "truncate_dim": 40}),
    ]
    for source in make_model_sources(directory, tmp_path):
        with Server(source) as server:
            for fields, arguments in cases:
                expected = normalize_vectors(model.encode(TEXTS, batch_size=1, **arguments))
                assert_vectors_close(get_embeddings(server, TEXTS, **fields), expected)
                assert_vectors_close(server.post("/embed", {"inputs": TEXTS} | fields), expected)
            assert "one of document, query" in server.send("/embed", {"inputs": "a", "prompt_name": "b"}).text
    for flags, prompt in (((), None), (("--prefix", "query: "), "query: ")):
        line = json.loads(run_runnel("embed", "-m", directory, *flags, input="a\n").stdout)
        assert_vectors_close(line["embedding"], normalize_vectors(model.encode("a", prompt=prompt)))


def test_encoder_token_embeddings_match_reference(tmp_path):
    model = load_retrieval_reference(SentenceTransformer, make_retrieval_directory("embedding"))
    model.max_seq_length = 8192
    texts = [*TEXTS, OVERLONG_TEXT]
    expected = model.encode(texts, batch_size=1, output_value="token_embeddings")
    assert len(expected[-1]) > 512
    for source in (*make_model_sources(make_retrieval_directory("encoder"), tmp_path), make_retrieval_gguf("encoder")):
        with Server(source) as server:
            for item, rows in zip(server.post("/embedding", {"content": texts}), expected, strict=True):
                assert_vectors_close(item["embedding"], rows)


@pytest.mark.parametrize("name", ["colbert", "colbert-causal"])
def test_colbert_maxsim_matches_reference(tmp_path, name):
    directory = make_retrieval_directory(name)
    model = load_retrieval_reference(MultiVectorEncoder, directory)
    for source in (*make_model_sources(directory, tmp_path), make_retrieval_gguf(name)):
        with Server(source) as server:
            assert_rerank_matches_reference(model, server)
            [item] = server.post("/embedding", {"content": "[D] Hello world"})
            assert_vectors_close(normalize_vectors(item["embedding"]), model.encode_document("Hello world"))


@pytest.mark.parametrize(
    "settings",
    [
        {"query_length": 48, "document_length": 30, "skiplist_words": ["a", "!"], "attend_to_expansion_tokens": True},
        {"query_length": 8},
        {"truncate_dim": 20},
        {"do_query_expansion": False},
    ],
)
def test_colbert_settings_are_preserved_by_conversion(tmp_path, settings):
    directory = copy_model_directory("colbert", tmp_path)
    update_json_file(directory / "config_sentence_transformers.json", **settings)
    update_json_file(directory / "tokenizer_config.json", mask_token="<|mask|>")
    model = load_retrieval_reference(MultiVectorEncoder, directory)
    for source in (*make_model_sources(directory, tmp_path), resave_model(model, directory, tmp_path)):
        with Server(source) as server:
            assert_rerank_matches_reference(model, server)


@pytest.mark.parametrize(
    ("name", "file", "changes", "expected_error"),
    [
        ("embedding", "1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pooling_mode_max_tokens"),
        ("embedding", "1_Pooling/config.json", {"pooling_mode_mean_tokens": True}, "exactly one of the modes"),
        ("embedding", "1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("embedding", "sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("colbert", "1_Dense/config.json", {"activation_function": "torch.nn.Tanh"}, "only Identity"),
        ("colbert", "1_Dense/config.json", {"bias": True}, "bias"),
        ("colbert", "config_sentence_transformers.json", {"query_length": 10**6}, "query_tokens is 1000000"),
        ("colbert", "config_sentence_transformers.json", {"default_prompt_name": "a"}, "prompts has no such key"),
        ("colbert", "config_sentence_transformers.json", {"default_prompt_name": "a", "prompts": {"a": "b"}}, "PyLate"),
    ],
)
def test_unsupported_retrieval_settings_are_rejected(tmp_path, name, file, changes, expected_error):
    update_json_file(copy_model_directory(name, tmp_path) / file, **changes)
    assert expected_error in run_expecting_error("inspect", tmp_path / name)
