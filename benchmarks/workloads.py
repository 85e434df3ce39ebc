"""The server workloads of peers.py, timed on the client side."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from images import measure_image_ttft
from serving import make_long_conversation, measure_edit_ttft

from servers import NO_SPECULATION_FLAGS, BenchmarkServer, Json

FIRST_WORD_TOKEN = 1000  # control tokens and byte tokens have lower ids
SAMPLING = {"temperature": 0.1, "top_k": 50, "repeat_penalty": 1.05, "seed": 1}  # as Liquid AI recommends
DRAFT_TOKEN_COUNT = 4

# Parameters: the server, the pair index and the number of tokens to generate.
Measure = Callable[[BenchmarkServer, int, int], float]


@dataclass(frozen=True)
class Workload:
    key: str
    title: str
    measure: Measure
    model: str
    auxiliary_model: tuple[str, str] | None = None  # (flag, model name)
    flags: tuple[object, ...] = NO_SPECULATION_FLAGS
    runnel_flags: tuple[object, ...] = ()
    slot_count: int = 4
    is_time: bool = False  # otherwise a rate


def time_completion(
    server: BenchmarkServer, seed: int, prompt_length: int, output_length: int, **fields: object
) -> tuple[float, Json]:
    """Generates `output_length` tokens after a random prompt. Returns the seconds and the server's `timings`."""
    prompt = random.Random(seed).choices(range(FIRST_WORD_TOKEN, 60_000), k=prompt_length)
    request = {"prompt": prompt, "n_predict": output_length, "ignore_eos": True, "cache_prompt": False}
    start_time = time.perf_counter()
    timings = server.post("/completion", request | SAMPLING | fields)["timings"]
    seconds = time.perf_counter() - start_time
    if timings["predicted_n"] != output_length:
        raise SystemExit(f"{server.url} generated {timings['predicted_n']} tokens; expected {output_length}")
    return seconds, timings


def measure_prefill_rate(prompt_length: int, server: BenchmarkServer, pair_index: int, _output_length: int) -> float:
    return prompt_length / time_completion(server, pair_index, prompt_length, 1)[0]


def measure_decode_rate(server: BenchmarkServer, pair_index: int, output_length: int, **sampling: object) -> float:
    return output_length / time_completion(server, pair_index, 2, output_length, **sampling)[0]


def measure_top_p_rate(server: BenchmarkServer, pair_index: int, output_length: int) -> float:
    logit_bias = [[token, False] for token in range(FIRST_WORD_TOKEN)]  # llama-server fails on text that is not UTF-8
    return measure_decode_rate(
        server, pair_index, output_length, temperature=1, top_k=0, top_p=0.95, min_p=0, logit_bias=logit_bias
    )


def measure_long_context_rate(
    prompt_length: int, server: BenchmarkServer, _pair_index: int, output_length: int
) -> float:
    time_completion(server, 0, prompt_length, 1, cache_prompt=True)
    return output_length / time_completion(server, 0, prompt_length, output_length, cache_prompt=True)[0]


def measure_concurrent_rate(user_count: int, server: BenchmarkServer, pair_index: int, output_length: int) -> float:
    seeds = range(pair_index * user_count, (pair_index + 1) * user_count)
    start_time = time.perf_counter()
    with ThreadPoolExecutor(user_count) as pool:
        list(pool.map(lambda seed: time_completion(server, seed, 2, output_length), seeds))
    return user_count * output_length / (time.perf_counter() - start_time)


def measure_speculative_step_rate(server: BenchmarkServer, pair_index: int, output_length: int) -> float:
    seconds, timings = time_completion(server, pair_index, 2, output_length)
    step_count = output_length - int(timings.get("draft_n_accepted", 0))
    drafted_count = timings.get("draft_n", 0)
    min_drafted_count = DRAFT_TOKEN_COUNT * (step_count - DRAFT_TOKEN_COUNT - 1)  # the last steps draft fewer tokens
    if drafted_count < min_drafted_count:
        raise SystemExit(f"{server.url} drafted {drafted_count} tokens; expected at least {min_drafted_count}")
    return step_count / seconds


def measure_image_seconds(server: BenchmarkServer, pair_index: int, _output_length: int) -> float:
    return measure_image_ttft(512, server, pair_index)


def measure_image_rate(server: BenchmarkServer, pair_index: int, output_length: int) -> float:
    return 60 / measure_image_seconds(server, pair_index, output_length)


def measure_edit_seconds(server: BenchmarkServer, pair_index: int, _output_length: int) -> float:
    return measure_edit_ttft(make_long_conversation(server), server, pair_index)


def make_prefill_and_decode_workloads(model: str) -> list[Workload]:
    return [
        Workload("prompt", "Prefill", partial(measure_prefill_rate, 512), model),
        Workload("decoding", "Decode", measure_decode_rate, model),
    ]


WORKLOADS = [
    *make_prefill_and_decode_workloads("1.2B-Q4_0"),
    Workload("4-users", "Four users", partial(measure_concurrent_rate, 4), "1.2B-Q4_0"),
    Workload("16-users", "Sixteen users", partial(measure_concurrent_rate, 16), "1.2B-Q4_0", slot_count=16),
    *make_prefill_and_decode_workloads("350M-Q4_0"),
    Workload("top_p", "Decode with `top_p` alone", measure_top_p_rate, "350M-Q4_0"),
    *make_prefill_and_decode_workloads("1.2B-Q4_K_M"),
    *make_prefill_and_decode_workloads("1.2B-Q8_0"),
    *make_prefill_and_decode_workloads("350M-F16"),
    *make_prefill_and_decode_workloads("8B-A1B-Q4_0"),
    Workload("long-prompt", "Prefill of 4,096 tokens", partial(measure_prefill_rate, 4096), "350M-Q4_0"),
    Workload("long-decoding", "Decode after 4,096 tokens", partial(measure_long_context_rate, 4096), "350M-Q4_0"),
    Workload(
        "images", "512 × 512 images per minute", measure_image_rate, "350M-Q4_0", ("--mmproj", "mmproj-450M-Q8_0")
    ),
    Workload(
        "drafts",
        f"Steps of {DRAFT_TOKEN_COUNT} draft tokens per second",
        measure_speculative_step_rate,
        "1.2B-Q4_0",
        ("-md", "dspark-1.2B-Q4_0"),
        flags=("--spec-type", "draft-dspark", "--spec-draft-n-max", DRAFT_TOKEN_COUNT),
        runnel_flags=("--spec-fixed",),
    ),
    Workload("edit", "Seconds to first token after an edit", measure_edit_seconds, "1.2B-Q4_0", is_time=True),
    *(
        Workload(f"tower-{quantization}", "Seconds per image", measure_image_seconds, "1.2B-Q4_0", tower, is_time=True)
        for quantization in ("F16", "Q8_0")
        for tower in [("--mmproj", f"mmproj-3B-{quantization}")]
    ),
]
