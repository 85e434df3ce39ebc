"""Conversion of Hugging Face directory variants, against GGUF files that other tools wrote."""

import json
import re

import numpy as np
import pytest

from support.checkpoints import (
    assert_same_model,
    convert_and_read,
    read_gguf,
    run_expecting_error,
    run_runnel,
    save_tensors,
)
from support.hub import run_mock_hub
from support.models import make_gguf_file, make_hf_directory, make_mmproj_file
from support.programs import require_shared_directory


def assert_converts_to(name, directory, output_path, *flags, ignored_keys=()):
    assert_same_model(convert_and_read(directory, output_path, *flags), read_gguf(make_gguf_file(name)), ignored_keys)


def read_mmproj(output_path):
    return read_gguf(output_path.with_name(f"mmproj-{output_path.name}"))


def rename_tensors(directory, pattern, replacement):
    directory.tensors = {re.sub(pattern, replacement, name): values for name, values in directory.tensors.items()}
    return directory.save()


@pytest.mark.parametrize("name", ["dense", "moe", "vl", "vl-norm", "lfm3", "lfm3-vl"])
def test_convert_matches_reference_for_text_and_vision_models(name, output_path):
    assert_converts_to(name, make_hf_directory(name), output_path)
    assert len(list(output_path.parent.iterdir())) == 1 + ("vl" in name)
    if "vl" in name:
        assert_same_model(read_mmproj(output_path), read_gguf(make_mmproj_file(name)))


def test_convert_matches_reference_for_llama(output_path):
    assert_converts_to("llama", make_hf_directory("llama"), output_path, ignored_keys=("tokenizer.ggml.pre",))
    assert read_gguf(output_path).metadata["tokenizer.ggml.pre"] == "llama-bpe"


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("drafter", lambda: make_hf_directory("dense")),
        ("drafter", lambda: make_hf_directory("vl")),
        ("drafter-reduced", lambda: make_gguf_file("moe")),
    ],
    ids=["text directory", "vision directory", "gguf"],
)
def test_convert_matches_reference_for_drafters(name, target, output_path):
    assert_converts_to(name, make_hf_directory(name), output_path, "--target-model-dir", target())


@pytest.mark.parametrize(
    "name", ["random-dense", "random-moe", "random-vl", "toy-vl", "toy-dspark", "random-lfm3", "random-lfm3-vl"]
)
def test_convert_matches_llama_cpp_converter(name, output_path):
    models = require_shared_directory() / "models"
    is_drafter = name == "toy-dspark"
    convert_and_read(
        models / name / "hf", output_path, *(["--target-model-dir", models / "toy-vl" / "hf"] if is_drafter else [])
    )
    for reference in (models / name).glob("*F16.gguf"):
        actual = read_mmproj(output_path) if reference.name.startswith("mmproj") else read_gguf(output_path)
        expected = read_gguf(reference)
        assert_same_model(actual, expected, ("tokenizer.chat_template",) if is_drafter else ())
        assert actual.types == expected.types


def test_convert_accepts_shards_and_transformers_4_keys(copy_checkpoint, output_path):
    directory = copy_checkpoint("dense")
    directory.shard(3)
    directory.edit(architectures=["LFM2ForCausalLM"], layer_types=None, full_attn_idxs=[1, 3], eos_token_id=[7, 2])
    directory.edit(rope_parameters=None, rope_theta=1000000, tie_word_embeddings=None, block_ff_dim=360)
    template = directory.path / "chat_template.jinja"
    directory.edit("tokenizer_config.json", chat_template=[{"name": "default", "template": template.read_text()}])
    directory.edit("tokenizer_config.json", eos_token={"content": "<|im_end|>"})
    template.unlink()
    model = directory.read("tokenizer.json")["model"]
    directory.edit("tokenizer.json", model=model | {"merges": [" ".join(pair) for pair in model["merges"]]})
    (directory.path / "config.json").write_text(json.dumps(directory.read()), encoding="utf-8-sig")
    assert_converts_to("dense", directory.path, output_path)


def test_convert_accepts_lfm3_saved_by_transformers(copy_checkpoint, output_path):
    directory = copy_checkpoint("lfm3-vl")
    config = directory.read()["text_config"]
    config["rope_parameters"]["full_attention"]["rope_type"] = "proportional"
    directory.edit(text_config=config)
    for published_name, transformers_name in (
        ("attn.gate_proj", "attn.g_proj"),
        ("patchifier", "patch_embed"),
        ("_layernorm", "_norm"),
    ):
        rename_tensors(directory, published_name, transformers_name)
    assert_converts_to("lfm3-vl", directory.path, output_path)
    assert_same_model(read_mmproj(output_path), read_gguf(make_mmproj_file("lfm3-vl")))


