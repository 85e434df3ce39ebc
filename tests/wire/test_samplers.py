"""Tests each sampler and the sampler order against transformers, or against the definition if it has none."""

import json
from collections import Counter

import numpy as np
import pytest

from support.models import make_gguf_file
from support.models_tokenizer import PADDED_VOCAB_SIZE, get_tokenizer
from support.server import CHAT, Server, make_user_request

DEFAULT_ORDER = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
NEUTRAL_SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
SAMPLE_COUNT = 2048

# The only tokens that can be sampled, with their probabilities before any sampler is applied.
LETTER_PROBABILITIES = dict(
    zip("abcdef:hij", [0.36, 0.2, 0.13, 0.11, 0.07, 0.05, 0.035, 0.025, 0.015, 0.005], strict=True)
)
# Suffixes of PROMPT occur earlier in it, followed by: "a" (suffix length 4), "b" (3), "c" and ":" (2), "d" (1).
PROMPT = "hijea" + "ijeb" + "jec" + "je:" + "ed" + "hije"


def encode_letters(letters):
    return [get_tokenizer().token_to_id(letter) for letter in letters]


def apply_logits_warper(name, logits, *arguments):
    import torch
    import transformers

    return getattr(transformers, name + "LogitsWarper")(*arguments)(None, torch.tensor(logits)[None])[0].numpy()


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def apply_dry(logits, settings):
    """Subtracts multiplier * base^(n - allowed_length) from a token that would extend a repetition of n tokens."""
    text, allowed_length = PROMPT[-settings.get("dry_penalty_last_n", 64) :], settings.get("dry_allowed_length", 2)
    breakers = settings.get("dry_sequence_breakers", [":"])
    max_match_length = min([len(text), *(len(text.rpartition(breaker)[2]) for breaker in breakers)])
    penalties = []
    for letter in LETTER_PROBABILITIES:
        lengths = [
            n
            for n in range(allowed_length, max_match_length + 1)
            if text[-n:] + letter in text and letter not in breakers
        ]
        penalties.append(
            settings["dry_multiplier"] * settings.get("dry_base", 1.75) ** (max(lengths) - allowed_length)
            if lengths
            else 0
        )
    return logits - penalties


def apply_xtc(logits, settings):
    """Masks all tokens with probability >= xtc_threshold except the least probable one."""
    top = logits[softmax(logits) >= settings.get("xtc_threshold", 0.1)]
    return np.where(logits > top.min(), -np.inf, logits) if len(top) else logits


def apply_top_n_sigma(logits, settings):
    return np.where(logits >= logits.max() - settings["top_n_sigma"] * logits[logits > -np.inf].std(), logits, -np.inf)


def apply_temperature(logits, settings):
    value = settings["temperature"]
    return apply_logits_warper("Temperature", logits, float(value)) if value else apply_logits_warper("TopK", logits, 1)


# Maps a sampler name to the request field that enables it and its reference implementation.
REFERENCE_SAMPLERS = {
    "penalties": (
        "frequency_penalty",
        lambda x, s: x - [s["frequency_penalty"] * PROMPT.count(c) for c in LETTER_PROBABILITIES],
    ),
    "dry": ("dry_multiplier", apply_dry),
    "top_n_sigma": ("top_n_sigma", apply_top_n_sigma),
    "top_k": ("top_k", lambda x, s: apply_logits_warper("TopK", x, s["top_k"])),
    "typ_p": ("typical_p", lambda x, s: apply_logits_warper("Typical", x, s["typical_p"])),
    "top_p": ("top_p", lambda x, s: apply_logits_warper("TopP", x, s["top_p"])),
    "min_p": ("min_p", lambda x, s: apply_logits_warper("MinP", x, s["min_p"])),
    "xtc": ("xtc_probability", apply_xtc),
    "temperature": ("temperature", apply_temperature),
}


def compute_expected_probabilities(settings):
    def compute_probabilities(skipped):
        logits = np.log(list(LETTER_PROBABILITIES.values()))
        for name in settings.get("samplers", DEFAULT_ORDER):
            field, reference = REFERENCE_SAMPLERS[name]
            if field in settings and name != skipped:
                logits = reference(logits, settings)
        return softmax(logits)

    xtc_probability = settings.get("xtc_probability", 0)
    return xtc_probability * compute_probabilities(None) + (1 - xtc_probability) * compute_probabilities("xtc")


