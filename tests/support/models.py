"""Small models for tests, generated on first use and cached in the build directory. Treat them as read-only.

| Name | Description |
|---|---|
| `dense`, `moe`, `llama` | random text models; greedy decoding never reaches EOS |
| `vl`, `vl-norm` | random vision models: bilinear, and bicubic with the projector norm |
| `lfm3`, `lfm3-vl` | a random text model and a random vision model of that generation |
| `drafter`, `drafter-reduced` | random DSpark drafters compatible with every model above except `llama` |

Their tokenizers and chat templates are in `support.models_tokenizer`. This module does not import torch.
"""

import functools
import hashlib
import json
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock

from support.models_gguf import write_mmproj_gguf, write_text_gguf
from support.models_random import RANDOM_MODELS, Model, Tensors
from support.models_scripted import build_scripted_model
from support.models_tokenizer import get_tokenizer, write_tokenizer_files
from support.programs import get_build_directory


def make_hf_directory(name: str) -> Path:
    """Returns the Hugging Face directory of the model `name`, in BF16."""
    return get_or_create_cached(name, lambda path: write_hf_directory(RANDOM_MODELS[name](), path))


def make_gguf_file(name: str, matrix_type: str = "F16") -> Path:
    """Returns the GGUF file of a text model or drafter.

    `matrix_type` is F32, F16, BF16, Q8_0 or Q4_0. The first three store exactly the weights of the model directory.
    """
    return get_or_create_cached(
        f"{name}-{matrix_type}.gguf", lambda path: write_text_gguf(RANDOM_MODELS[name](), name, matrix_type, path)
    )


def make_mmproj_file(name: str, matrix_type: str = "F16") -> Path:
    """Returns the GGUF file of a vision model's tower and projector."""
    return get_or_create_cached(
        f"mmproj-{name}-{matrix_type}.gguf", lambda path: write_mmproj_gguf(RANDOM_MODELS[name](), matrix_type, path)
    )


def make_scripted_model(output: str, after_tool: str | None = None) -> Path:
    """Returns a GGUF model that generates `output` and then EOS for any prompt, under typical sampling settings.

    If the last user or tool message is a tool message, the model generates `after_tool` instead; the messages that it
    must distinguish have to lie within 3000 tokens. Both texts may contain control tokens and `<think>`. If the prompt
    ends with a prefix of the text, the model continues it. If a different token is forced, the model restarts the text.
    """
    texts = (output, output if after_tool is None else after_tool)
    return get_or_create_cached(
        f"scripted-{_compute_digest(json.dumps(texts).encode())}.gguf",
        lambda path: write_text_gguf(build_scripted_model(*texts), "scripted", "F32", path),
    )


def write_safetensors(path: Path, tensors: Tensors, framework: str = "pt", misalignment: int = 0) -> None:
    """Writes the format directly, because the safetensors package needs torch for BF16 and FP8.

    uint16 arrays are stored as BF16, and uint8 arrays as FP8.
    """
    dtypes = {"float32": "F32", "float16": "F16", "int64": "I64", "uint32": "U32", "uint16": "BF16", "uint8": "F8_E4M3"}
    header: dict[str, object] = {"__metadata__": {"format": framework}}
    data = bytearray()
    for name, values in tensors.items():
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": dtypes[values.dtype.name], "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    text += b" " * ((misalignment - len(text)) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


@functools.cache
def _get_cache_directory() -> Path:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("models*.*")))
    directory = get_build_directory() / "test-models" / _compute_digest(sources + get_tokenizer().to_str().encode())
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def get_or_create_cached(name: str, write: Callable[[Path], None]) -> Path:
    path = _get_cache_directory() / name
    with FileLock(path.with_name(f".{name}.lock")):  # test processes share the cache
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
                write(Path(temporary_directory, name))
                Path(temporary_directory, name).rename(path)
    return path


def write_hf_directory(model: Model, directory: Path) -> None:
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(model.config | {"dtype": "bfloat16"}, indent=2))
    if model.image_processor:
        processor_class = model.image_processor["image_processor_type"].replace("Image", "")
        processor = {"processor_class": processor_class, "image_processor": model.image_processor}
        (directory / "processor_config.json").write_text(json.dumps(processor, indent=2))
    if "dflash_config" not in model.config:
        write_tokenizer_files(directory, model.config["model_type"])
    stored = {
        name: (values.view(np.uint32) >> 16).astype(np.uint16) if values.dtype == np.float32 else values
        for name, values in sorted(model.tensors.items())
    }
    write_safetensors(directory / "model.safetensors", stored)
