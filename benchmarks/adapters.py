"""Times a GGUF model with and without a random LoRA adapter on every layer matrix, in alternating runs."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.models_gguf import open_gguf_writer


def run_bench(runnel: Path, model: Path, *flags: str) -> Any:
    return json.loads(subprocess.check_output([runnel, "bench", "--json", "-m", model, *flags]))


def write_adapter(model: Path, rank: int, path: Path) -> None:
    reader = gguf.GGUFReader(model)
    random = np.random.default_rng(0)
    with open_gguf_writer(path, reader.fields["general.architecture"].contents()) as writer:
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        for tensor in reader.tensors:
            if tensor.name.startswith("blk.") and len(tensor.shape) == 2 and "shortconv.conv" not in tensor.name:
                input_size, output_size = map(int, tensor.shape)
                for part, shape in (("a", (rank, input_size)), ("b", (output_size, rank))):
                    writer.add_tensor(f"{tensor.name}.lora_{part}", random.normal(0, 0.01, shape).astype(np.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runnel", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--flags", default="-p 128 -n 64 -r 1", help="for runnel bench")
    arguments = parser.parse_args()

    print("| Model | Phase | Base, tokens/s | With adapter | Extra time: median of pairs (min to max) |")
    print("|---|---|---|---|---|")
    for model in arguments.models:
        with tempfile.NamedTemporaryFile(suffix=".gguf") as adapter:
            write_adapter(model, arguments.rank, Path(adapter.name))
            flag_sets = (arguments.flags.split(), [*arguments.flags.split(), "--lora", adapter.name])
            pairs = [
                [run_bench(arguments.runnel, model, *flags) for flags in flag_sets] for _ in range(arguments.pairs)
            ]
        for phase in ("decode", "prefill"):
            base_rates, adapter_rates = (
                [pair[index][f"{phase}_tokens_per_second"] for pair in pairs] for index in (0, 1)
            )
            overheads = [a / b - 1 for a, b in zip(base_rates, adapter_rates, strict=True)]
            print(
                f"| {model.name} | {phase} | {statistics.median(base_rates):.1f} "
                f"| {statistics.median(adapter_rates):.1f} "
                f"| {statistics.median(overheads):.0%} ({min(overheads):.0%} to {max(overheads):.0%}) |"
            )


if __name__ == "__main__":
    main()
