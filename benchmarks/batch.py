#!/usr/bin/env python3
"""Benchmarks `runnel batch` on short extraction requests with a shared system prompt.

  batch.py speed  --model M                 compares with the same requests sent sequentially to `runnel serve`
  batch.py memory --model M --lines N ...   measures peak memory for input files of N lines

In `speed` mode the two commands alternate, each in a new process. The batch time includes loading the model; the server
time does not, and the server's prefix cache is enabled. The outputs must be identical.
"""

import argparse
import json
import os
import random
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from servers import BenchmarkServer, Json

ROUTE = "/v1/completions"


def make_extraction_requests(count: int, system_length: int, text_length: int, output_length: int) -> Iterator[Json]:
    """Lengths are in tokens, because a random model's vocabulary has about one token per character and the model never
    emits EOS. Text and output lengths vary by up to 25% in either direction."""
    generator = random.Random(0)

    def sample_tokens(length: int) -> list[int]:
        return generator.choices(range(300, 700), k=length)  # valid in the test models' vocabulary too

    def jitter_length(length: int) -> int:
        return round(length * generator.uniform(0.75, 1.25))

    shared_prefix = sample_tokens(system_length)
    for _ in range(count):
        yield {
            "prompt": shared_prefix + sample_tokens(jitter_length(text_length)),
            "max_tokens": jitter_length(output_length),
            "ignore_eos": True,
            "temperature": 0,
        }


@dataclass
class Comparison:
    runnel: str
    flags: list[str]
    directory: Path

    def run_batch(self, bodies: Iterable[Json]) -> tuple[float, float]:
        """Returns the elapsed seconds and the peak resident memory in MiB."""
        requests, results = self.directory / "in.jsonl", self.directory / "out.jsonl"
        results.unlink(missing_ok=True)
        with requests.open("w") as file:
            for i, body in enumerate(bodies):
                print(json.dumps({"custom_id": str(i), "method": "POST", "url": ROUTE, "body": body}), file=file)
        start_time = time.perf_counter()
        command = [self.runnel, "batch", str(requests), "-o", str(results), *self.flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            log = "".join(process.stderr or [])
            usage = os.wait4(process.pid, 0)[2]
        if not log.endswith(" 0 failed\n"):
            raise SystemExit(log)
        return time.perf_counter() - start_time, usage.ru_maxrss / 1024

    def read_batch_responses(self) -> list[Json]:
        return [
            json.loads(line)["response"]["body"] for line in (self.directory / "out.jsonl").read_bytes().splitlines()
        ]

    def send_sequentially(self, bodies: list[Json]) -> tuple[float, list[Json]]:
        with BenchmarkServer(f"{shlex.quote(self.runnel)} serve", *self.flags) as server:
            start_time = time.perf_counter()
            responses = [server.post(ROUTE, body) for body in bodies]
            return time.perf_counter() - start_time, responses

    def compare_speed(self, bodies: list[Json], pair_count: int) -> None:
        ratios = []
        for _ in range(pair_count):
            sequential_seconds, responses = self.send_sequentially(bodies)
            batch_seconds, _ = self.run_batch(bodies)
            expected_choices = [response["choices"] for response in responses]
            if [response["choices"] for response in self.read_batch_responses()] != expected_choices:
                raise SystemExit("the outputs of `runnel batch` and `runnel serve` differ")
            ratios.append(sequential_seconds / batch_seconds)
            print(
                f"sequential {sequential_seconds:.1f} s, batch {batch_seconds:.1f} s, ratio {ratios[-1]:.2f}",
                flush=True,
            )
        for name in ("prompt_n", "cache_n", "predicted_n"):
            print(f"{name}: {statistics.mean(response['timings'][name] for response in responses):.0f} tokens per line")
        print(f"median ratio {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["speed", "memory"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--runnel", default="build/runnel")
    parser.add_argument("--flags", default="", help="flags for both `runnel batch` and `runnel serve`")
    parser.add_argument("--lines", type=int, nargs="+", default=[128])
    parser.add_argument("--tokens", type=int, nargs=3, default=[200, 30, 40], metavar=("SYSTEM", "TEXT", "OUTPUT"))
    parser.add_argument("--pairs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        comparison = Comparison(args.runnel, ["-m", args.model, *shlex.split(args.flags)], Path(directory))
        for count in args.lines:
            bodies = make_extraction_requests(count, *args.tokens)
            if args.mode == "speed":
                comparison.compare_speed(list(bodies), args.pairs)
            else:
                seconds, peak = comparison.run_batch(bodies)
                print(f"{count} lines: {seconds:.0f} s, peak {peak:.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
