"""Measures end-to-end request latency with and without a draft model, alternating between two servers."""

import argparse
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from servers import NO_SPECULATION_FLAGS, BenchmarkServer, Json

QUESTIONS = [
    "Why do leaves change colour in autumn?",
    "Write a short story about a lighthouse keeper who finds a map.",
    "How should I prepare for my first job interview?",
    "Explain how a refrigerator works.",
    "What made the Roman Empire last so long?",
    "Plan a weekend in the mountains for a family with two children.",
    "What is the difference between a virus and a bacterium?",
    "Describe a city of the future.",
]
DOCUMENT = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()[:3000]
GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


@dataclass
class Case:
    preamble: str
    settings: Json


CASES = {
    "open": Case("", GREEDY | {"max_tokens": 160}),
    "sampled": Case("", SAMPLED | {"max_tokens": 160}),
    "after-document": Case(DOCUMENT + "\n\nNow something else. ", GREEDY | {"max_tokens": 160}),
    "short-reply": Case(DOCUMENT + "\n\nNow something else. ", GREEDY | {"max_tokens": 8}),
}


def time_request(server: BenchmarkServer, case: Case, index: int) -> tuple[float, Json]:
    """Returns the elapsed seconds and the response."""
    message = {"role": "user", "content": case.preamble + QUESTIONS[index % len(QUESTIONS)]}
    request = {"messages": [message], "seed": index, "repeat_penalty": 1, "cache_prompt": False} | case.settings
    start = time.perf_counter()
    response = server.post("/v1/chat/completions", request)
    return time.perf_counter() - start, response


def measure_case(name: str, baseline: BenchmarkServer, speculative: BenchmarkServer, pair_count: int) -> str:
    seconds, timings = [], []
    for index in range(pair_count):
        (baseline_seconds, expected), (speculative_seconds, response) = (
            time_request(server, CASES[name], index) for server in (baseline, speculative)
        )
        if response["choices"] != expected["choices"]:
            raise SystemExit(f"{name}: the draft model changed the output for question {index}")
        seconds.append((baseline_seconds, speculative_seconds))
        timings.append(response["timings"])
    token_count, drafted_count, accepted_count = (
        sum(timing.get(key, 0) for timing in timings) for key in ("predicted_n", "draft_n", "draft_n_accepted")
    )
    step_count = token_count - accepted_count
    ratios = [baseline_seconds / speculative_seconds for baseline_seconds, speculative_seconds in seconds]
    baseline_total, speculative_total = map(sum, zip(*seconds, strict=True))
    overall = baseline_total / speculative_total
    return (
        f"| {name} | {overall:.2f} | {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
        f"| {token_count / step_count:.2f} | {drafted_count / step_count:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runnel", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("draft", type=Path)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--pairs", type=int, default=len(QUESTIONS))
    parser.add_argument("--flags", default="", help="flags for both servers")
    arguments = parser.parse_args()

    command = f"{arguments.runnel} serve {arguments.flags}"
    print("| Case | Speedup | Median of pairs (min to max) | Acceptance length | Draft tokens per step |")
    print("|---|---|---|---|---|")
    with (
        BenchmarkServer(command, "-m", arguments.model, *NO_SPECULATION_FLAGS) as baseline,
        BenchmarkServer(command, "-m", arguments.model, "-md", arguments.draft) as speculative,
    ):
        for name in arguments.cases:
            print(measure_case(name, baseline, speculative, arguments.pairs), flush=True)


if __name__ == "__main__":
    main()
