"""Small embedding and ColBERT models. All use the backbone weights of `dense`.

| Name | Description |
|---|---|
| `embedding` | bidirectional, with CLS pooling |
| `colbert`, `colbert-causal` | one projected embedding per token; bidirectional and causal |
| `encoder` | bidirectional, with no modules |

Like llama.cpp's, their GGUF files have no prefixes, length limits or skip list. This module does not import torch.
"""

import json
import shutil
import string
from pathlib import Path

import gguf
import numpy as np
from tokenizers import AddedToken, Tokenizer

from support.checkpoints import read_gguf, rewrite_gguf
from support.models import get_or_create_cached, make_gguf_file, make_hf_directory, write_safetensors
from support.models_random import HIDDEN_SIZE, RANDOM_MODELS, Floats
from support.models_tokenizer import get_tokenizer

PREFIX_TOKENS = ("[Q] ", "[D] ")
COLBERT_EMBEDDING_SIZE = 48
ARCHITECTURES = {
    "embedding": "Lfm2BidirectionalModel",
    "colbert": "Lfm2BidirectionalModel",
    "colbert-causal": "Lfm2Model",
    "encoder": "Lfm2BidirectionalForMaskedLM",
}


def make_retrieval_directory(name: str) -> Path:
    return get_or_create_cached(name, lambda path: _write_directory(name, path))


def make_retrieval_gguf(name: str) -> Path:
    return get_or_create_cached(f"{name}.gguf", lambda path: _write_gguf(name, path))


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(directory: Path, *modules: tuple[str, str]) -> None:
    """Writes modules.json: the Transformer module, then `modules`, each a (subdirectory, class name) pair."""
    entries = enumerate([("", "sentence_transformers.models.Transformer"), *modules])
    write_json(directory / "modules.json", [{"idx": i, "name": str(i), "path": p, "type": t} for i, (p, t) in entries])


def write_dense_module(directory: Path) -> None:
    sizes = {"in_features": HIDDEN_SIZE, "out_features": COLBERT_EMBEDDING_SIZE}
    write_json(directory / "config.json", sizes | {"bias": False, "activation_function": "torch.nn.Identity"})
    write_safetensors(directory / "model.safetensors", {"linear.weight": _make_projection()})


def _make_projection() -> Floats:
    return (
        np.random.default_rng(8).normal(0, HIDDEN_SIZE**-0.5, (COLBERT_EMBEDDING_SIZE, HIDDEN_SIZE)).astype(np.float32)
    )


def _write_directory(name: str, directory: Path) -> None:
    shutil.copytree(make_hf_directory("dense"), directory, ignore=shutil.ignore_patterns("chat_template.jinja"))
    backbone = RANDOM_MODELS["dense"]()
    write_json(directory / "config.json", backbone.config | {"architectures": [ARCHITECTURES[name]]})
    prefix = "lfm2." if name == "encoder" else ""
    tensors = {prefix + key.removeprefix("model."): values for key, values in backbone.tensors.items()}
    write_safetensors(directory / "model.safetensors", tensors)
    if name == "encoder":
        return
    write_json(directory / "sentence_bert_config.json", {"max_seq_length": 512})
    if name == "embedding":
        write_modules(directory, ("1_Pooling", "sentence_transformers.models.Pooling"))
        modes = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
        write_json(directory / "1_Pooling/config.json", {"word_embedding_dimension": HIDDEN_SIZE} | modes)
        return
    extended = Tokenizer.from_str(get_tokenizer().to_str())
    extended.add_tokens([AddedToken(token) for token in PREFIX_TOKENS])
    extended.save(str(directory / "tokenizer.json"))
    write_modules(directory, ("1_Dense", "pylate.models.Dense.Dense"))
    write_dense_module(directory / "1_Dense")
    settings = {
        "model_type": "ColBERT",
        "query_prefix": PREFIX_TOKENS[0],
        "document_prefix": PREFIX_TOKENS[1],
        "query_length": 32,
        "document_length": 512,
        "do_query_expansion": True,
        "attend_to_expansion_tokens": False,
        "skiplist_words": list(string.punctuation),
    }
    write_json(directory / "config_sentence_transformers.json", settings)


def _write_gguf(name: str, path: Path) -> None:
    source = make_gguf_file("dense")
    keys: dict[str, object] = {} if name == "colbert-causal" else {"lfm2.attention.causal": False}
    if name == "embedding":
        keys["lfm2.pooling_type"] = gguf.PoolingType.CLS.value
    tensors = {}
    if name.startswith("colbert"):
        first_id = get_tokenizer().get_vocab_size()
        for key, added in (("tokens", PREFIX_TOKENS), ("token_type", [gguf.TokenType.USER_DEFINED.value] * 2)):
            values = read_gguf(source).metadata[f"tokenizer.ggml.{key}"]
            keys[f"tokenizer.ggml.{key}"] = [*values[:first_id], *added, *values[first_id + 2 :]]
        keys["lfm2.embedding_length_out"] = COLBERT_EMBEDDING_SIZE
        tensors["dense_2.weight"] = _make_projection()
    rewrite_gguf(source, path, keys, tensors)
