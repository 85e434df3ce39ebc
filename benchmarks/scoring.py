"""Compares prompt scoring with prefill alone: time, added peak memory, and the longest stall of another stream."""

import argparse
import itertools
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.server import Json, Server

ROUTE = "/v1/completions"
FLAGS = ("-c", 16384, "--spec-type", "none")
MODES: dict[str, Json] = {"prefill": {}, "scored": {"echo": True, "logprobs": 1}}


def measure_request(model: Path, request: Json) -> str:
    with Server(model, *FLAGS) as server:
        idle_mib, start = server.get_resident_mib(), time.monotonic()
        server.post(ROUTE, request)
        return f"{time.monotonic() - start:5.1f} s {server.get_resident_mib(peak=True) - idle_mib:4.0f} MiB"


def measure_stream_gap(model: Path, request: Json) -> float:
    unbounded_request = {"prompt": "Once", "stream": True, "ignore_eos": True}
    with (
        Server(model, *FLAGS) as server,
        server.start_request("/completion", unbounded_request) as stream,
        ThreadPoolExecutor() as pool,
    ):
        stream.recv(1 << 16)
        times = [time.monotonic()]
        future = pool.submit(server.post, ROUTE, request)
        while not future.done() and stream.recv(1 << 16):
            times.append(time.monotonic())
        future.result()
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    model = parser.parse_args().model
    for length in (512, 4096):
        prompt = random.Random(length).choices(range(1000, 30_000), k=length)
        for mode, fields in MODES.items():
            request = {"prompt": prompt, "max_tokens": 0} | fields
            print(f"{length:5} tokens {mode:7}", measure_request(model, request), end="")
            print(f", longest gap {measure_stream_gap(model, request):.2f} s", flush=True)


if __name__ == "__main__":
    main()
