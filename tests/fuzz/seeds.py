"""Builds each target's seed corpus from the files in seeds/ and from the test models."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from support.checkpoints import finalize_gguf, save_tensors
from support.models_gguf import write_mmproj_gguf, write_text_gguf
from support.models_random import RANDOM_MODELS, Model
from support.models_tokenizer import BOS, CHAT_TEMPLATE, CONTROL_TOKENS, EOS, LFM3_TEMPLATE_FILE, make_pre_tokenizer

Json = Any
FUZZ_DIRECTORY = Path(__file__).parent

LAYER_COUNT = 3  # covers a convolution layer, an attention layer and the first MoE layer
ADDED_TOKENS = [*CONTROL_TOKENS[:16], "<think>"]
TOKENS = [*ADDED_TOKENS, *"abc<>|'12ĠĊÃ©", "ab", "bc", "abc", "Ġa", "12", "Ã©", "ĠĠ"]
MERGES = ["b c", "a b", "ab c", "Ġ a", "1 2", "Ã ©", "Ġ Ġ"]
SUPPORTED_TYPES = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 I32 I64"
SUPPORTED_TYPES += " IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 NVFP4 Q1_0"


def make_truncated_model(name: str) -> Model:
    """Returns the model truncated to LAYER_COUNT layers; mutations of a shorter header are more effective."""
    model = RANDOM_MODELS[name]()
    for config in (model.config.get("text_config", model.config), model.config.get("vision_config", {})):
        if config.get("num_hidden_layers", 0) > LAYER_COUNT:
            config |= {"num_hidden_layers": LAYER_COUNT, "layer_types": config["layer_types"][:LAYER_COUNT]}
    model.tensors = {
        key: value for key, value in model.tensors.items() if not re.search(f"layers.[{LAYER_COUNT}-9]", key)
    }
    return model


def make_gguf_header(path: Path) -> bytes:
    """Returns the header of the GGUF file at `path`, with the vocabulary replaced by TOKENS."""
    token_types = [gguf.TokenType.CONTROL] * (len(ADDED_TOKENS) - 1) + [gguf.TokenType.USER_DEFINED]
    token_types += [gguf.TokenType.NORMAL] * (len(TOKENS) - len(ADDED_TOKENS))
    overrides = {"tokens": TOKENS, "token_type": token_types, "merges": MERGES, "chat_template": "{{ bos_token }}"}
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(path.with_suffix(".header"), reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if key.startswith("GGUF.") or key == "general.architecture":
            continue
        value = overrides.get(key.split(".")[-1]) or field.contents()
        writer.add_key_value(key, value, field.types[0], field.types[1] if len(field.types) > 1 else None)
    for tensor in reader.tensors:
        writer.add_tensor_info(tensor.name, tensor.data.shape, tensor.data.dtype, tensor.n_bytes, tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return path.with_suffix(".header").read_bytes()


def generate_gguf_seeds(temporary_directory: Path) -> Iterator[bytes]:
    path = temporary_directory / "seed.gguf"
    for name in ("dense", "moe", "llama", "lfm3", "drafter", "drafter-reduced"):
        write_text_gguf(make_truncated_model(name), name, "Q4_0", path)
        yield make_gguf_header(path)
    for name in ("vl-norm", "lfm3-vl"):
        write_mmproj_gguf(make_truncated_model(name), "Q8_0", path)
        yield make_gguf_header(path)

    for name in SUPPORTED_TYPES.split():  # complete files with one block each
        tensor_type = gguf.GGMLQuantizationType[name]
        writer = gguf.GGUFWriter(path, "lfm2")
        writer.add_custom_alignment(8)
        writer.add_uint16("split.no", 0)
        writer.add_uint16("split.count", 1)
        writer.add_tensor("t", np.arange(gguf.GGML_QUANT_SIZES[tensor_type][1], dtype=np.uint8), raw_dtype=tensor_type)
        finalize_gguf(writer)
        yield path.read_bytes()


def make_tokenizer_json(pre: str) -> Json:
    added = [{"id": i, "content": text, "special": text in CONTROL_TOKENS} for i, text in enumerate(ADDED_TOKENS)]
    bos_processor = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": BOS}}]}
    merges = MERGES if pre == "lfm2" else [merge.split() for merge in MERGES]
    vocabulary = {text: i for i, text in enumerate(TOKENS) if text not in ADDED_TOKENS}
    return {
        "added_tokens": [token for token in added if token["content"] in (BOS, EOS, "<think>")],
        "normalizer": None,
        "pre_tokenizer": json.loads(make_pre_tokenizer(pre).__getstate__()),
        "post_processor": {"type": "Sequence", "processors": [bos_processor]},
        "model": {"type": "BPE", "ignore_merges": pre == "lfm2", "vocab": vocabulary, "merges": merges},
    }


def generate_tokenizer_seeds() -> Iterator[Json]:
    yield {"tokenizer.json": make_tokenizer_json("gpt-2")}
    yield {
        "tokenizer.json": make_tokenizer_json("lfm2"),
        "config.json": {"bos_token_id": 1, "eos_token_id": [7, 2], "pad_token_id": -1},
        "generation_config.json": {"eos_token_id": [7, 2]},
        "special_tokens_map.json": {"eos_token": {"content": EOS}, "unk_token": "a"},
        "chat_template.jinja": "\ufeff{{ bos_token }}\r\n" + "abc" * 700,  # a word longer than one tokenizer window
    }
    yield {
        "tokenizer.json": make_tokenizer_json("smollm"),
        "chat_template.json": {"chat_template": None},
        "tokenizer_config.json": {
            "added_tokens_decoder": {"40": {"content": "<think> ab", "special": False}, "41": {"content": "<|a|>"}},
            "add_bos_token": True,
            "add_eos_token": False,
            "bos_token": BOS,
            "chat_template": [{"name": "default", "template": "12  ab\n\n'll é"}],
        },
    }


def make_safetensors_header(model: Model) -> Json:
    header: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, values in model.tensors.items():
        dtype, size = ("BF16", 2) if values.dtype == np.float32 else ("I64", 8)
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [end, end + size * values.size]}
        end += size * values.size
    return header


def generate_safetensors_seeds(temporary_directory: Path) -> Iterator[Json]:
    save_tensors(temporary_directory / "seed", {"a": np.ones((2, 3), np.float32), "b": np.ones((), np.float16)})
    yield (temporary_directory / "seed").read_bytes()
    for name in ("dense", "moe", "llama", "vl-norm", "lfm3-vl", "drafter", "drafter-reduced"):
        model = make_truncated_model(name)
        files = {"config.json": model.config, "model.safetensors": make_safetensors_header(model)}
        if name == "llama":
            files["shard.safetensors"] = files.pop("model.safetensors")
            files["model.safetensors.index.json"] = {"weight_map": {"lm_head.weight": "shard.safetensors"}}
            files["generation_config.json"] = {"top_k": 40, "temperature": 0.3, "min_p": 0.1}
        if model.image_processor:
            sizes = {"image_mean": [0.5] * 3, "max_image_tokens": 256, "max_tiles": 10, "tile_size": 512}
            files["processor_config.json"] = {"image_processor": model.image_processor | sizes}
        yield files if "drafter" in name else files | {"tokenizer.json": make_tokenizer_json("gpt-2")}


def generate_jinja_seeds() -> Iterator[bytes]:
    yield CHAT_TEMPLATE.encode()
    yield LFM3_TEMPLATE_FILE.read_bytes()
    for line in (FUZZ_DIRECTORY.parent / "jinja" / "expressions.txt").read_bytes().splitlines():
        if not line.startswith(b"#"):
            yield b"{{ " + line + b" }}"


def write_seeds(target: str, corpus: Path) -> None:
    corpus.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        generated_seeds: dict[str, Iterator[Json]] = {
            "gguf": generate_gguf_seeds(Path(temporary_directory)),
            "jinja": generate_jinja_seeds(),
            "safetensors": generate_safetensors_seeds(Path(temporary_directory)),
            "tokenizer": generate_tokenizer_seeds(),
        }
        stored_seeds = [path.read_bytes() for path in sorted(FUZZ_DIRECTORY.glob(f"seeds/{target}/*"))]
        for index, seed in enumerate([*stored_seeds, *generated_seeds.get(target, [])]):
            data = seed if isinstance(seed, bytes) else json.dumps(seed, ensure_ascii=False).encode()
            (corpus / f"seed-{index}").write_bytes(data)
