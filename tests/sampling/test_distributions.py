"""Chi-squared tests of sampled tokens against probabilities computed in NumPy. The seeds are fixed."""

import json
import subprocess

import numpy as np
import pytest

from support.programs import find_program

# In the order of SamplerKind, which is also the default order.
SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc", "temperature"]
RECENT_TOKENS = [3, 5, 8, 2, 3, 5, 8, 9, 9, 1, 3, 5, 8]
MAX_Z_SCORE = 4  # a correct sampler exceeds this with probability 3e-5


def make_logits(size, deviation):
    logits = np.random.default_rng(size).normal(0, deviation, size)
    logits[:10] = np.sort(logits)[-1] - np.linspace(0.1, 2, 10)  # so that penalties affect likely tokens
    return logits.astype(np.float32).astype(np.float64)


def make_draws(axis, count):
    start = len(RECENT_TOKENS)
    return [(i, start) if axis == "seeds" else (7, start + i) for i in range(count)]


def sample_tokens(logits, options, draws):
    order = [SAMPLERS.index(name) for name in options.get("order", SAMPLERS)]
    request = {
        "logits": logits.tolist(),
        "options": options | {"order": order},
        "recent_tokens": RECENT_TOKENS,
        "draws": draws,
    }
    output = subprocess.check_output([find_program("sampling_driver")], input=json.dumps(request).encode(), timeout=600)
    return np.array(json.loads(output))


def compute_softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def keep_tokens(logits, kept):
    result = np.full_like(logits, -np.inf)
    result[kept] = logits[kept]
    return result


def keep_until_mass(logits, ranking, mass):
    cumulative = np.cumsum(compute_softmax(logits)[ranking])
    return keep_tokens(logits, ranking[: np.searchsorted(cumulative, mass, side="right") + 1])


def apply_penalties(logits, options):
    counts = np.bincount(RECENT_TOKENS, minlength=len(logits))
    factor = options.get("repeat_penalty", 1)
    penalty = counts * options.get("frequency_penalty", 0) + options.get("presence_penalty", 0)
    return np.where(counts > 0, np.where(logits > 0, logits / factor, logits * factor) - penalty, logits)


def apply_dry(logits, multiplier):
    penalties = np.zeros_like(logits)
    for end, token in enumerate(RECENT_TOKENS):
        for length in range(2, end + 1):
            if RECENT_TOKENS[end - length : end] == RECENT_TOKENS[-length:]:
                penalties[token] = max(penalties[token], multiplier * 1.75 ** (length - 2))
    return logits - penalties


def apply_sampler(name, logits, options):
    probabilities = compute_softmax(logits)
    descending = np.argsort(-logits, kind="stable")
    remaining = np.isfinite(logits)
    match name, options.get(name):
        case "penalties", _:
            return apply_penalties(logits, options)
        case "dry", _:
            return apply_dry(logits, options.get("dry_multiplier", 0))
        case "xtc", _ if options.get("xtc_probability"):
            likely_count = np.count_nonzero(probabilities >= options["xtc_threshold"])
            return keep_tokens(logits, descending[max(likely_count - 1, 0) :])
        case _, None:
            return logits
        case "top_n_sigma", sigmas:
            return keep_tokens(logits, logits >= logits.max() - sigmas * logits[remaining].std())
        case "top_k", count:
            return keep_tokens(logits, descending[:count])
        case "typical_p", mass:
            surprisals = np.logaddexp.reduce(logits) - logits
            entropy = probabilities[remaining] @ surprisals[remaining]
            return keep_until_mass(logits, np.argsort(np.abs(surprisals - entropy)), mass)
        case "top_p", mass:
            return keep_until_mass(logits, descending, mass)
        case "min_p", ratio:
            return keep_tokens(logits, probabilities >= ratio * probabilities.max())
        case "temperature", temperature:
            return logits / temperature
    raise ValueError(f"unknown sampler {name}")


def compute_probabilities(logits, options):
    if 0 < (share := options.get("xtc_probability", 0)) < 1:
        with_xtc, without_xtc = (compute_probabilities(logits, options | {"xtc_probability": p}) for p in (1, 0))
        return share * with_xtc + (1 - share) * without_xtc
    if options.get("odd_tokens_only"):
        # An odd token is accepted. An even one is replaced by an independent sample from the masked logits.
        unconstrained = options | {"odd_tokens_only": False}
        is_odd = np.arange(len(logits)) % 2 == 1
        first = compute_probabilities(logits, unconstrained)
        return first * is_odd + first[~is_odd].sum() * compute_probabilities(keep_tokens(logits, is_odd), unconstrained)
    logits = logits.copy()
    for token, bias in options.get("logit_bias", []):
        logits[token] += bias
    for name in options.get("order", SAMPLERS):
        logits = apply_sampler(name, logits, options)
    return compute_softmax(logits)


