"""The test models' tokenizers and chat templates."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CHAT_TEMPLATE = Path(__file__).with_name("models_template.jinja").read_text()
LFM3_TEMPLATE_FILE = Path(__file__).with_name("models_template_lfm3.jinja")
PADDED_VOCAB_SIZE = 768  # exceeds the tokenizer's size, as in the published models

PAD, BOS, EOS = "<|pad|>", "<|startoftext|>", "<|im_end|>"
CONTROL_TOKENS = [
    PAD,
    BOS,
    *(f"<|{name}|>" for name in ("endoftext", "fim_pre", "fim_mid", "fim_suf", "im_start", "im_end")),
    *(f"<|tool_{name}_{boundary}|>" for name in ("list", "call", "response") for boundary in ("start", "end")),
    "<|mask|>",
    "<image>",
    *(f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 11)),
    "<|img_thumbnail|>",
    "<|image_start|>",
    "<|image_end|>",
]

LFM2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_CORPUS = """\
system
user
assistant
tool
You are a helpful assistant. Hello, world! Tell me a story about the river, the mill and the small town below it.
What is the weather in Paris today? It's 21 degrees and sunny, but there will be rain in the evening.
Describe this picture in one sentence. The quick brown fox jumps over the lazy dog, and then it runs home.
List of tools: [{"type": "function", "function": {"name": "get_weather", "description": "Current weather",
"parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}}}]
[get_weather(city="Oslo", days=3)]
def add(first, second):
    return first + second

Größe, café, 日本語, привет.
"""


def make_pre_tokenizer(pre: str) -> pre_tokenizers.Sequence:
    """Returns the pre-tokenizer for the `tokenizer.ggml.pre` value `pre`; "none" does not split."""
    splitters: dict[str, list[pre_tokenizers.PreTokenizer]] = {
        "lfm2": [pre_tokenizers.Split(Regex(LFM2_PATTERN), "isolated")],
        "smollm": [pre_tokenizers.Digits(individual_digits=True)],
    }
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre in ("smollm", "gpt-2"))
    return pre_tokenizers.Sequence([*splitters.get(pre, []), byte_level])


def train_tokenizer(texts: Iterable[str], vocab_size: int, pre: str = "lfm2") -> Tokenizer:
    """Trains a byte-level BPE tokenizer with about `vocab_size` tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = make_pre_tokenizer(pre)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, CONTROL_TOKENS.index(BOS))]
    )
    return tokenizer


@functools.cache
def get_tokenizer() -> Tokenizer:
    """Returns the tokenizer of all test models except LFM3. It adds BOS unless `add_special_tokens=False`."""
    return train_tokenizer([_CORPUS], PADDED_VOCAB_SIZE - 64)


@functools.cache
def get_lfm3_tokenizer() -> Tokenizer:
    """Returns the default tokenizer extended with LFM3's special tokens. It does not add BOS."""
    extended = Tokenizer.from_str(get_tokenizer().to_str())
    extended.add_special_tokens([f"<|{name}|>" for name in ("vision_start", "vision_end", "image", "video")])
    tags = [f"<{slash}tool_{name}>" for name in ("call", "response") for slash in ("", "/")]
    extended.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    extended.post_processor = processors.ByteLevel(trim_offsets=False)
    return extended


def get_tokenizer_and_template(model_type: str) -> tuple[Tokenizer, str]:
    if model_type.startswith("lfm3"):
        return get_lfm3_tokenizer(), LFM3_TEMPLATE_FILE.read_text()
    return get_tokenizer(), CHAT_TEMPLATE


def write_tokenizer_files(directory: Path, model_type: str) -> None:
    vocabulary, template = get_tokenizer_and_template(model_type)
    vocabulary.save(str(directory / "tokenizer.json"))
    config: dict[str, object] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "pad_token": PAD,
    }
    if model_type == "lfm3_vl":
        config["extra_special_tokens"] = {"image_token": "<|image|>", "video_token": "<|video|>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    (directory / "chat_template.jinja").write_text(template)
