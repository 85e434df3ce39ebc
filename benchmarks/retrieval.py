"""Measures embedding throughput on texts of 20 to 500 tokens, relative to the generator's prefill of the same texts.

The embedder is the generator's file, marked as bidirectional and pooled. sentence-transformers runs random weights of
the same shape in transformers' causal LFM2, which needs no more arithmetic. The implementations run alternately.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import gguf

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from servers import NO_SPECULATION_FLAGS, BenchmarkServer
from support.models_gguf import open_gguf_writer

Texts = list[list[int]]
MAX_PROMPTS_PER_REQUEST = 128


def write_embedder(generator: Any, path: Path) -> None:
    with open_gguf_writer(path, "lfm2") as writer:
        writer.add_causal_attention(False)
        writer.add_pooling_type(gguf.PoolingType.CLS)
        for field in generator.fields.values():
            if field.name.startswith(("lfm2.", "tokenizer.")):
                writer.add_key_value(field.name, field.contents(), field.types[0], sub_type=field.types[-1])
        for tensor in generator.tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)


def prefill_texts(server: BenchmarkServer, texts: Texts) -> None:
    for offset in range(0, len(texts), MAX_PROMPTS_PER_REQUEST):
        prompts = texts[offset : offset + MAX_PROMPTS_PER_REQUEST]
        server.post("/v1/completions", {"prompt": prompts, "max_tokens": 0, "cache_prompt": False})


def embed_texts(server: BenchmarkServer, texts: Texts) -> None:
    assert len(server.post("/v1/embeddings", {"input": texts})["data"]) == len(texts)


def make_sentence_transformers_runner(
    generator: Any, directory: Path, thread_count: int, dtype: str
) -> Callable[[Texts], object]:
    import tokenizers
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    def get_metadata(name: str) -> Any:
        return generator.fields[f"lfm2.{name}"].contents()

    row_counts = {tensor.name: int(tensor.shape[-1]) for tensor in generator.tensors}
    settings = {
        "vocab_size": row_counts["token_embd.weight"],
        "hidden_size": get_metadata("embedding_length"),
        "intermediate_size": row_counts["blk.0.ffn_gate.weight"],
        "block_auto_adjust_ff_dim": False,
        "num_hidden_layers": get_metadata("block_count"),
        "num_attention_heads": get_metadata("attention.head_count"),
        "num_key_value_heads": max(get_metadata("attention.head_count_kv")),
        "layer_types": ["full_attention" if heads else "conv" for heads in get_metadata("attention.head_count_kv")],
        "use_cache": False,
    }
    torch.set_num_threads(thread_count)
    transformers.Lfm2Model(transformers.Lfm2Config(**settings)).save_pretrained(directory)
    id_tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(settings["vocab_size"])}, "0")
    )
    id_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=id_tokenizer, pad_token="0").save_pretrained(directory)
    model = SentenceTransformer(str(directory), device="cpu", model_kwargs={"dtype": getattr(torch, dtype)})
    return lambda texts: model.encode([" ".join(map(str, text)) for text in texts], batch_size=1)


def measure_throughput(runner: Callable[[Texts], object], texts: Texts) -> float:
    start = time.monotonic()
    runner(texts)
    return sum(map(len, texts)) / (time.monotonic() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an lfm2 generator's GGUF file")
    parser.add_argument("--runnel", default="build/runnel")
    parser.add_argument("--llama-server", help="path of llama-server, to include it")
    parser.add_argument("--sentence-transformers", choices=["float32", "bfloat16"], help="include it, with this dtype")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    random_generator = random.Random(1)
    texts = [
        random_generator.choices(range(1000, 30_000), k=random_generator.randint(20, 500)) for _ in range(args.texts)
    ]
    generator = gguf.GGUFReader(args.model)
    with ExitStack() as stack:
        temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_embedder(generator, embedder := temporary_directory / "embedder.gguf")

        def start_server(command: str, model: Path, *flags: str) -> BenchmarkServer:
            return stack.enter_context(BenchmarkServer(command, "-m", model, "-t", args.threads, *flags))

        runners: dict[str, Callable[[Texts], object]] = {
            "generator": partial(
                prefill_texts, start_server(f"{args.runnel} serve", args.model, *NO_SPECULATION_FLAGS)
            ),
            "embedder": partial(embed_texts, start_server(f"{args.runnel} serve", embedder)),
        }
        if args.llama_server:
            runners["llama-server"] = partial(embed_texts, start_server(args.llama_server, embedder, "--embeddings"))
        if args.sentence_transformers:
            runner = make_sentence_transformers_runner(
                generator, temporary_directory / "hf-model", args.threads, args.sentence_transformers
            )
            runners["sentence-transformers"] = runner
        for runner in runners.values():
            runner(texts[:2])
        rounds = [
            {name: measure_throughput(runner, texts) for name, runner in runners.items()} for _ in range(args.rounds)
        ]

    print(f"{len(texts)} texts, {sum(map(len, texts))} tokens, medians of {args.rounds} rounds")
    for name in runners:
        rate = statistics.median(rates[name] for rates in rounds)
        ratios = [rates[name] / rates["generator"] for rates in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:22} {rate:6.0f} tokens/s, {statistics.median(ratios):.2f} of the generator's ({spread})")


if __name__ == "__main__":
    main()