def compute_z_score(tokens, probabilities, min_expected_count=50):
    """Returns Pearson's statistic as a standard normal score, by the Wilson-Hilferty transformation.

    Tokens are pooled in ascending order of probability until each group's expected count reaches min_expected_count.
    """
    counts = np.bincount(tokens, minlength=len(probabilities))
    if counts[probabilities == 0].any():
        return np.inf
    ascending = np.argsort(probabilities, kind="stable")
    expected = probabilities[ascending] * len(tokens)
    _, groups = np.unique((np.cumsum(expected) - expected) // min_expected_count, return_inverse=True)
    expected, observed = np.bincount(groups, expected), np.bincount(groups, counts[ascending])
    degrees_of_freedom = len(expected) - 1
    assert degrees_of_freedom > 0
    variance = 2 / (9 * degrees_of_freedom)
    statistic = np.sum((observed - expected) ** 2 / expected)
    return (np.cbrt(statistic / degrees_of_freedom) - (1 - variance)) / np.sqrt(variance)


ALL_SAMPLERS = {
    "temperature": 0.8,
    "top_k": 400,
    "top_p": 0.95,
    "min_p": 0.002,
    "typical_p": 0.95,
    "top_n_sigma": 4,
    "repeat_penalty": 1.1,
    "dry_multiplier": 0.3,
    "xtc_probability": 0.5,
    "xtc_threshold": 0.02,
}
SETTINGS = {
    "no_filter": {},
    "low_temperature": {"temperature": 0.4},
    "high_temperature": {"temperature": 3},
    "top_k": {"top_k": 20},
    "top_p": {"top_p": 0.8},
    "min_p": {"min_p": 0.05},
    "typical_p": {"typical_p": 0.5},
    "top_n_sigma": {"top_n_sigma": 2},
    "xtc": {"xtc_probability": 0.3, "xtc_threshold": 0.02},
    "penalties": {"repeat_penalty": 1.2, "frequency_penalty": 0.2, "presence_penalty": 0.4},
    "dry": {"dry_multiplier": 0.8},
    "logit_bias": {"logit_bias": [[0, -100], [50, 6]]},
    "constraint": {"odd_tokens_only": True},
    "constraint_and_top_k": {"odd_tokens_only": True, "top_k": 8},
    "common": {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
    "all": ALL_SAMPLERS,
    "all_reversed": ALL_SAMPLERS | {"order": SAMPLERS[::-1]},
}


@pytest.mark.parametrize("axis", ["seeds", "positions"])
@pytest.mark.parametrize("name", SETTINGS)
def test_tokens_follow_reference_distribution(name, axis):
    logits = make_logits(601, 2)
    tokens = sample_tokens(logits, SETTINGS[name], make_draws(axis, 30_000))
    expected = compute_probabilities(logits, SETTINGS[name])
    assert compute_z_score(tokens, expected) < MAX_Z_SCORE
    if name != "no_filter":
        assert compute_z_score(tokens, compute_probabilities(logits, {})) > MAX_Z_SCORE


@pytest.mark.parametrize(
    ("options", "wrong_options"),
    [
        ({"temperature": 1}, {"temperature": 1.04}),
        ({"top_k": 20}, {"top_k": 21}),
        ({"top_p": 0.8}, {"top_p": 0.81}),
        ({}, {"logit_bias": [[0, 0.25]]}),
    ],
)
def test_slightly_wrong_distribution_is_rejected(options, wrong_options):
    logits = make_logits(601, 2)
    tokens = sample_tokens(logits, options, make_draws("seeds", 100_000))
    assert compute_z_score(tokens, compute_probabilities(logits, options)) < MAX_Z_SCORE
    assert compute_z_score(tokens, compute_probabilities(logits, wrong_options)) > MAX_Z_SCORE


@pytest.mark.parametrize(
    ("options", "axis"),
    [({}, "seeds"), ({}, "positions"), ({"top_k": 100_000, "typical_p": 0.9, "top_p": 0.9}, "positions")],
)
def test_large_vocabulary_follows_reference_distribution(options, axis):
    logits = make_logits(131_072, 2)
    tokens = sample_tokens(logits, options, make_draws(axis, 5_000))
    assert compute_z_score(tokens, compute_probabilities(logits, options)) < MAX_Z_SCORE


def test_rare_tokens_of_large_vocabulary_keep_their_total_probability():
    # Each rare token has probability 4e-7. Noise from 16 random bits would never select one.
    logits = np.zeros(131_072)
    logits[0] = np.log(19 * (len(logits) - 1))
    tokens = sample_tokens(logits, {}, make_draws("positions", 10_000))
    assert compute_z_score(np.minimum(tokens, 1), np.array([0.95, 0.05])) < MAX_Z_SCORE


@pytest.mark.parametrize(("seed_step", "position_step"), [(0, 1), (0, 2), (1, 0), (1, -1), (2**32, 0)])
def test_neighboring_draws_are_independent(seed_step, position_step):
    size = 32
    firsts = [(4 * (i // 200), 100 + 4 * (i % 200)) for i in range(60_000)]
    seconds = [(seed + seed_step, position + position_step) for seed, position in firsts]
    first_tokens, second_tokens = sample_tokens(np.zeros(size), {}, firsts + seconds).reshape(2, -1)
    assert compute_z_score(first_tokens * size + second_tokens, np.full(size**2, 1 / size**2)) < MAX_Z_SCORE
