"""Runs the fuzzers of the `asan` preset: `python -m fuzz.run SECONDS [TARGET...]`, with tests/ on the path.

Each target's corpus persists in build/clang-asan/fuzz. A crashing input is saved there too, and
`build/clang-asan/bin/fuzz --target=NAME FILE` reproduces the crash.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from fuzz.seeds import FUZZ_DIRECTORY, write_seeds
from support.models import make_hf_directory
from support.models_retrieval import make_retrieval_directory
from support.programs import find_program

TARGETS = sorted(path.name.removesuffix("_fuzz.cpp") for path in FUZZ_DIRECTORY.glob("*_fuzz.cpp"))
INPUT_TIMEOUT_SECONDS = 60  # the schema and template work limits assume an optimized build


def run_fuzzer(target: str, seconds: int) -> bool:
    fuzzer = find_program("fuzz")
    output_directory = fuzzer.parents[1] / "fuzz"
    write_seeds(target, output_directory / target)
    flags = {
        "max_total_time": seconds,
        "timeout": INPUT_TIMEOUT_SECONDS,
        "seed": 1,
        "dict": FUZZ_DIRECTORY / "words.dict",
        "artifact_prefix": output_directory / f"{target}-",
        "verbosity": 0,
        "print_funcs": 0,  # symbolizing each newly covered function is slow
        "print_final_stats": 1,
    }
    options = [f"--target={target}", *(f"-{name}={value}" for name, value in flags.items())]
    result = subprocess.run(
        [fuzzer, *options, output_directory / target], stderr=subprocess.PIPE, text=True, errors="replace"
    )
    if result.returncode != 0:
        print(f"{result.stderr}\n{target}: FAILED")
        return False
    input_count = result.stderr.split("number_of_executed_units:")[1].split()[0]
    print(f"{target}: {input_count} inputs, no failures", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=int, help="duration per target, in seconds")
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)} (default: all)")
    arguments = parser.parse_args()
    os.environ["RUNNEL_FUZZ_MODEL"] = str(make_hf_directory("vl"))
    for name in ("embedding", "colbert"):
        os.environ[f"RUNNEL_FUZZ_{name.upper()}"] = str(make_retrieval_directory(name))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda target: run_fuzzer(target, arguments.seconds), arguments.targets or TARGETS))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
