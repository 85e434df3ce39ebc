"""LoRA adapters created and saved by PEFT, against PEFT's logits."""

import copy

import gguf
import pytest

from support.models import make_gguf_file, make_hf_directory
from support.models_gguf import write_adapter_gguf
from support.models_random import RANDOM_MODELS
from support.parity import F16_TOLERANCE, compute_row_errors, load_reference_model, make_random_tokens, run_driver

TOKENS = make_random_tokens(110, seed=5)  # more than one block of rows
CONV_MODULE_PATTERN = r".*conv\.(in|out)_proj"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def make_peft_model(base, **adapters):
    """Returns a copy of `base` with one active random adapter per entry of `adapters` (name: LoraConfig fields)."""
    import peft
    import torch

    torch.manual_seed(0)
    model = None
    for name, settings in adapters.items():
        config = peft.LoraConfig(**{"r": 6, "lora_alpha": 9, "target_modules": "all-linear"} | settings)
        if model is None:
            model = peft.get_peft_model(copy.deepcopy(base), config, name)
        else:
            model.add_adapter(name, config)
    model.base_model.set_adapter(list(adapters))
    for name, weights in model.named_parameters():
        if "lora_B" in name or "lora_embedding" in name:
            weights.data.normal_(0, 0.05)
    return model.eval().requires_grad_(False)


def compute_peft_logits(model):
    import torch

    return model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()


def compute_runnel_logits(model, *adapters_and_scales):
    values = run_driver("rows", model, 0, len(TOKENS), "alone", *adapters_and_scales, stdin=TOKENS)
    return values[2:-3].reshape(len(TOKENS), -1)[:, 1:]


def assert_matches_peft(actual, model, name):
    expected = compute_peft_logits(model)
    assert compute_row_errors(compute_peft_logits(load_reference_model(name)), expected).mean() > 20 * F16_TOLERANCE
    assert compute_row_errors(actual, expected).max() < F16_TOLERANCE


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dense", {}),
        ("lfm3", {"r": 16}),
        ("llama", {}),
        ("moe", {"target_modules": r".*_proj"}),
        ("vl", {"target_modules": r".*language_model.*(_proj|w\d)"}),
        ("dense", {"target_modules": CONV_MODULE_PATTERN, "r": 40, "lora_alpha": 40}),
        ("dense", {"target_modules": ["embed_tokens"], "lora_alpha": 40}),
        ("dense", {"target_modules": ["lm_head"]}),
        ("lfm3", {"target_modules": ["embed_tokens", "lm_head", "w2"]}),
    ],
)
def test_adapter_directory_and_gguf_match_peft(name, settings, tmp_path):
    from safetensors.numpy import load_file

    model = make_peft_model(load_reference_model(name), default=settings)
    model.save_pretrained(tmp_path)
    assert_matches_peft(compute_runnel_logits(make_hf_directory(name), tmp_path, 1), model, name)
    factors, file = load_file(tmp_path / "adapter_model.safetensors"), tmp_path / "adapter.gguf"
    write_adapter_gguf(RANDOM_MODELS[name]().config, factors, model.peft_config["default"].lora_alpha, file)
    assert_matches_peft(compute_runnel_logits(make_gguf_file(name), file, 1), model, name)


@pytest.mark.parametrize("use_rslora", [False, True])
def test_adapter_rank_and_alpha_patterns_match_peft(use_rslora, tmp_path):
    patterns = {"rank_pattern": {"w1": 3, "0.conv.in_proj": 1}, "alpha_pattern": {"w1": 2, "conv.out_proj": 14}}
    model = make_peft_model(
        load_reference_model("dense"), default=patterns | {"use_rslora": use_rslora, "lora_alpha": 5}
    )
    model.save_pretrained(tmp_path)
    assert_matches_peft(compute_runnel_logits(make_gguf_file("dense"), tmp_path, 1), model, "dense")


def test_adapter_uses_first_matching_pattern(tmp_path):
    patterns = {"alpha_pattern": {"in_proj": 12, "layers.0.conv.in_proj": 1}, "target_modules": CONV_MODULE_PATTERN}
    model = make_peft_model(load_reference_model("dense"), default=patterns)
    model.save_pretrained(tmp_path)
    assert_matches_peft(compute_runnel_logits(make_gguf_file("dense"), tmp_path, 1), model, "dense")


def test_scaled_adapters_are_additive(tmp_path):
    from peft.tuners.lora import LoraLayer

    model = make_peft_model(
        load_reference_model("dense"), first={}, second={"target_modules": CONV_MODULE_PATTERN, "r": 2}
    )
    model.save_pretrained(tmp_path)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.set_scale("first", 0.5)
            layer.set_scale("second", -1.25)
    assert_matches_peft(
        compute_runnel_logits(make_gguf_file("dense"), tmp_path / "first", 0.5, tmp_path / "second", -1.25),
        model,
        "dense",
    )


@pytest.mark.parametrize("matrix_type", ["Q8_0", "Q4_0"])
def test_adapter_matches_peft_on_quantized_weights(matrix_type, tmp_path):
    """The bound is the same as without adapters: twice the error of rounding the weights to Q8_0."""
    import torch

    def make_quantized_peft_model(quant_type):
        base = copy.deepcopy(load_reference_model("dense"))
        for weights in base.parameters():
            if quant_type and weights.ndim == 2:
                weights.copy_(torch.tensor(gguf.dequantize(gguf.quantize(weights.numpy(), quant_type), quant_type)))
        return make_peft_model(base, default={})

    types = gguf.GGMLQuantizationType
    q8_error = compute_row_errors(
        compute_peft_logits(make_quantized_peft_model(types.Q8_0)), compute_peft_logits(make_quantized_peft_model(None))
    ).mean()
    model = make_quantized_peft_model(types[matrix_type])
    model.save_pretrained(tmp_path)
    file, expected = make_gguf_file("dense", matrix_type), compute_peft_logits(model)
    assert compute_row_errors(compute_runnel_logits(file, tmp_path, 1), expected).mean() < 2 * q8_error
    assert compute_row_errors(compute_runnel_logits(file), expected).mean() > 4 * q8_error


def test_adapter_loader_rejects_dora(tmp_path):
    make_peft_model(load_reference_model("dense"), default={"use_dora": True}).save_pretrained(tmp_path)
    with pytest.raises(AssertionError, match=r"lora_magnitude_vector\S* is a DoRA magnitude vector"):
        compute_runnel_logits(make_gguf_file("dense"), tmp_path, 1)
