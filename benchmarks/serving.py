#!/usr/bin/env python3
"""Client-side benchmarks of the prefix cache, of speculative decoding, and of one model against another.

  serving.py edit   --model M --peer "$LLAMA_SERVER"   time to first token after an edit to a long conversation
  serving.py drafts --model M                          decode rate with and without n-gram speculation
  serving.py drafter --model M --drafter D             decode rate with a drafter, and cost of a 4-draft step
  serving.py models --model M --other O                512-token prefill and decode rates of M and O

The two servers run alternately. Each output line has their medians and the median of the per-pair ratios.
"""

import argparse
import colorsys
import inspect
import random
import time
from collections.abc import Callable
from functools import partial

from servers import NO_SPECULATION_FLAGS, BenchmarkServer, Json, compare_servers

QUESTIONS = [
    "Why do leaves change colour in autumn?",
    "Write a short story about a lighthouse keeper.",
    "What should I see on a first visit to Lisbon?",
    "How does a bicycle stay upright?",
    "Give me advice for a job interview.",
]


def send_chat(server: BenchmarkServer, texts: list[str], max_tokens: int, **fields: object) -> Json:
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "repeat_penalty": 1}
    response: Json = server.post("/v1/chat/completions", body | fields)
    return response


def generate_text(server: BenchmarkServer, token_count: int, seed: int) -> str:
    """Returns random words that encode to about `token_count` tokens."""
    generator = random.Random(seed)
    words = [generator.choice(" ".join(QUESTIONS).split()) for _ in range(token_count)]
    encoded_length = len(server.post("/tokenize", {"content": " ".join(words)})["tokens"])
    return " ".join(words[: token_count * token_count // encoded_length])


def make_long_conversation(server: BenchmarkServer) -> list[str]:
    """Returns nine turns with about 2,000 tokens in total."""
    return [generate_text(server, size, seed) for seed, size in enumerate([60, 420] * 4 + [60])]


def measure_edit_ttft(turns: list[str], server: BenchmarkServer, pair_index: int) -> float:
    """Caches `turns`, then times a request in which the end of the last turn is changed."""
    send_chat(server, turns, 1)
    start_time = time.perf_counter()
    send_chat(server, [*turns[:-1], f"{turns[-1][:-20]} Or else {pair_index}?"], 1)
    return time.perf_counter() - start_time


def measure_decode_rate(
    make_prompt: Callable[[int], str], server: BenchmarkServer, pair_index: int, **fields: object
) -> float:
    timings = send_chat(server, [make_prompt(pair_index)], 160, **fields)["timings"]
    return float(1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"])


def measure_step_rate(server: BenchmarkServer, pair_index: int) -> float:
    timings = send_chat(server, [get_open_question(pair_index)], 48, ignore_eos=True)["timings"]
    return float(1000 * (timings["predicted_n"] - 1 - timings.get("draft_n_accepted", 0)) / timings["predicted_ms"])


def measure_reported_rate(
    timing_key: str, prompt_length: int, output_length: int, server: BenchmarkServer, pair_index: int
) -> float:
    prompt = random.Random(pair_index).choices(range(1000, 40000), k=prompt_length)
    request = {"prompt": prompt, "n_predict": output_length, "ignore_eos": True}
    return float(server.post("/completion", request)["timings"][timing_key])


def make_edit_prompt(pair_index: int) -> str:
    functions = [
        colorsys.rgb_to_hls,
        colorsys.rgb_to_hsv,
        colorsys.hsv_to_rgb,
        colorsys.hls_to_rgb,
        colorsys.yiq_to_rgb,
    ]
    function = functions[pair_index % len(functions)]
    task = f"Repeat the code exactly, but rename `{function.__name__}` to `convert`."
    return f"Here is some code:\n\n```python\n{inspect.getsource(function)}```\n\n{task}"


def get_open_question(pair_index: int) -> str:
    return QUESTIONS[pair_index % len(QUESTIONS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["edit", "drafts", "drafter", "models"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--drafter")
    parser.add_argument("--other")
    parser.add_argument("--runnel", default="build/runnel serve")
    parser.add_argument("--peer", help="llama-server")
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()
    make_server = partial(BenchmarkServer, args.runnel, "-m", args.model)
    if args.mode == "edit":
        with make_server() as runnel, BenchmarkServer(args.peer, "-m", args.model) as peer:
            turns = make_long_conversation(runnel)
            print(f"{send_chat(runnel, turns, 1)['usage']['prompt_tokens']} tokens")
            compare_servers("seconds, the peer vs. Runnel", partial(measure_edit_ttft, turns), peer, runnel, args.pairs)
    elif args.mode == "drafts":
        with make_server() as speculative, make_server(*NO_SPECULATION_FLAGS) as baseline:
            for label, make_prompt in (("copy and edit", make_edit_prompt), ("open chat", get_open_question)):
                measure = partial(measure_decode_rate, make_prompt)
                compare_servers(f"{label}, tokens/s", measure, speculative, baseline, args.pairs)
    elif args.mode == "models":
        with (
            make_server(*NO_SPECULATION_FLAGS) as model,
            BenchmarkServer(args.runnel, "-m", args.other, *NO_SPECULATION_FLAGS) as other,
        ):
            measure_prefill = partial(measure_reported_rate, "prompt_per_second", 512, 1)
            measure_decode = partial(measure_reported_rate, "predicted_per_second", 2, 48)
            compare_servers("prefill, tokens/s", measure_prefill, model, other, args.pairs)
            compare_servers("decode, tokens/s", measure_decode, model, other, args.pairs)
    else:
        with make_server(*NO_SPECULATION_FLAGS) as baseline:
            with make_server("-md", args.drafter) as speculative:
                sampled = partial(measure_decode_rate, get_open_question, temperature=2, seed=1, ignore_eos=True)
                compare_servers("tokens/s at temperature 2", sampled, speculative, baseline, args.pairs)
            with make_server("-md", args.drafter, "--spec-fixed", "--spec-draft-n-max", 4) as speculative:
                compare_servers(
                    "steps/s, non-speculative vs. speculative", measure_step_rate, baseline, speculative, args.pairs
                )


if __name__ == "__main__":
    main()
