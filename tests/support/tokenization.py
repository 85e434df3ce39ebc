"""Runs Runnel's tokenizer on a vocabulary from the `tokenizers` package, and provides test inputs."""

import json
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from support.models_gguf import add_vocabulary, open_gguf_writer
from support.programs import find_program

SAMPLE_TEXTS = [
    "",
    "It's 3.14159, and I'LL say they'Ve won 1234567 times; don't 'tis o'clock.",
    "Größenwahn, œuvre, İstanbul, ǅungla, e\u0301cole, l'ſ ½ ² Ⅷ ٣٤٥٦",
    "Съешь же ещё этих мягких булок. Ταχίστη αλώπηξ. שלום עולם مرحبا بالعالم",
    "日本語のテキスト、中文。한국어 텍스트 ภาษาไทย हिन्दी भाषा தமிழ்",
    "👩‍👩‍👧 🇳🇴 ❤️ \U0010ffff \ufffd \ufeff\0",
    "a  b a  1 \t\n \n\n  x\r\n\r\n\u00a0\u2003\u3000y \u180e \x1c\x85\u2028z   ",
    "<|im_start|>user\nHi<|im_end|>\n<think>a</think> <|im_end <|<|im_end|>|> pythonic",
    Path(__file__).read_text(),
]
FRAGMENTS = [
    *"abstdmSTDM019'.,!-_<|>é漢٣½ſ\u0301😀\ua7cb\U00031350\U00011f50\u180e\x1c\0",
    *" \t\n\r\x0b\x0c\x85\u00a0\u2003\u2028\u3000",
    *["  ", "\r\n", "ll", "VE", "re", " the", "123", "<|im_end|>", "<think>"],
]


def make_mixed_script_texts(count: int, seed: int) -> list[str]:
    """Returns `count` short random texts that mix all character classes."""
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 12))) for _ in range(count)]


def make_long_words(size: int) -> list[str]:
    rng = random.Random(0)
    runs = [unit * (size // len(unit.encode())) + "x" for unit in (" ", "\n", " \n", "a", "=", "漢", "\u3000")]
    return [*runs, "".join(rng.choices("abst", k=size))]


@dataclass
class EncodeResult:
    ids: list[list[int]]
    start_seconds: float
    encode_seconds: list[float]


def write_vocabulary_gguf(reference: Tokenizer, path: Path) -> Path:
    """Writes the vocabulary of `reference` as a GGUF file without tensors."""
    splitter = json.dumps(json.loads(reference.to_str())["pre_tokenizer"])
    pre = "lfm2" if '"Split"' in splitter else "smollm" if '"Digits"' in splitter else "gpt-2"
    with open_gguf_writer(path, "llama") as writer:
        add_vocabulary(writer, reference, pre, reference.get_vocab_size())
        writer.add_bool("tokenizer.ggml.ignore_merges", reference.model.ignore_merges)
    return path


def encode_with_runnel(model: Path, texts: list[bytes]) -> EncodeResult:
    """Encodes `texts` with tokenizer_driver, which also checks that decode(encode(text)) equals the text."""
    framed = b"".join(b"%d\n%s" % (len(text), text) for text in texts)
    result = subprocess.run([find_program("tokenizer_driver"), model], input=framed, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr[-500:]
    start, *seconds = map(float, result.stderr.split())
    return EncodeResult([list(map(int, line.split())) for line in result.stdout.splitlines()], start, seconds)
