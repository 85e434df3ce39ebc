#!/usr/bin/env python3
"""Times Runnel against its peers, and prints the tables of docs/performance.md in Markdown.

  serve/...      `runnel serve` against llama.cpp's llama-server, over HTTP
  bench/...      `runnel bench` against ik_llama.cpp's `llama-bench -rtr 1`, as each program reports
  quantize/...   `runnel quantize` against llama.cpp's llama-quantize

Example: peers.py --llama-server path/to/llama-server serve/prompt/ 350M-F16
Runnel is timed alone if a peer is not specified. Models that are missing from --models are generated with random
weights, 13 GB in total.
"""

import argparse
import json
import platform
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from random_models import make_model_file
from workloads import WORKLOADS, Workload, time_completion

from servers import BenchmarkServer

Result = TypeVar("Result")
Row = list[str]
Args = argparse.Namespace

BENCH_MODELS = ("1.2B-Q4_0", "1.2B-Q4_K_M", "1.2B-Q8_0", "350M-F16", "8B-A1B-Q4_0")
PROMPT_TOKEN_COUNT = 512


def run_alternately(runners: Sequence[Callable[[int], Result]], pair_count: int) -> list[list[Result]]:
    """Calls the `runners` alternately with the pair index, and returns one list of results per runner."""
    rounds = [[runner(pair_index) for runner in runners] for pair_index in range(pair_count)]
    return [list(results) for results in zip(*rounds, strict=True)]


