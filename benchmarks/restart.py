#!/usr/bin/env python3
"""Measures the speedup from --cache-dir for a long prompt after kill -9 and a restart, and the added startup time.

Example: restart.py LFM2.5-350M-Q4_0.gguf -t 2
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from servers import BenchmarkServer, Json

FLUSH_SECONDS = 5  # the documented bound for writing pages to disk


@dataclass
class RunTimings:
    startup_seconds: float
    latency_seconds: float
    response: Json


def time_server_run(command: str, flags: list[object], request: Json, linger_seconds: float = 0) -> RunTimings:
    """Starts a server, sends `request`, waits `linger_seconds` and kills the server."""
    start_time = time.monotonic()
    with BenchmarkServer(command, *flags, context_length=len(request["prompt"]) + 256) as server:
        ready_time = time.monotonic()
        response = server.post("/completion", request)
        response_time = time.monotonic()
        time.sleep(linger_seconds)
    return RunTimings(ready_time - start_time, response_time - ready_time, response)


def drop_page_cache(directory: str) -> None:
    for path in Path(directory).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--runnel", default="build/runnel serve")
    parser.add_argument("-t", "--threads", type=int, default=-1)
    parser.add_argument("--tokens", type=int, default=8000, help="prompt length")
    parser.add_argument("--answer", type=int, default=1, help="tokens to generate")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--under", type=Path, help="parent of the cache directory (default: the temporary directory)")
    args = parser.parse_args()

    base_flags: list[object] = ["-m", args.model, "-t", args.threads]
    runs: dict[str, list[RunTimings]] = {}
    for seed in range(args.rounds):
        prompt = random.Random(seed).choices(range(1000, 40000), k=args.tokens)
        request = {"prompt": prompt, "n_predict": args.answer, "n_probs": 20, "temperature": 0, "ignore_eos": True}
        with tempfile.TemporaryDirectory(dir=args.under) as directory:
            cache_flags = [*base_flags, "--cache-dir", directory]
            latest = {"no disk cache": time_server_run(args.runnel, base_flags, request)}
            latest["empty disk cache"] = time_server_run(args.runnel, cache_flags, request, FLUSH_SECONDS)
            latest["restarted"] = time_server_run(args.runnel, cache_flags, request)
            drop_page_cache(directory)
            latest["restarted, cold page cache"] = time_server_run(args.runnel, cache_flags, request)
        for label, run in latest.items():
            if run.response["completion_probabilities"] != latest["no disk cache"].response["completion_probabilities"]:
                sys.exit(f"{label}: the output differs from the run without a disk cache")
            runs.setdefault(label, []).append(run)

    print(f"Medians of {args.rounds}; all tokens and log-probabilities were the same.\n")
    print("| Server | Startup, s | Latency, s | Speedup | Cached tokens |\n|---|---|---|---|---|")
    for label, rounds in runs.items():
        startup = statistics.median(run.startup_seconds for run in rounds)
        latency = statistics.median(run.latency_seconds for run in rounds)
        pairs = zip(runs["no disk cache"], rounds, strict=True)
        ratio = statistics.median(cold.latency_seconds / run.latency_seconds for cold, run in pairs)
        print(f"| {label} | {startup:.2f} | {latency:.2f} | {ratio:.1f} | {rounds[0].response['timings']['cache_n']} |")


if __name__ == "__main__":
    main()
