"""Compares token IDs with the `tokenizers` package. `make test-published` compares the published vocabularies."""

import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from support.models import make_gguf_file, make_hf_directory
from support.models_tokenizer import get_tokenizer, make_pre_tokenizer, train_tokenizer
from support.tokenization import (
    SAMPLE_TEXTS,
    encode_with_runnel,
    make_long_words,
    make_mixed_script_texts,
    write_vocabulary_gguf,
)


def assert_same_ids(reference, model, texts):
    actual_ids = encode_with_runnel(model, [text.encode() for text in texts]).ids
    for text, ids in zip(texts, actual_ids, strict=True):
        ids_match = ids == reference.encode(text, add_special_tokens=False).ids
        assert ids_match, ascii(text[:200])


def make_bpe_tokenizer(merges, alphabet):
    tokens = dict.fromkeys([*alphabet, *(part for pair in merges for part in (*pair, "".join(pair)))])
    reference = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return reference


@pytest.mark.parametrize("pre_tokenizer_name", ["lfm2", "smollm", "gpt-2"])
def test_token_ids_match_reference(pre_tokenizer_name, tmp_path):
    # Training has no pre-tokenizer, so merges cross split boundaries and any incorrect split changes the IDs.
    reference = train_tokenizer(
        SAMPLE_TEXTS + make_mixed_script_texts(3000, seed=1) + make_long_words(64), 4000, pre="none"
    )
    reference.pre_tokenizer = make_pre_tokenizer(pre_tokenizer_name)
    model = write_vocabulary_gguf(reference, tmp_path / "vocabulary.gguf")
    assert_same_ids(reference, model, SAMPLE_TEXTS + make_mixed_script_texts(3000, seed=2) + make_long_words(10000))


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_bpe_matches_reference_when_token_has_multiple_merges(ignore_merges, tmp_path):
    """The 128000-token vocabulary has such merges. The long words cross many BPE window boundaries."""
    rng = random.Random(3)
    words = sorted({"".join(rng.choices("ab", k=rng.randint(1, 7))) for _ in range(150)})
    merges = [(left, right) for left in words for right in words if left + right in words]
    rng.shuffle(merges)
    reference = make_bpe_tokenizer(merges, "ab")
    reference.model.ignore_merges = ignore_merges
    texts = words + ["".join(rng.choices("ab", k=size)) for size in (2047, 2048, 2049, 4097, 50000)]
    assert_same_ids(reference, write_vocabulary_gguf(reference, tmp_path / "vocabulary.gguf"), texts)


def test_bpe_matches_reference_when_merges_cascade_backward(tmp_path):
    """Later letter pairs have higher merge priority, so the last letter of a run determines all of its merges."""
    alphabet = "abcdefghijklmnopqrstuvwxyz"
    reference = make_bpe_tokenizer([(alphabet[i], alphabet[i + 1]) for i in reversed(range(25))], alphabet)
    texts = ["a" * prefix_length + alphabet for prefix_length in range(2020, 2050)]
    assert_same_ids(reference, write_vocabulary_gguf(reference, tmp_path / "vocabulary.gguf"), texts)


def test_tokenizer_drops_byte_without_token(tmp_path):
    reference = make_bpe_tokenizer([("a", "b")], "ab")
    assert_same_ids(reference, write_vocabulary_gguf(reference, tmp_path / "vocabulary.gguf"), ["axb", "x", "xabx"])


def test_hf_directory_and_gguf_token_ids_match_reference():
    for model in (make_hf_directory("dense"), make_gguf_file("dense")):
        assert_same_ids(get_tokenizer(), model, SAMPLE_TEXTS)


def test_tokenizer_round_trips_arbitrary_bytes():
    rng = random.Random(4)
    texts = [bytes(range(256)), b"\xed\xa0\x80", b"a\xf0\x9f\x98", b"\xc0\x80 \xff<|im_end|>\xe6"]
    texts += [rng.randbytes(rng.randint(1, 40)) for _ in range(1000)]
    assert all(encode_with_runnel(make_gguf_file("dense"), texts).ids)


def test_tokenizer_encodes_one_megabyte_word():
    """Pre-tokenization must not exceed PCRE2's match limits or its stack size."""
    texts = [("\u3000" * 350_000 + "x").encode(), b"q" * 1_000_000]
    assert all(encode_with_runnel(make_gguf_file("dense"), texts).ids)
