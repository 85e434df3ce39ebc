#!/usr/bin/env python3
"""Measures the accuracy loss of each quantization method on held-out text.

Example: calibration.py model-F16.gguf --llama-imatrix "$LLAMA_IMATRIX" --llama-quantize "$LLAMA_QUANTIZE"
Calibration uses 80% of Python's language reference. The models are scored on the remaining 20%, and on code.
"""

import argparse
import inspect
import json
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

SEGMENT_CHARACTERS = 8000


def write_texts(directory: Path) -> dict[str, Path]:
    """Deduplicates paragraphs, because repeats between topics would leak evaluation text into the calibration set."""
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    reference = "\n\n".join(paragraphs)
    segments = [reference[start : start + SEGMENT_CHARACTERS] for start in range(0, len(reference), SEGMENT_CHARACTERS)]
    texts = {
        "calibration": "".join(segment for index, segment in enumerate(segments) if index % 5 != 4),
        "prose": "".join(segments[4::5]),
        "code": inspect.getsource(argparse),
    }
    for name, text in texts.items():
        (directory / name).write_text(text, encoding="utf-8")
    return {name: directory / name for name in texts}


def run_command(*command: object) -> str:
    return subprocess.check_output([str(argument) for argument in command], stderr=subprocess.DEVNULL, text=True)


def print_row(args: argparse.Namespace, label: str, file: Path, texts: dict[str, Path]) -> None:
    cells = [label, f"{file.stat().st_size / 2**20:.1f}"]
    for text in (texts["prose"], texts["code"]):
        flags = ["-m", file, "--reference", args.model, "-f", text, "--chunks", args.chunks, "--json"]
        scores = json.loads(run_command(args.runnel, "perplexity", *flags))
        cells += [f"{scores['mean_kl']:.4f} ± {scores['mean_kl_error']:.4f}", f"{scores['top1_agreement']:.1%}"]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="an F16 or BF16 GGUF file")
    parser.add_argument("--types", nargs="+", default=["Q4_0", "Q4_K_M"])
    parser.add_argument("--chunks", type=int, default=16, help="number of 512-token chunks; half of each is scored")
    parser.add_argument("--runnel", default="build/runnel")
    parser.add_argument("--llama-imatrix")
    parser.add_argument("--llama-quantize")
    parser.add_argument("--keep", type=Path, help="output directory for the texts and models")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = args.keep or Path(temporary_directory)
        texts = write_texts(directory)
        imatrix = directory / "imatrix.gguf"
        methods = {"uncalibrated": [], "calibrated": ["--calibration", texts["calibration"]]}
        if args.llama_imatrix:
            run_command(args.llama_imatrix, "-m", args.model, "-f", texts["calibration"], "-o", imatrix, "--no-ppl")
            methods["imatrix"] = ["--imatrix", imatrix]
        print("| File | MiB | Mean KL, prose | Top-1 | Mean KL, code | Top-1 |\n|---|---|---|---|---|---|")
        for quantization in args.types:
            for method, flags in methods.items():
                file = directory / f"{quantization}-{method}.gguf"
                run_command(args.runnel, "quantize", args.model, file, quantization, "--force", *flags)
                print_row(args, f"{quantization}, {method}", file, texts)
            if args.llama_imatrix and args.llama_quantize:
                file = directory / f"{quantization}-peer.gguf"
                run_command(args.llama_quantize, "--imatrix", imatrix, args.model, file, quantization)
                print_row(args, f"{quantization}, llama-quantize with imatrix", file, texts)


if __name__ == "__main__":
    main()
