"""The published models and the test cases for each. Add an Entry to test another model."""

from dataclasses import dataclass

from published.cases import CAPITAL, IMAGE, PASSAGE, WEATHER, ChatCase

# Tolerances for the RMS error of logprobs, in nats. docs/published-models.md explains the values.
TOLERANCE_16_BIT = 0.02
TOLERANCE_8_BIT = 0.5


@dataclass(frozen=True)
class Drafter:
    repository: str
    min_accept_length: float


@dataclass(frozen=True)
class Entry:
    name: str
    repository: str  # the safetensors repository; transformers loads it, and so does Runnel unless `gguf` is set
    cases: tuple[ChatCase, ...]
    gguf: str | None = None  # OWNER/NAME:QUANT
    flags: tuple[str, ...] = ()
    tolerance: float = TOLERANCE_16_BIT
    drafter: Drafter | None = None
    reasoning_tokens: int | None = None  # reasoning budget, for reasoning models


_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL = "LiquidAI/LFM2.5-350M"
_VISION = "LiquidAI/LFM2.5-VL-450M"
_LARGE = "LiquidAI/LFM2.5-1.2B-Instruct"
_LFM3 = "LiquidAI/LFM3-1.7B"
_LFM3_VISION = "LiquidAI/LFM3-VL-2B"

CATALOG = (
    Entry("smollm2", _SMOL, (PASSAGE, CAPITAL)),
    Entry("smollm2-q8_0", _SMOL, (PASSAGE, CAPITAL), flags=("--quantize", "Q8_0"), tolerance=TOLERANCE_8_BIT),
    Entry("350m", _SMALL, (PASSAGE, WEATHER)),
    Entry("350m-gguf-f16", _SMALL, (PASSAGE, WEATHER), gguf=f"{_SMALL}-GGUF:F16"),
    Entry("350m-gguf-q8_0", _SMALL, (PASSAGE, WEATHER), gguf=f"{_SMALL}-GGUF:Q8_0", tolerance=TOLERANCE_8_BIT),
    Entry("vl-450m", _VISION, (PASSAGE, IMAGE)),
    Entry("vl-450m-gguf-f16", _VISION, (PASSAGE, IMAGE), gguf=f"{_VISION}-GGUF:F16"),
    Entry("1.2b", _LARGE, (PASSAGE, WEATHER), drafter=Drafter(f"{_LARGE}-DSpark", 3.0)),
    Entry(
        "1.2b-gguf-q8_0",
        _LARGE,
        (PASSAGE, WEATHER),
        gguf=f"{_LARGE}-GGUF:Q8_0",
        tolerance=TOLERANCE_8_BIT,
        drafter=Drafter(f"{_LARGE}-DSpark-GGUF:F16", 3.0),
    ),
    Entry("lfm3-1.7b", _LFM3, (PASSAGE, WEATHER), reasoning_tokens=256),
    Entry(
        "lfm3-1.7b-gguf-q8_0",
        _LFM3,
        (PASSAGE, WEATHER),
        gguf=f"{_LFM3}-GGUF:Q8_0",
        tolerance=TOLERANCE_8_BIT,
        reasoning_tokens=256,
    ),
    Entry("lfm3-vl-2b", _LFM3_VISION, (PASSAGE, IMAGE), reasoning_tokens=256),
    Entry("lfm3-vl-2b-gguf-f16", _LFM3_VISION, (PASSAGE, IMAGE), gguf=f"{_LFM3_VISION}-GGUF:F16", reasoning_tokens=256),
)
