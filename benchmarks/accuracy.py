#!/usr/bin/env python3
"""Mean KL divergence from transformers in float32, and top-1 agreement, for GGUF files of one model.

Example: accuracy.py MODEL_DIR text.txt model-F16.gguf model-Q4_0.gguf --peer "$LLAMA_PERPLEXITY"
Both programs are compared with the same saved log-probabilities, in llama-perplexity's format.
"""

import argparse
import json
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

CHUNK_SIZE = 512
STORED_RANGE = 16  # nats below the highest log-probability


def save_reference(model_directory: Path, text: str, max_chunk_count: int, path: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    tokens = tokenizer(text)["input_ids"]
    chunk_count = min(max_chunk_count, len(tokens) // CHUNK_SIZE)
    chunks = np.array(tokens[: chunk_count * CHUNK_SIZE], "<i4").reshape(chunk_count, CHUNK_SIZE)
    if tokenizer("")["input_ids"]:
        chunks[:, 0] = tokenizer.bos_token_id
    vocabulary_size = model.config.vocab_size
    with path.open("wb") as file, torch.no_grad():
        file.write(b"_logits_" + struct.pack("<3i", CHUNK_SIZE, vocabulary_size, chunk_count) + chunks.tobytes())
        for chunk in chunks:
            for row in model(torch.tensor(chunk[None])).logits[0, CHUNK_SIZE // 2 : -1].log_softmax(-1).numpy():
                floor = max(row.min(), row.max() - STORED_RANGE)
                step = (row.max() - floor) / 65535
                steps = np.rint((row.clip(floor) - floor) / step).astype("<u2")
                file.write(struct.pack("<2f", step, floor) + steps.tobytes() + b"\0\0" * (vocabulary_size % 2))


def run_command(*command: object) -> str:
    return subprocess.check_output([str(argument) for argument in command], stderr=subprocess.DEVNULL, text=True)


def parse_labeled_number(label: str, text: str) -> float:
    match = re.search(label + r":\s*(-?[\d.]+)", text)
    if match is None:
        raise SystemExit(f"the output of --peer has no match for '{label}'")
    return float(match[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_directory", type=Path, help="the Hugging Face model")
    parser.add_argument("text", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--runnel", default="build/runnel")
    parser.add_argument("--peer", help="llama-perplexity")
    parser.add_argument("--chunks", type=int, default=8)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        logits_path = Path(temporary_directory, "logits")
        save_reference(args.model_directory, args.text.read_text(), args.chunks, logits_path)
        for file in args.files:
            report = json.loads(
                run_command(args.runnel, "perplexity", "-m", file, "--kl-divergence-base", logits_path, "--json")
            )
            line = f"{file.name}: {report['tokens']} tokens"
            line += f", KL {report['mean_kl']:.6f}, top-1 {report['top1_agreement']:.2%}"
            if args.peer:
                peer = run_command(
                    args.peer, "-m", file, "-c", CHUNK_SIZE, "--kl-divergence-base", logits_path, "--kl-divergence"
                )
                line += f"; peer KL {parse_labeled_number('Mean +KLD', peer):.6f}"
                line += f", top-1 {parse_labeled_number('Same top p', peer):.2f}%"
            print(line, flush=True)


if __name__ == "__main__":
    main()
