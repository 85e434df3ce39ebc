"""`runnel perplexity` and `runnel bench`."""

import json
import struct

import gguf
import numpy as np
import pytest

from support.checkpoints import read_gguf, rewrite_gguf, run_expecting_error, run_runnel
from support.models import make_gguf_file
from support.models_tokenizer import BOS, get_tokenizer
from support.parity import load_reference_model

TEXT = "The river ran under the old bridge, and the stones in it were older still. " * 12
CHUNK_SIZE = 64


def run_json_command(*arguments):
    result = run_runnel(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def chunks():
    tokens = [get_tokenizer().token_to_id(BOS), *get_tokenizer().encode(TEXT, add_special_tokens=False).ids]
    return np.array(tokens[: 2 * CHUNK_SIZE]).reshape(2, CHUNK_SIZE)


def compute_reference_logprobs(name, chunks):
    import torch

    inputs = torch.tensor(chunks)
    inputs[:, 0] = inputs[0, 0]
    with torch.no_grad():
        return load_reference_model(name)(inputs).logits.log_softmax(-1)[:, CHUNK_SIZE // 2 : -1].numpy()


def test_perplexity_matches_transformers(tmp_path, chunks):
    (tmp_path / "text").write_text(TEXT)
    target_logprobs = np.take_along_axis(
        compute_reference_logprobs("dense", chunks), chunks[:, CHUNK_SIZE // 2 + 1 :, None], -1
    )
    actual = run_json_command(
        "perplexity", "-m", make_gguf_file("dense"), "-f", tmp_path / "text", "-c", CHUNK_SIZE, "--chunks", 2
    )
    assert actual["tokens"] == target_logprobs.size
    assert actual["perplexity"] == pytest.approx(np.exp(-target_logprobs.mean()), rel=1e-3)
    assert "lower -c" in run_expecting_error(
        "perplexity", "-m", make_gguf_file("dense"), "-f", tmp_path / "text", "-c", 9999
    )


def test_kl_divergence_from_saved_logits_matches_transformers(tmp_path, chunks):
    model_logprobs, base_logprobs = (
        compute_reference_logprobs(name, chunks).reshape(chunks.size // 2 - 2, -1) for name in ("dense", "moe")
    )
    content = b"_logits_" + struct.pack("<3i", CHUNK_SIZE, base_logprobs.shape[1], 2) + chunks.astype("<i4").tobytes()
    for row in base_logprobs:
        scale = np.ptp(row) / 65535
        codes = np.rint((row - row.min()) / scale).astype("<u2")
        content += struct.pack("<2f", scale, row.min()) + codes.tobytes() + b"\0\0" * (len(row) % 2)
    (tmp_path / "logits").write_bytes(content)
    actual = run_json_command("perplexity", "-m", make_gguf_file("dense"), "--kl-divergence-base", tmp_path / "logits")
    assert actual["mean_kl"] == pytest.approx(
        (np.exp(base_logprobs) * (base_logprobs - model_logprobs)).sum(-1).mean(), rel=1e-3
    )
    assert (
        run_json_command("perplexity", "-m", make_gguf_file("moe"), "--kl-divergence-base", tmp_path / "logits")[
            "top1_agreement"
        ]
        == 1
    )
    (tmp_path / "logits").write_bytes(content[:-1])
    assert "truncated" in run_expecting_error(
        "perplexity", "-m", make_gguf_file("dense"), "--kl-divergence-base", tmp_path / "logits"
    )


def test_kl_divergence_from_reference_model_matches_transformers_with_standard_errors(tmp_path, chunks):
    (tmp_path / "text").write_text(TEXT)
    command = ("perplexity", "-f", tmp_path / "text", "-c", CHUNK_SIZE, "--chunks", 2, "-m", make_gguf_file("dense"))
    model_logprobs, base_logprobs = (
        compute_reference_logprobs(name, chunks).reshape(chunks.size // 2 - 2, -1) for name in ("dense", "moe")
    )
    divergences = (np.exp(base_logprobs) * (base_logprobs - model_logprobs)).sum(-1)
    token_count = len(divergences)
    lower, upper = np.quantile(
        divergences, np.clip(0.99 + np.array([-1, 1]) * np.sqrt(0.99 * 0.01 / token_count), 0, 1)
    )
    actual = run_json_command(*command, "--reference", make_gguf_file("moe"))
    assert actual["mean_kl"] == pytest.approx(divergences.mean(), rel=1e-3)
    assert actual["mean_kl_error"] == pytest.approx(divergences.std(ddof=1) / np.sqrt(token_count), rel=1e-2)
    assert actual["p99_kl"] == pytest.approx(np.quantile(divergences, 0.99), rel=1e-3)
    assert actual["p99_kl_error"] == pytest.approx((upper - lower) / 2, rel=5e-2)
    assert actual["top1_agreement"] == (model_logprobs.argmax(-1) == base_logprobs.argmax(-1)).mean()
    line = f"mean KL          {actual['mean_kl']:.6f} ± {actual['mean_kl_error']:.6f}"
    assert line in run_runnel(*command, "--reference", make_gguf_file("moe")).stdout.splitlines()


def test_perplexity_applies_lossy_flags_only_to_evaluated_model(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    model = make_gguf_file("dense")
    command = ("perplexity", "-f", tmp_path / "text", "-c", CHUNK_SIZE, "-m", model, "--reference")
    identical, quantized = run_json_command(*command, model), run_json_command(*command, model, "--quantize", "Q4_0")
    assert abs(identical["mean_kl"]) < 1e-6 and (identical["top1_agreement"], identical["top1_agreement_error"]) == (
        1,
        0,
    )
    assert quantized["mean_kl"] > run_json_command(*command, model, "-ctk", "q8_0")["mean_kl"] > 1e-5
    agreement = quantized["top1_agreement"]
    assert quantized["top1_agreement_error"] == pytest.approx(
        np.sqrt(agreement * (1 - agreement) / (quantized["tokens"] - 1))
    )
    token_texts = list(read_gguf(model).metadata["tokenizer.ggml.tokens"])
    token_texts[100], token_texts[101] = token_texts[101], token_texts[100]
    other = rewrite_gguf(model, tmp_path / "other.gguf", {"tokenizer.ggml.tokens": token_texts})
    assert "differs from the model's at token 100" in run_expecting_error(*command, other)


@pytest.mark.parametrize(("name", "depth"), [("dense", 0), ("dense", 50), ("moe", 0)])
def test_bench_reports_bytes_read_per_token(name, depth):
    """The expected bytes are the matrices (only the active experts) plus the KV cache at the midpoint of the run."""
    file = gguf.GGUFReader(make_gguf_file(name, "Q4_0"))
    expected = 0
    for tensor in file.tensors:
        if "_exps" in tensor.name:
            expected += tensor.n_bytes // tensor.shape[2] * file.fields["lfm2moe.expert_used_count"].contents()
        elif tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            expected += tensor.n_bytes
        if tensor.name.endswith(("attn_k.weight", "attn_v.weight")):
            expected += tensor.shape[1] * np.dtype(np.float16).itemsize * (depth + 2)
    actual = run_json_command("bench", "-m", make_gguf_file(name, "Q4_0"), "-p", 8, "-n", 4, "-d", depth, "-r", 1)
    assert actual["bytes_per_token"] == expected