@pytest.fixture(scope="module")
def biased_request(text_server):
    """A request whose logit_bias makes the next-token distribution equal to LETTER_PROBABILITIES."""
    scoring_request = {
        "prompt": [encode_letters(PROMPT + letter) for letter in LETTER_PROBABILITIES],
        "echo": True,
        "logprobs": 0,
        "max_tokens": 0,
    }
    model_logprobs = [
        choice["logprobs"]["token_logprobs"][-1]
        for choice in text_server.post("/v1/completions", scoring_request)["choices"]
    ]
    bias = dict(
        zip(
            encode_letters(LETTER_PROBABILITIES),
            np.log(list(LETTER_PROBABILITIES.values())) - model_logprobs,
            strict=True,
        )
    )
    return NEUTRAL_SAMPLING | {
        "prompt": encode_letters(PROMPT),
        "max_tokens": 1,
        "logit_bias": dict.fromkeys(range(PADDED_VOCAB_SIZE), False) | bias,
    }


@pytest.mark.parametrize(
    "settings",
    [
        {},
        *({"typical_p": typical_p} for typical_p in (0.05, 0.3, 0.6, 0.9)),
        *({"top_n_sigma": sigmas} for sigmas in (0.5, 1, 2)),
        {"xtc_probability": 1},
        {"xtc_probability": 0.5, "xtc_threshold": 0.15},
        *({"xtc_probability": 1, "xtc_threshold": threshold} for threshold in (0, 0.3, 0.6)),
        {"dry_multiplier": 0.8},
        {"dry_multiplier": 0.3, "dry_base": 2.5, "dry_allowed_length": 1},
        {"dry_multiplier": 2, "dry_penalty_last_n": 13},
        {"dry_multiplier": 2, "dry_sequence_breakers": ["dhi"]},
        {"typical_p": 0.3, "temperature": 0},
        {"xtc_probability": 1, "top_p": 0.6, "temperature": 0},
        {"dry_multiplier": 0.3, "top_n_sigma": 2.5, "top_k": 7, "typical_p": 0.9, "top_p": 0.9, "xtc_probability": 0.3},
        {"samplers": [], "top_k": 1, "temperature": 0},
        {"samplers": ["temperature", "top_p"], "temperature": 3, "top_p": 0.6},
        {"samplers": ["temperature", "min_p"], "temperature": 2, "min_p": 0.4},
        {"samplers": ["temperature", "typ_p"], "temperature": 3, "typical_p": 0.5},
        {"samplers": ["temperature", "xtc"], "temperature": 0, "xtc_probability": 1},
        {
            "samplers": ["temperature", "dry", "penalties"],
            "temperature": 4,
            "dry_multiplier": 1,
            "frequency_penalty": 0.3,
        },
        {"samplers": ["top_k", "dry", "min_p"], "top_k": 4, "dry_multiplier": 1, "min_p": 0.2},
        {"samplers": ["xtc", "top_n_sigma", "top_k"], "xtc_probability": 1, "top_n_sigma": 1, "top_k": 5},
    ],
    ids=json.dumps,
)
def test_sample_distribution_matches_reference(text_server, biased_request, settings):
    histogram = Counter()
    for seed in range(0, SAMPLE_COUNT, 128):
        response = text_server.post("/v1/completions", biased_request | settings | {"n": 128, "seed": seed})
        histogram.update(choice["text"] for choice in response["choices"])
    expected, counts = (
        compute_expected_probabilities(settings),
        np.array([histogram[letter] for letter in LETTER_PROBABILITIES]),
    )
    assert counts.sum() == SAMPLE_COUNT
    # The tolerance is 4 standard deviations, which is 0 for a token with probability 0.
    assert np.all(np.abs(counts - SAMPLE_COUNT * expected) <= 4 * np.sqrt(SAMPLE_COUNT * expected * (1 - expected))), (
        counts,
        expected,
    )


def test_late_penalty_does_not_unmask_tokens_forbidden_by_schema(text_server):
    request = NEUTRAL_SAMPLING | {
        "prompt": "red red green",
        "json_schema": {"enum": ["red", "green"]},
        "n": 16,
        "ignore_eos": True,
    }
    request |= {"samplers": "kxedt", "top_k": 9, "xtc_probability": 1, "dry_multiplier": 9, "dry_allowed_length": 0}
    for choice in text_server.post("/v1/completions", request | {"presence_penalty": 1, "max_tokens": 99})["choices"]:
        assert json.loads(choice["text"]) in ("red", "green")


