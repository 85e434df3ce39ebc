"""Times Runnel's tokenizer and the `tokenizers` package on one thread, and checks that their ids agree.

Usage: python benchmarks/tokenizer.py TOKENIZER_JSON [TEXT_FILE...]
Requires the optimized test drivers that `make test` builds.
"""

import random
import string
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.tokenization import encode_with_runnel, write_vocabulary_gguf


def main(tokenizer_json: str, *text_files: str) -> None:
    texts = {Path(name).name: Path(name).read_text() for name in text_files}
    for size in (100_000, 1_000_000):
        texts[f"{size} letters"] = "".join(random.Random(0).choices(string.ascii_lowercase, k=size))
        texts[f"{size} spaces"] = " " * size

    reference = Tokenizer.from_file(tokenizer_json)
    with tempfile.TemporaryDirectory() as directory:
        model = write_vocabulary_gguf(reference, Path(directory, "vocabulary.gguf"))
        actual = encode_with_runnel(model, [text.encode() for text in texts.values()])
    print(f"Start-up for {reference.get_vocab_size()} tokens: {1000 * actual.start_seconds:.0f} ms\n")
    print("| Text | Tokens | Runnel, ms | tokenizers, ms |\n|---|---|---|---|")
    for (name, text), ids, seconds in zip(texts.items(), actual.ids, actual.encode_seconds, strict=True):
        start = time.perf_counter()
        expected = reference.encode_batch_fast([text], add_special_tokens=False)[0]  # skips offset tracking
        print(f"| {name} | {len(ids)} | {1000 * seconds:.0f} | {1000 * (time.perf_counter() - start):.0f} |")
        if ids != expected.ids:
            sys.exit(f"the ids for {name} differ")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