def save_as_variant(directory, variant, shard_count=1, keep_original=False):
    """Saves the weights under the names that `save_pretrained(variant=...)` gives them."""
    if shard_count == 1:
        save_tensors(directory.path / f"model.{variant}.safetensors", directory.tensors)
    else:
        shard_names = [f"model.{variant}-{i + 1:05}-of-{shard_count:05}.safetensors" for i in range(shard_count)]
        files = {name: shard_names[i % shard_count] for i, name in enumerate(directory.tensors)}
        for shard_name in shard_names:
            save_tensors(
                directory.path / shard_name,
                {name: directory.tensors[name] for name in files if files[name] == shard_name},
            )
        directory.edit(f"model.safetensors.index.{variant}.json", weight_map=files)
    if not keep_original:
        (directory.path / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("variant", "shard_count", "ignored_files"),
    [
        ("fp16", 1, ["model.fp32.safetensors", "model.ema.safetensors"]),
        ("bf16", 3, ["model.fp16.safetensors", "model.safetensors.index.fp32.json"]),
        ("merged", 2, ["adapter_model.safetensors", "optimizer.safetensors"]),
        (None, 1, ["model.bf16.safetensors", "model.safetensors.index.json", "model-00001-of-00001.safetensors"]),
    ],
)
def test_convert_and_pull_select_one_weight_variant(
    variant, shard_count, ignored_files, copy_checkpoint, tmp_path, output_path
):
    directory = copy_checkpoint("dense")
    if variant:
        save_as_variant(directory, variant, shard_count)
    for name in ignored_files:
        (directory.path / name).write_bytes(b"unwanted")
    assert_converts_to("dense", directory.path, output_path)

    with run_mock_hub() as hub:
        hub.repositories["acme/Tuned"] = {file.name: file.read_bytes() for file in directory.path.iterdir()}
        pull_result = run_runnel("pull", "acme/Tuned", env=hub.make_environment(tmp_path / "home"))
    assert_converts_to("dense", pull_result.stdout.strip(), output_path)
    assert not {download.path for download in hub.downloads} & set(ignored_files)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dense", {"architectures": ["FSDPLfm2ForCausalLM"]}),
        ("vl", {"architectures": ["FSDPLfm2VlForConditionalGeneration"]}),
        ("dense", {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}),
        ("moe", {"quantization": {"bits": 4, "group_size": 64}}),
        ("dense", {"auto_map": {"AutoModel": "modeling_lfm2.Lfm2Model"}, "is_causal": True}),
    ],
)
def test_convert_ignores_trainer_config_keys(name, changes, copy_checkpoint, output_path):
    assert_converts_to(name, copy_checkpoint(name).edit(**changes), output_path)


def test_convert_strips_trainer_wrappers_from_tensor_names(copy_checkpoint, output_path):
    directory = copy_checkpoint("dense")
    rename_tensors(directory, r"(layers\.\d+\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module._orig_mod.")
    assert_converts_to("dense", rename_tensors(directory, "^", "module."), output_path)


def test_convert_accepts_fused_experts(copy_checkpoint, output_path):
    directory = copy_checkpoint("moe")
    for experts in (f"model.layers.{layer}.feed_forward.experts" for layer in (2, 3, 4)):
        gate, down, up = (
            np.stack([directory.tensors.pop(f"{experts}.{e}.w{w}.weight") for e in range(8)]) for w in (1, 2, 3)
        )
        directory.tensors |= {
            f"{experts}.gate_up_proj": np.concatenate([gate, up], axis=1),
            f"{experts}.down_proj": down,
        }
    directory.edit(num_experts=None, num_local_experts=8)
    assert_converts_to("moe", directory.save(), output_path)


def test_convert_accepts_transformers_5_vision_tensor_names(copy_checkpoint, output_path):
    assert_converts_to("vl", rename_tensors(copy_checkpoint("vl"), r"vision_model\.", ""), output_path)
    assert_same_model(read_mmproj(output_path), read_gguf(make_mmproj_file("vl")))


def test_convert_writes_image_preprocessing_keys(copy_checkpoint, output_path):
    directory = copy_checkpoint("vl")
    directory.edit("processor_config.json", image_processor={"resample": 3, "min_tiles": 1, "min_image_tokens": 32})
    convert_and_read(directory.path, output_path)
    keys = {key.removeprefix("clip.vision."): value for key, value in read_mmproj(output_path).metadata.items()}
    assert (keys["image_resize_algo"], keys["preproc_min_tiles"], keys["preproc_max_tiles"]) == ("bicubic", 1, 10)
    assert (keys["image_min_pixels"], keys["image_max_pixels"], keys["preproc_use_thumbnail"]) == (32768, 262144, True)