@pytest.mark.parametrize(
    ("samplers", "expected"),
    [
        ("tpk", ["temperature", "top_p", "top_k"]),
        ("edskypmxta", DEFAULT_ORDER),
        (["typical_p", "adaptive_p", "top_k"], ["typ_p", "top_k"]),
        (["Top-K", "tfs_z", "nucleus", "minp", "", "temp"], ["top_k", "top_p", "min_p", "temperature"]),
    ],
)
def test_sampler_order_accepts_aliases(text_server, samplers, expected):
    response = text_server.post("/completion", {"prompt": "a", "n_predict": 1, "samplers": samplers})
    assert response["generation_settings"]["samplers"] == expected


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("samplers", invalid) for invalid in ("kk", ["top_k", "top-k"], "top_k", ["x"] * 65, {})),
        *(("samplers", invalid) for invalid in (["top_k", "temprature"], ["infill"], [3], "ki")),
        *((name, -1) for name in ("typical_p", "xtc_probability", "xtc_threshold", "dry_multiplier", "dry_base")),
        ("top_n_sigma", "2"),
        ("dry_allowed_length", 1025),
        ("dry_penalty_last_n", -2),
        *(("dry_sequence_breakers", invalid) for invalid in (":", [3], [":"] * 129, ["x" * 1025], ["x" * 513] * 2)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_sampler_setting_is_named_in_error(text_server, field, value):
    request = make_user_request("Hi") | {"max_tokens": 1, "dry_multiplier": 1, "xtc_probability": 1, field: value}
    assert field in text_server.send(CHAT, request).expect_error(400)["message"]


def test_disabled_sampler_settings_are_not_validated(text_server):
    request = {"prompt": "a", "n_predict": 1, "dry_multiplier": 0, "xtc_probability": False}
    assert (
        text_server.send("/completion", request | {"dry_sequence_breakers": '[":"]', "xtc_threshold": 9}).status == 200
    )


def test_sampler_flags_set_request_defaults(text_server):
    fields = {"typical_p": 0.9, "top_n_sigma": 3, "xtc_probability": 0.5, "xtc_threshold": 0.01, "dry_multiplier": 2}
    fields |= {"dry_base": 1.5, "dry_allowed_length": 1, "dry_penalty_last_n": -1}
    flags = [argument for name, value in fields.items() for argument in ("--" + name.replace("_", "-"), value)]
    flags += ["--samplers", "temperature;dry;xtc;typ_p;top_n_sigma"]
    flags += ["--dry-sequence-breaker", r"\n\n", "--dry-sequence-breaker", r"a,\b"]
    fields |= {
        "samplers": ["temperature", "dry", "xtc", "typ_p", "top_n_sigma"],
        "dry_sequence_breakers": ["\n\n", r"a,\b"],
    }
    request = {"prompt": "a", "n_predict": 30, "temperature": 1, "seed": 1}
    with Server(make_gguf_file("dense"), *flags) as server:
        assert server.send("/props").json()["default_generation_settings"]["params"].items() >= fields.items()
        content = server.post("/completion", request)["content"]
    assert content == text_server.post("/completion", request | fields)["content"]
    assert content != text_server.post("/completion", request)["content"]


def test_sillytavern_default_request_matches_minimal_equivalent(text_server):
    """Sends the fields that SillyTavern sends to llama.cpp, with the values of its default preset."""
    zeros = """frequency_penalty presence_penalty top_k skew min_tokens smoothing_factor dry_multiplier
        dry_penalty_last_n max_tokens_second top_a mirostat_mode mirostat xtc_probability nsigma top_n_sigma min_keep
        rep_pen_range repetition_penalty_range repeat_last_n"""
    ones = "temperature typical_p typical smoothing_curve tfs guidance_scale rep_pen_slope n"
    request = dict.fromkeys(zeros.split(), 0) | dict.fromkeys(ones.split(), 1)
    request |= dict.fromkeys(["max_new_tokens", "max_tokens", "n_predict", "num_predict"], 20)
    request |= dict.fromkeys(["repetition_penalty", "rep_pen", "repeat_penalty"], 1.1)
    request |= dict.fromkeys(["grammar", "negative_prompt", "custom_token_bans"], "")
    request |= dict.fromkeys(
        ["add_bos_token", "skip_special_tokens", "include_reasoning", "cache_prompt", "stream"], True
    )
    request |= dict.fromkeys(["ban_eos_token", "ignore_eos"], False)
    request |= {name: ["\nUser:"] for name in ("stop", "stopping_strings")} | {"logit_bias": [], "banned_strings": []}
    request |= {"top_p": 0.95, "min_p": 0.01, "xtc_threshold": 0.1, "mirostat_tau": 5, "mirostat_eta": 0.1}
    request |= {"dry_base": 1.75, "dry_allowed_length": 2, "dry_sequence_breakers": ["\n", ":", '"', "*"]}
    request |= {"truncation_length": 1024, "num_ctx": 1024, "api_type": "llamacpp"}
    request["samplers"] = [*DEFAULT_ORDER[:5], "tfs_z", "typical_p", "xtc", "top_p", "min_p", "temperature"]
    prompt_fields = {"prompt": "User: Hello.\nAda:", "seed": 5}
    expected = text_server.post(
        "/completion", NEUTRAL_SAMPLING | prompt_fields | {"top_p": 0.95, "min_p": 0.01, "n_predict": 20}
    )["content"]
    assert (
        "".join(chunk["content"] for chunk in text_server.send("/completion", request | prompt_fields).parse_events())
        == expected
        != ""
    )
