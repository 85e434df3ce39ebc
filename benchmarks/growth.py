#!/usr/bin/env python3
"""Measures prefill rate, decode rate and peak memory by context length, with a new server per length.

Example: growth.py --model model.gguf --runnel "build/runnel serve -ctk q8_0 -ctv q8_0" 1024 4096 32768
"""

import argparse
import random

from servers import NO_SPECULATION_FLAGS, BenchmarkServer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--runnel", default="build/runnel serve")
    parser.add_argument("lengths", type=int, nargs="+")
    args = parser.parse_args()
    for length in args.lengths:
        with BenchmarkServer(
            args.runnel, "-m", args.model, *NO_SPECULATION_FLAGS, context_length=length + 100
        ) as server:
            prompt = random.Random(0).choices(range(1000, 40000), k=length)
            timings = server.post("/completion", {"prompt": prompt, "n_predict": 64, "ignore_eos": True})["timings"]
            print(
                f"{length} tokens: prefill {timings['prompt_per_second']:.0f}/s,",
                f"decode {timings['predicted_per_second']:.1f}/s, peak {server.get_resident_mib(peak=True):.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