def test_convert_accepts_legacy_vision_checkpoints(copy_checkpoint, output_path):
    directory = copy_checkpoint("vl-norm")
    directory.edit("preprocessor_config.json", image_processor_type="Siglip2ImageProcessor", resample=2)
    directory.edit("processor_config.json", image_processor=None, use_thumbnail=False, do_image_splitting=False)
    convert_and_read(directory.edit(model_type="lfm2-vl", vision_feature_layer=-2), output_path)
    mmproj = read_mmproj(output_path)
    keys = [f"clip.vision.{key}" for key in ("image_resize_algo", "preproc_use_thumbnail", "preproc_max_tiles")]
    assert [mmproj.metadata[key] for key in keys] == ["bicubic", False, 1]
    assert (mmproj.metadata["clip.vision.block_count"], len(mmproj.values)) == (1, 16 + 11)


def test_convert_accepts_speculators_config_format(copy_checkpoint, output_path):
    directory = copy_checkpoint("drafter")
    config = directory.read()
    nested = {
        key: config.pop(key) for key in ("hidden_size", "num_hidden_layers", "vocab_size", "head_dim", "rope_theta")
    }
    directory.edit(
        **dict.fromkeys(nested), transformer_layer_config=config | nested, architectures=["DSparkSpeculator"]
    )
    directory.edit(
        dflash_config=None, aux_hidden_state_layer_ids=[1, 2, 4], mask_token_id=config["dflash_config"]["mask_token_id"]
    )
    assert_converts_to(
        "drafter", rename_tensors(directory, "^", "model."), output_path, "--target-model-dir", make_gguf_file("dense")
    )
    assert read_gguf(output_path).metadata["dflash.sample_from_anchor"] is False


def test_convert_writes_sampling_and_tokenizer_keys(copy_checkpoint, output_path):
    directory = copy_checkpoint("dense")
    directory.edit("generation_config.json", temperature=0.25, top_k=50, repetition_penalty=1.5, eos_token_id=[7, 2])
    directory.edit("tokenizer_config.json", eos_token=None)
    directory.edit("tokenizer.json", model=directory.read("tokenizer.json")["model"] | {"ignore_merges": True})
    keys = convert_and_read(directory.edit(eos_token_id=7), output_path).metadata
    assert [keys[f"general.sampling.{key}"] for key in ("temp", "top_k", "penalty_repeat")] == [0.25, 50, 1.5]
    assert [keys[f"tokenizer.ggml.{key}"] for key in ("eos_token_id", "eot_token_id", "ignore_merges")] == [7, 2, True]


def test_convert_downloads_safetensors_when_repository_also_has_gguf(tmp_path, output_path):
    with run_mock_hub() as hub:
        files = {file.name: file.read_bytes() for file in make_hf_directory("dense").iterdir()}
        hub.repositories["acme/Tuned"] = files | {"Tuned-Q4_K_M.gguf": b"unwanted"}
        result = run_runnel("convert", "acme/Tuned", "-o", output_path, env=hub.make_environment(tmp_path / "home"))
    assert result.stdout == f"{output_path}\n", result.stderr
    assert_same_model(read_gguf(output_path), read_gguf(make_gguf_file("dense")))
    assert read_gguf(output_path).metadata["general.name"] == "Tuned"


UP_PROJECTION = "model.layers.1.feed_forward.w3.weight"


def make_tensor_replacer(name, transform):
    def mutate(directory):
        directory.tensors[name] = transform(directory.tensors.get(name))
        directory.save()

    return mutate


def make_element_setter(value):
    def transform(values):
        values[200, 5] = value
        return values

    return transform


def make_file_rewriter(file, transform):
    return lambda directory: (directory.path / file).write_bytes(transform((directory.path / file).read_bytes()))


def make_json_editor(file="config.json", **changes):
    return lambda directory: directory.edit(file, **changes)


def make_file_remover(file):
    return lambda directory: (directory.path / file).unlink()


