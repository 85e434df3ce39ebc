"""Drafter logits and confidences against a NumPy implementation of DSpark over transformers' hidden states.

Drafter bugs change only the acceptance rate, never the output, so no other test detects them.
"""

import copy

import numpy as np
import pytest

from support.models import make_gguf_file, make_hf_directory
from support.models_random import RANDOM_MODELS
from support.models_tokenizer import PADDED_VOCAB_SIZE
from support.parity import F16_TOLERANCE, compute_row_errors, load_reference_model, make_random_tokens, run_driver

TOKENS = make_random_tokens(30, seed=94)  # the last token is the anchor, and a full block crosses into a second page


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class ReferenceDrafter:
    """Uses the Hugging Face tensor names and layout, without permutation."""

    def __init__(self, drafter, target):
        model = RANDOM_MODELS[drafter]()
        self.config, self.tensors = copy.deepcopy(model.config), model.tensors
        self.target = load_reference_model(target)

    def apply_linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].astype(np.float64).T

    def apply_norm(self, name, x):
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return self.tensors[f"{name}.weight"] * x / rms

    def project_heads(self, name, x):
        return self.apply_linear(name, x).reshape(len(x), -1, self.config["head_dim"])

    def apply_rope(self, x, first_position):
        head_size = self.config["head_dim"]
        frequencies = self.config["rope_theta"] ** (-np.arange(0, head_size, 2) / head_size)
        rotations = np.exp(1j * (first_position + np.arange(len(x)))[:, None, None] * frequencies)
        is_neox_style = self.config["rope_is_neox_style"]
        real, imaginary = (
            (np.s_[: head_size // 2], np.s_[head_size // 2 :]) if is_neox_style else (np.s_[0::2], np.s_[1::2])
        )
        rotated = (x[..., real] + 1j * x[..., imaginary]) * rotations
        return np.concatenate([rotated.real, rotated.imag], -1)  # dot products do not depend on the order

    def attend(self, prefix, context, block):
        kv_input = np.concatenate([context, block])
        query = self.apply_rope(
            self.apply_norm(f"{prefix}.q_norm", self.project_heads(f"{prefix}.q_proj", block)), len(context)
        )
        key = self.apply_rope(self.apply_norm(f"{prefix}.k_norm", self.project_heads(f"{prefix}.k_proj", kv_input)), 0)
        value = self.project_heads(f"{prefix}.v_proj", kv_input)
        key, value = (np.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in (key, value))
        weights = np.exp(np.einsum("qhd,khd->hqk", query, key) / np.sqrt(self.config["head_dim"]))
        attention_output = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), value)
        return self.apply_linear(f"{prefix}.o_proj", attention_output.reshape(len(block), -1))

    def compute_hidden_states(self, draft_count):
        """Returns the hidden states of the positions that predict `draft_count` tokens."""
        import torch

        settings = self.config["dflash_config"]
        inputs = self.target(input_ids=torch.tensor([TOKENS[:-1]]), output_hidden_states=True).hidden_states
        aux_hidden_states = np.concatenate([inputs[layer + 1][0].numpy() for layer in settings["target_layer_ids"]], -1)
        context = self.apply_norm("hidden_norm", self.apply_linear("fc", aux_hidden_states))

        mask_count = draft_count - 1 if self.config.get("sample_from_anchor", True) else draft_count
        h = self.get_embedding()[[TOKENS[-1]] + [settings["mask_token_id"]] * mask_count]
        for layer in (f"layers.{index}" for index in range(self.config["num_hidden_layers"])):
            h = h + self.attend(f"{layer}.self_attn", context, self.apply_norm(f"{layer}.input_layernorm", h))
            u = self.apply_norm(f"{layer}.post_attention_layernorm", h)
            gate, up = self.apply_linear(f"{layer}.mlp.gate_proj", u), self.apply_linear(f"{layer}.mlp.up_proj", u)
            h = h + self.apply_linear(f"{layer}.mlp.down_proj", gate * sigmoid(gate) * up)
        return self.apply_norm("norm", h)[-draft_count:]

    def get_embedding(self):
        return self.target.get_input_embeddings().weight.numpy()

    def compute_draft(self, draft_count, forced_tokens=None):
        """Returns tokens, confidences and logits. `forced_tokens` replaces the drafts as input of the Markov head."""
        head = self.tensors.get("lm_head.weight", self.get_embedding())
        row_to_token = np.arange(len(head)) + self.tensors.get("d2t", 0)
        tokens, confidences, logits = [], [], []
        for i, state in enumerate(self.compute_hidden_states(draft_count)):
            previous = [TOKENS[-1], *(tokens if forced_tokens is None else forced_tokens)][i]
            markov = self.tensors["markov_head.markov_w1.weight"][previous]
            logits.append(head @ state + self.apply_linear("markov_head.markov_w2", markov))
            tokens.append(int(row_to_token[logits[-1].argmax()]))
            features = np.r_[state, markov] if self.config.get("confidence_head_with_markov", True) else state
            score = self.apply_linear("confidence_head.proj", features) + self.tensors["confidence_head.proj.bias"]
            confidences.append(sigmoid(score.item()))
        return tokens, confidences, np.array(logits)


