#!/usr/bin/env python3
"""Measures the time to first token for an uncached square image, and the longest stall of a concurrent stream.

Example: images.py --model model.gguf --peer "$LLAMA_SERVER" mmproj-F16.gguf mmproj-Q8_0.gguf
"""

import argparse
import base64
import io
import itertools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from PIL import Image

from servers import BenchmarkServer, compare_servers


def measure_image_ttft(side_length: int, server: BenchmarkServer, pair_index: int) -> float:
    png = io.BytesIO()
    pixels = random.Random(pair_index).randbytes(3 * side_length * side_length)
    Image.frombytes("RGB", (side_length, side_length), pixels).save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    start_time = time.perf_counter()
    server.post("/v1/chat/completions", {"messages": [message], "max_tokens": 1})
    return time.perf_counter() - start_time


def measure_stream_gap(side_length: int, server: BenchmarkServer, pair_index: int) -> float:
    unbounded_request = {"prompt": "Once", "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor(1) as pool, server.open_stream("/completion", unbounded_request) as stream:
        stream.readline()
        future, times = pool.submit(measure_image_ttft, side_length, server, 1000 + pair_index), [time.perf_counter()]
        while not future.done() and stream.readline():
            times.append(time.perf_counter())
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--runnel", default="build/runnel serve")
    parser.add_argument("--peer", help="llama-server; without one, Runnel is timed alone")
    parser.add_argument("--side", type=int, default=512, help="image side length in pixels")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("towers", nargs="+")
    args = parser.parse_args()
    for tower in args.towers:
        flags = ("-m", args.model, "--mmproj", tower)
        with ExitStack() as stack:
            runnel = stack.enter_context(BenchmarkServer(args.runnel, *flags, context_length=20480))
            peer = args.peer and stack.enter_context(BenchmarkServer(args.peer, *flags, context_length=20480))
            for label, measure_image in (("seconds", measure_image_ttft), ("longest gap", measure_stream_gap)):
                measure = partial(measure_image, args.side)
                if peer:
                    compare_servers(f"{tower}: {label}, the peer vs. Runnel", measure, peer, runnel, args.pairs)
                else:
                    median = statistics.median(measure(runnel, pair_index) for pair_index in range(args.pairs))
                    print(f"{tower}: {label}: {median:.2f}", flush=True)


if __name__ == "__main__":
    main()