def format_comparison(measurements: list[list[float]], *, is_time: bool = False) -> Row:
    """Returns the cells for Runnel's median, the peer's median and Runnel's speedup."""
    medians = [f"{statistics.median(values):.{2 if is_time else 1}f}" for values in measurements]
    if len(measurements) == 1:
        return [*medians, "", ""]
    ratios = [peer / runnel if is_time else runnel / peer for runnel, peer in zip(*measurements, strict=True)]
    return [*medians, f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"]


def format_model_title(model: str) -> str:
    return " ".join(model.rsplit("-", 1))


def preload_model(args: Args, model: str) -> Path:
    """Reads the model into the page cache, so that the first run does not include disk I/O."""
    path = make_model_file(args.models, model)
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass
    return path


def run_command(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise SystemExit(f"{' '.join(result.args)} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def measure_serve(workload: Workload, args: Args) -> Iterator[Row]:
    flags = ["-m", preload_model(args, workload.model), *workload.flags, "-t", args.threads, "-np", workload.slot_count]
    flags += ["-fa", "on", "-ngl", 0]
    models = format_model_title(workload.model)
    if workload.auxiliary_model:
        flags += [workload.auxiliary_model[0], preload_model(args, workload.auxiliary_model[1])]
        models += f", {format_model_title(workload.auxiliary_model[1])}"
    commands = [
        (f"{args.runnel} serve", *workload.runnel_flags),
        *([(args.llama_server,)] if args.llama_server else []),
    ]
    with ExitStack() as stack:
        servers, startup_times = [], []
        for command in commands:
            start_time = time.perf_counter()
            servers.append(stack.enter_context(BenchmarkServer(*command, *flags, context_length=20480)))
            startup_times.append(f"{time.perf_counter() - start_time:.1f}")
            time_completion(servers[-1], -1, 2, 4)
        runners = [
            partial(lambda server, pair_index: workload.measure(server, pair_index, args.tokens), server)
            for server in servers
        ]
        cells = format_comparison(run_alternately(runners, args.pairs), is_time=workload.is_time)
        peaks = [f"{server.get_resident_mib(peak=True):.0f}" for server in servers]
    yield [workload.title, models, *cells, " / ".join(peaks), " / ".join(startup_times)]


def measure_bench(model: str, args: Args) -> Iterator[Row]:
    """Both programs prefill random tokens into an empty F16 KV cache, and then decode one token per step. Only Runnel
    samples (greedily), and it decodes after a short prompt. Only llama-bench computes the logits after prefill, which
    is under 1% of its work, and runs a one-token warm-up."""
    flags = ["-m", preload_model(args, model), "-t", args.threads, "-p", PROMPT_TOKEN_COUNT, "-n", args.tokens]
    flags += ["-r", args.repetitions, "-ngl", 0]

    def run_runnel(_pair_index: int) -> list[float]:
        report = json.loads(run_command(args.runnel, "bench", *flags, "--json"))
        return [report["prefill_tokens_per_second"], report["decode_tokens_per_second"]]

    def run_peer(_pair_index: int) -> list[float]:
        output = run_command(args.ik_llama_bench, *flags, "-rtr", 1, "-o", "json")
        # llama-bench's model loader also prints to stdout, so the output is not valid JSON.
        runs = [json.loads(samples) for samples in re.findall(r'"samples_ts": (\[.*?\])', output)]
        prefill_rate, decode_rate = map(statistics.median, runs)
        return [prefill_rate, decode_rate]

    results = run_alternately([run_runnel, run_peer] if args.ik_llama_bench else [run_runnel], args.pairs)
    for index, title in enumerate(("Prefill", "Decode")):
        cells = format_comparison([[rates[index] for rates in runs] for runs in results])
        yield [title, format_model_title(model), *cells]


def measure_process(*command: object) -> tuple[float, float]:
    """Returns seconds and peak MiB. Polls VmHWM, because the child's ru_maxrss includes this process's memory."""
    start_time, peak = time.perf_counter(), 0.0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if match := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(match[1]) / 1024
            time.sleep(0.02)
    if process.returncode != 0:
        raise SystemExit(f"{' '.join(map(str, command))} failed")
    return time.perf_counter() - start_time, peak


def measure_quantize(model: str, args: Args) -> Iterator[Row]:
    shape, quantization = model.rsplit("-", 1)
    source = preload_model(args, f"{shape}-F16")

    def run_quantize(
        program: Sequence[object], trailing_arguments: Sequence[object], _pair_index: int
    ) -> tuple[float, float]:
        with tempfile.TemporaryDirectory(dir=args.models) as temporary_directory:
            return measure_process(
                *program, source, Path(temporary_directory, "out.gguf"), quantization, *trailing_arguments
            )

    runners = [partial(run_quantize, (args.runnel, "quantize"), ("-t", args.threads))]
    if args.llama_quantize:
        runners.append(partial(run_quantize, (args.llama_quantize,), (args.threads,)))
    results = run_alternately(runners, args.pairs)
    cells = format_comparison([[seconds for seconds, _ in runs] for runs in results], is_time=True)
    yield [format_model_title(model), *cells, " / ".join(f"{max(peak for _, peak in runs):.0f}" for runs in results)]


@dataclass(frozen=True)
class Table:
    heading: str
    columns: Row
    workloads: dict[str, Callable[[Args], Iterator[Row]]]  # by name


TABLES = [
    Table(
        "Against llama.cpp, in tokens per second unless marked",
        ["Workload", "Model", "Runnel", "llama.cpp", "Ratio", "Peak MiB, Runnel / llama.cpp", "Seconds to start"],
        {f"serve/{workload.key}/{workload.model}": partial(measure_serve, workload) for workload in WORKLOADS},
    ),
    Table(
        "Against ik_llama.cpp, in tokens per second",
        ["Workload", "Model", "Runnel", "ik_llama.cpp", "Ratio"],
        {f"bench/{model}": partial(measure_bench, model) for model in BENCH_MODELS},
    ),
    Table(
        "Quantization from F16, in seconds",
        ["Model", "`runnel quantize`", "`llama-quantize`", "Ratio", "Peak MiB, Runnel / llama.cpp"],
        {f"quantize/{model}": partial(measure_quantize, model) for model in ("1.2B-Q4_0", "1.2B-Q4_K_M")},
    ),
]


def get_cpu_name() -> str:
    """Includes the CPU family and model, because the name in a virtual machine may not identify the generation."""
    fields = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
    details = ", ".join(
        f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in fields
    )
    return f"{fields.get('model name', platform.machine())} ({details})"


def print_row(cells: Row) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD", help="run only the workloads whose name contains a WORD")
    parser.add_argument("--list", action="store_true", help="print the selected workload names and exit")
    parser.add_argument("--runnel", default="build/runnel")
    for peer in ("--llama-server", "--ik-llama-bench", "--llama-quantize"):
        parser.add_argument(peer, metavar="PATH")
    parser.add_argument(
        "--models", type=Path, default=Path("build/models"), help="directory of files like 1.2B-Q4_0.gguf"
    )
    parser.add_argument("--threads", type=int, default=2, help="(default: 2)")
    parser.add_argument("--pairs", type=int, default=5, help="runs per program (default: 5)")
    parser.add_argument("--tokens", type=int, default=64, help="tokens to generate per run (default: 64)")
    parser.add_argument(
        "--repetitions", type=int, default=1, help="repetitions per bench/ run, reduced by median (default: 1)"
    )
    args = parser.parse_args()
    names = [name for table in TABLES for name in table.workloads]
    if unknown := [word for word in args.words if not any(word in name for name in names)]:
        parser.error(f"no workload name contains {', '.join(unknown)}; see --list")
    selected_names = [name for name in names if not args.words or any(word in name for word in args.words)]
    if args.list:
        print("\n".join(selected_names))
        return
    print(f"{get_cpu_name()}, {args.threads} threads. Values are medians of {args.pairs} runs. A ratio is")
    print("Runnel's speedup: the median of the per-pair ratios, with their range.")
    for table in TABLES:
        row_generators = [generator for name, generator in table.workloads.items() if name in selected_names]
        if row_generators:
            print(f"\n## {table.heading}\n")
            print_row(table.columns)
            print("|---" * len(table.columns) + "|")
            for generate_rows in row_generators:
                for row in generate_rows(args):
                    print_row(row)


if __name__ == "__main__":
    main()
