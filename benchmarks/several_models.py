#!/usr/bin/env python3
"""Measures concurrent vs. sequential throughput of two models in one server, and the stream stall during a load.

Example: several_models.py first.gguf second.gguf
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import NO_SPECULATION_FLAGS, BenchmarkServer, Json

MODEL_NAMES = ("first", "second")


def make_request(model: str, prompt_length: int, output_length: int) -> Json:
    prompt = random.choices(range(1000, 40000), k=prompt_length)
    return {"model": model, "prompt": prompt, "n_predict": output_length, "ignore_eos": True}


def time_both_models(server: BenchmarkServer, lengths: tuple[int, int], is_concurrent: bool) -> float:
    start = time.monotonic()
    with ThreadPoolExecutor(2 if is_concurrent else 1) as pool:
        list(pool.map(lambda name: server.post("/completion", make_request(name, *lengths)), MODEL_NAMES))
    return time.monotonic() - start


def measure_gap_during_load(server: BenchmarkServer) -> float:
    server.post("/models/unload", {"model": "second"})
    with (
        ThreadPoolExecutor() as pool,
        server.open_stream("/completion", make_request("first", 8, 8000) | {"stream": True}) as stream,
    ):
        stream.readline()
        arrivals = [time.monotonic()]
        load = pool.submit(server.post, "/tokenize", {"model": "second", "content": "a"})
        while not load.done() and stream.readline():
            arrivals.append(time.monotonic())
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs=2)
    parser.add_argument("--runnel", default="build/runnel serve")
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for name, model in zip(MODEL_NAMES, args.models, strict=True):
            Path(directory, f"{name}.gguf").symlink_to(model.resolve())
        with BenchmarkServer(args.runnel, "--models-dir", directory, *NO_SPECULATION_FLAGS) as server:
            time_both_models(server, (8, 8), is_concurrent=False)
            for label, lengths in (("decode", (8, 128)), ("prefill", (1024, 1))):
                ratios = [
                    time_both_models(server, lengths, is_concurrent=False)
                    / time_both_models(server, lengths, is_concurrent=True)
                    for _ in range(args.pairs)
                ]
                print(
                    f"{label}: concurrent throughput is {statistics.median(ratios):.2f} of sequential",
                    f"({min(ratios):.2f} to {max(ratios):.2f})",
                    flush=True,
                )
            print(f"longest stream gap while the other model loads: {measure_gap_during_load(server):.3f} s")


if __name__ == "__main__":
    main()