def compute_runnel_draft(
    target, drafter, draft_count, common_token_count=PADDED_VOCAB_SIZE, biased_tile_count=PADDED_VOCAB_SIZE
):
    rows = run_driver(
        "draft", target, drafter, draft_count, common_token_count, biased_tile_count, stdin=TOKENS
    ).reshape(draft_count, -1)
    return rows[:, 0].astype(int).tolist(), rows[:, 1], rows[:, 2:]


@pytest.mark.parametrize("get_model_path", [make_hf_directory, make_gguf_file])
@pytest.mark.parametrize(
    ("drafter", "target", "draft_count"),
    [
        ("drafter", "dense", 7),
        ("drafter", "dense", 1),
        ("drafter", "moe", 4),
        ("drafter", "vl", 7),
        ("drafter-reduced", "dense", 6),
        ("drafter-reduced", "dense", 1),
    ],
)
def test_drafter_matches_reference(get_model_path, drafter, target, draft_count):
    tokens, confidences, logits = compute_runnel_draft(get_model_path(target), get_model_path(drafter), draft_count)
    expected_tokens, expected_confidences, expected_logits = ReferenceDrafter(drafter, target).compute_draft(
        draft_count
    )
    assert compute_row_errors(logits, expected_logits).max() < F16_TOLERANCE
    assert confidences == pytest.approx(expected_confidences, abs=F16_TOLERANCE)
    assert tokens == expected_tokens


def test_drafter_selects_best_token_of_candidate_tiles():
    """The candidates are the 32-token tiles of common tokens and of the anchor, limited to the top 3 before bias."""
    tokens, _, _ = compute_runnel_draft(
        make_gguf_file("dense"), make_gguf_file("drafter"), 7, common_token_count=256, biased_tile_count=3
    )
    reference = ReferenceDrafter("drafter", "dense")
    unbiased = (reference.compute_hidden_states(7) @ reference.get_embedding().T).reshape(7, -1, 32)
    unrestricted_tokens, _, biased = reference.compute_draft(7, forced_tokens=tokens)
    for token, unbiased_tile_maxima, biased_logits in zip(tokens, unbiased.max(-1), biased, strict=True):
        tiles = sorted({*range(256 // 32), TOKENS[-1] // 32}, key=unbiased_tile_maxima.__getitem__)[-3:]
        assert token == max((32 * tile + i for tile in tiles for i in range(32)), key=biased_logits.__getitem__)
    assert tokens != unrestricted_tokens


def shift_target_layer(reference):
    reference.config["dflash_config"]["target_layer_ids"][1] += 1


def permute_head_dimensions(reference, parts):
    head_size = reference.config["head_dim"]
    for name, values in reference.tensors.items():
        if any(f"self_attn.{part}." in name for part in parts):
            by_head = values.reshape(-1, head_size, *values.shape[1:])
            reference.tensors[name] = by_head[:, np.r_[0:head_size:2, 1:head_size:2]].reshape(values.shape)


def permute_twice(reference):
    """Interleaved RoPE acts as the second permutation."""
    permute_head_dimensions(reference, ["q_proj", "k_proj", "q_norm", "k_norm"])


def skip_permutation(reference):
    reference.config["rope_is_neox_style"] = True


def skip_norm_permutation(reference):
    permute_head_dimensions(reference, ["q_proj", "k_proj"])
    skip_permutation(reference)


def disable_sample_from_anchor(reference):
    reference.config["sample_from_anchor"] = False


def zero_markov_bias(reference):
    reference.tensors["markov_head.markov_w2.weight"] *= 0


@pytest.mark.parametrize(
    "inject_bug",
    [
        shift_target_layer,
        permute_twice,
        skip_permutation,
        skip_norm_permutation,
        disable_sample_from_anchor,
        zero_markov_bias,
    ],
)
def test_drafter_tolerance_detects_injected_bug(inject_bug):
    tokens, _, logits = compute_runnel_draft(make_gguf_file("dense"), make_gguf_file("drafter"), 6)
    reference = ReferenceDrafter("drafter", "dense")
    inject_bug(reference)
    assert compute_row_errors(logits, reference.compute_draft(6, forced_tokens=tokens)[2]).mean() > 20 * F16_TOLERANCE