FAULTS = [
    ("dense", make_file_remover("config.json"), "no config.json"),
    ("dense", make_file_remover("tokenizer.json"), "no tokenizer.json"),
    ("dense", make_file_remover("model.safetensors"), "no model.safetensors"),
    (
        "dense",
        lambda f: (f.shard(3), make_file_remover("model-00002-of-00003.safetensors")(f)),
        "00002-of-00003.safetensors is missing",
    ),
    ("dense", make_file_rewriter("model.safetensors", lambda data: data[:-1]), "truncated"),
    (
        "dense",
        make_file_rewriter("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1"),
        "Git LFS pointer",
    ),
    ("dense", make_file_rewriter("tokenizer.json", lambda data: data[:5000]), "tokenizer.json is not valid JSON"),
    ("dense", make_file_rewriter("config.json", lambda _: b"[" * 129), "nested deeper than 128"),
    ("dense", make_file_rewriter("config.json", lambda _: b"[" + b"0," * 5_000_000), "more than 4194304 JSON values"),
    ("dense", make_json_editor(hidden_size="wide"), 'hidden_size is "wide", but it must be an integer'),
    ("dense", make_json_editor(num_attention_heads=0), "num_attention_heads is 0"),
    ("dense", make_json_editor(num_hidden_layers=2**31 - 1), "num_hidden_layers is 2147483647"),
    ("dense", make_json_editor(layer_types=["conv"] * 4 + ["sliding_attention"]), "sliding_attention"),
    ("dense", make_json_editor(architectures=["Qwen3ForCausalLM"]), "Qwen3ForCausalLM"),
    (
        "dense",
        lambda f: [save_as_variant(f, name, keep_original=name == "ema") for name in ("ema", "last")],
        "several sets",
    ),
    ("dense", lambda f: save_tensors(f.path / "model.safetensors", f.tensors, "mlx"), "MLX"),
    ("dense", make_tensor_replacer(UP_PROJECTION, lambda values: values.astype(np.uint8)), "FP8 weights"),
    ("dense", make_json_editor(conv_bias=True), "conv_bias"),
    ("dense", make_json_editor(tie_word_embeddings=False), "lm_head.weight is missing"),
    ("llama", make_json_editor(rope_scaling={"rope_type": "llama3"}), "RoPE scaling"),
    ("llama", make_json_editor("tokenizer.json", pre_tokenizer={"type": "Metaspace"}), "Metaspace"),
    ("dense", make_json_editor("tokenizer.json", normalizer={"type": "NFC"}), "NFC"),
    ("dense", make_json_editor("tokenizer.json", added_tokens=[{"id": 99999, "content": "<new>"}]), "without resizing"),
    ("dense", lambda f: (f.tensors.pop(UP_PROJECTION), f.save()), "blk.1.ffn_up.weight is missing"),
    ("dense", make_tensor_replacer(UP_PROJECTION, lambda values: values[1:]), "blk.1.ffn_up.weight has shape"),
    (
        "dense",
        make_tensor_replacer("score.weight", lambda _: np.ones((2, 192), np.float32)),
        "unexpected tensor score.weight",
    ),
    (
        "dense",
        make_tensor_replacer(UP_PROJECTION, make_element_setter(np.nan)),
        "blk.1.ffn_up.weight contains NaN at row 200, column 5",
    ),
    ("dense", make_tensor_replacer(UP_PROJECTION, make_element_setter(-np.inf)), "contains an infinite value"),
    ("dense", make_tensor_replacer(UP_PROJECTION, make_element_setter(1e6)), "too large for F16"),
    (
        "vl",
        make_tensor_replacer("model.multi_modal_projector.linear_1.weight", lambda values: values * np.nan),
        "mm.1.weight contains NaN",
    ),
    (
        "moe",
        lambda f: (f.tensors.pop("model.layers.3.feed_forward.experts.5.w2.weight"), f.save()),
        "experts.5.w2.weight is missing",
    ),
    ("moe", make_json_editor(num_experts=6), "6 experts"),
    ("drafter", make_json_editor(), "--target-model-dir"),
]


@pytest.mark.parametrize(
    ("name", "mutate", "expected_error"), FAULTS, ids=[expected_error for _, _, expected_error in FAULTS]
)
def test_convert_reports_invalid_checkpoint_and_writes_nothing(
    name, mutate, expected_error, copy_checkpoint, output_path
):
    directory = copy_checkpoint(name)
    mutate(directory)
    assert expected_error in run_expecting_error("convert", directory.path, "-o", output_path).replace(
        str(directory.path), ""
    )
    assert not list(output_path.parent.iterdir())


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"num_target_layers": 30}, "a model of 30 layers"),
        ({"target_layer_ids": [0, 1, 9]}, "layer 10"),
        ({"mask_token_id": 125000}, "mask token 125000"),
    ],
)
def test_convert_rejects_drafter_that_mismatches_target(changes, expected_error, copy_checkpoint, output_path):
    directory = copy_checkpoint("drafter")
    directory.edit(dflash_config=directory.read()["dflash_config"] | changes)
    assert expected_error in run_expecting_error(
        "convert", directory.path, "-o", output_path, "--target-model-dir", make_gguf_file("dense")
    )
