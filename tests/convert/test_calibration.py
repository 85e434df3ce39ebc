"""--calibration on complete models: accuracy, input formats and errors."""

import json
import os
import re
import signal
import subprocess
from collections import defaultdict

import numpy as np
import pytest
import torch

from support.checkpoints import convert_and_read, read_gguf, rewrite_gguf, run_expecting_error, run_runnel
from support.gptq import compute_activation_order, compute_damped_hessian, make_quantizer, quantize_gptq
from support.models import make_gguf_file, make_hf_directory, make_mmproj_file
from support.models_gguf import to_gguf_name
from support.models_retrieval import make_retrieval_gguf
from support.models_tokenizer import BOS, get_tokenizer_and_template
from support.parity import load_reference_model, load_transformers_model, require_lfm3_reference
from support.programs import find_program

SENTENCE = "the river stone under an old bridge ran cold and clear while a fox came down to drink at dawn"
WORDS = SENTENCE.split()


def make_random_text(word_count, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, word_count))


@pytest.fixture(scope="module")
def text_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "récit.txt"
    path.write_text(make_random_text(1200))
    return path


def quantize_calibrated(source, output_path, text_path, *flags, quant_type="Q4_0"):
    """Returns the parsed output file and the log."""
    result = run_runnel("quantize", source, output_path, quant_type, "--force", "--calibration", text_path, *flags)
    assert (result.returncode, result.stdout) == (0, f"{output_path}\n"), result.stderr
    return read_gguf(output_path), result.stderr


def quantize_uncalibrated(source, output_path, quant_type="Q4_0"):
    run_runnel("quantize", source, output_path, quant_type, "--force", check=True)
    return read_gguf(output_path)


def capture_reference_inputs(model, text):
    """Returns the input rows of each matrix by GGUF name, computed by transformers in 512-token sequences."""
    text_tokenizer = get_tokenizer_and_template(model.config.model_type)[0]
    tokens = text_tokenizer.encode(text, add_special_tokens=False).ids
    inputs = defaultdict(list)
    modules = {to_gguf_name(f"{name}.weight"): m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    hooks = [
        module.register_forward_pre_hook(lambda _, x, name=name: inputs[name].append(x[0][0].numpy()))
        for name, module in modules.items()
    ]
    for start in range(0, len(tokens), 511):
        model(torch.tensor([[text_tokenizer.token_to_id(BOS), *tokens[start : start + 511]]]))
    for hook in hooks:
        hook.remove()
    if model.config.tie_word_embeddings:
        inputs["token_embd.weight"] = inputs.pop("output.weight")
    return {name: np.concatenate(rows).astype(float) for name, rows in inputs.items()}


def compute_gptq_reference(weights, quantized_file, tensor_name, inputs):
    """Runs reference GPTQ with the scales that `quantized_file` stores for `tensor_name`."""
    blocks = np.frombuffer(quantized_file.raw_bytes[tensor_name], np.uint8).reshape(len(weights), -1)
    round_to_grid, _ = make_quantizer(quantized_file.types[tensor_name], blocks)
    return quantize_gptq(weights, compute_damped_hessian(inputs), compute_activation_order(inputs, 32), round_to_grid)


@pytest.mark.parametrize("name", ["dense", "lfm3", "llama"])
def test_calibration_reduces_error_of_every_matrix_on_held_out_text(name, text_path, output_path):
    model, source = load_reference_model(name), read_gguf(make_gguf_file(name))
    uncalibrated, (calibrated, _) = (
        quantize_uncalibrated(make_gguf_file(name), output_path),
        quantize_calibrated(make_gguf_file(name), output_path, text_path),
    )
    assert (calibrated.metadata, calibrated.types) == (uncalibrated.metadata, uncalibrated.types)

    calibration_inputs, held_out_inputs = (
        capture_reference_inputs(model, text) for text in (text_path.read_text(), make_random_text(180, seed=1))
    )
    actual_errors, reference_errors = {}, {}  # errors relative to uncalibrated quantization
    for tensor, x in held_out_inputs.items():
        weights = source.values[tensor]
        candidates = (
            calibrated.values[tensor],
            compute_gptq_reference(weights, uncalibrated, tensor, calibration_inputs[tensor]),
            uncalibrated.values[tensor],
        )
        errors = np.array([np.linalg.norm((candidate - weights) @ x.T) for candidate in candidates])
        actual_errors[tensor], reference_errors[tensor], _ = errors / errors[2]
    # Inputs of a random model's later layers are nearly uncorrelated, so even reference GPTQ gains little.
    assert [
        tensor for tensor in actual_errors if actual_errors[tensor] >= np.clip(reference_errors[tensor], 0.92, 1)
    ] == [], (actual_errors, reference_errors)
    assert sum(actual_errors.values()) < sum(reference_errors.values())
    if name != "lfm3":  # reference GPTQ also misses these bounds on lfm3
        assert max(actual_errors.values()) < 0.92 and np.mean(list(actual_errors.values())) < 0.7, actual_errors
    changed = {tensor for tensor in source.raw_bytes if calibrated.raw_bytes[tensor] != uncalibrated.raw_bytes[tensor]}
    assert changed == held_out_inputs.keys()


def test_calibration_uses_outputs_of_preceding_quantized_layers(text_path, output_path, tmp_path):
    """The output is the same if the source's first layer is already quantized and is therefore copied."""
    expected, _ = quantize_calibrated(make_gguf_file("dense"), output_path, text_path)
    first_layer = {
        name: (np.frombuffer(expected.raw_bytes[name], np.uint8).reshape(len(expected.values[name]), -1), quant_type)
        for name, quant_type in expected.types.items()
        if name.startswith("blk.0.") and quant_type == "Q4_0"
    }
    actual, _ = quantize_calibrated(
        rewrite_gguf(make_gguf_file("dense"), tmp_path / "mixed.gguf", tensors=first_layer), output_path, text_path
    )
    assert first_layer and actual.raw_bytes == expected.raw_bytes


@pytest.mark.parametrize(("name", "quant_type"), [("moe", "Q4_0"), ("lfm3", "Q5_K_M"), ("dense", "Q4_K_M")])
def test_calibration_reduces_kl_divergence_and_is_invariant_to_thread_count(
    name, quant_type, text_path, output_path, tmp_path
):
    (tmp_path / "unseen").write_text(make_random_text(600, seed=1))

    def measure_divergence():
        flags = ("-m", output_path, "--reference", make_gguf_file(name), "-f", tmp_path / "unseen", "-c", 128, "--json")
        return json.loads(run_runnel("perplexity", *flags, check=True).stdout)["mean_kl"]

    uncalibrated, uncalibrated_divergence = (
        quantize_uncalibrated(make_gguf_file(name), output_path, quant_type),
        measure_divergence(),
    )
    calibrated, _ = quantize_calibrated(make_gguf_file(name), output_path, text_path, "-t", 1, quant_type=quant_type)
    assert calibrated.types == uncalibrated.types
    assert measure_divergence() < 0.5 * uncalibrated_divergence
    assert (
        quantize_calibrated(make_gguf_file(name), output_path, text_path, "-t", 3, quant_type=quant_type)[0].raw_bytes
        == calibrated.raw_bytes
    )


def test_calibration_skips_and_counts_experts_with_few_tokens(text_path, output_path):
    uncalibrated = quantize_uncalibrated(make_gguf_file("moe"), output_path)
    calibrated, log = quantize_calibrated(make_gguf_file("moe"), output_path, text_path, "--calibration-tokens", 1024)
    is_unchanged = defaultdict(list)
    for name in (name for name in uncalibrated.values if "_exps" in name):
        is_unchanged[name.split(".")[2]] += list((uncalibrated.values[name] == calibrated.values[name]).all((1, 2)))
    assert is_unchanged["ffn_up_exps"] == is_unchanged["ffn_gate_exps"] == is_unchanged["ffn_down_exps"]
    skipped_count, expert_count = sum(is_unchanged["ffn_up_exps"]), len(is_unchanged["ffn_up_exps"])
    assert (
        0 < skipped_count < expert_count
        and f"{skipped_count} of {expert_count} experts saw fewer than 256 tokens" in log
    )


def test_calibration_fits_each_expert_to_its_routed_rows(text_path, output_path):
    model, _ = load_transformers_model(make_hf_directory("moe"))
    text_tokenizer = get_tokenizer_and_template("lfm2_moe")[0]
    tokens = [
        text_tokenizer.token_to_id(BOS),
        *text_tokenizer.encode(text_path.read_text(), add_special_tokens=False).ids,
    ][:512]
    name, experts = next((name, m) for name, m in model.named_modules() if name.endswith(".experts"))
    hook_inputs = []
    experts.register_forward_pre_hook(lambda _, arguments: hook_inputs.extend(a.numpy() for a in arguments[:2]))
    model(torch.tensor([tokens]))
    rows, selected_experts = hook_inputs
    tensor = to_gguf_name(f"{name}.0.w3.weight")
    errors = (
        quantize_calibrated(make_gguf_file("moe"), output_path, text_path)[0].values[tensor]
        - read_gguf(make_gguf_file("moe")).values[tensor]
    )
    losses = np.linalg.norm(errors @ rows.T, axis=1) / np.linalg.norm(errors, axis=(1, 2))[:, None]  # [expert][row]
    top_experts = np.argsort(np.bincount(selected_experts.ravel()))[-3:]
    for expert in top_experts:
        is_routed = (selected_experts == expert).any(1)
        assert losses[expert, is_routed].mean() < losses[expert, ~is_routed].mean()


def test_calibration_of_directory_matches_gguf_and_skips_vision_tower(text_path, output_path, tmp_path):
    mmproj_path = output_path.with_name(f"mmproj-{output_path.name}")
    convert_and_read(make_hf_directory("vl"), tmp_path / "bf16.gguf", "--type", "BF16")
    convert_and_read(make_hf_directory("vl"), output_path, "--type", "Q4_0")
    uncalibrated_mmproj = mmproj_path.read_bytes()
    direct = convert_and_read(make_hf_directory("vl"), output_path, "--type", "Q4_0", "--calibration", text_path)
    assert mmproj_path.read_bytes() == uncalibrated_mmproj
    assert direct.raw_bytes == quantize_calibrated(tmp_path / "bf16.gguf", output_path, text_path)[0].raw_bytes


def test_calibration_applies_to_embedding_model_layers(text_path, output_path):
    source = make_retrieval_gguf("embedding")
    uncalibrated, (calibrated, _) = (
        quantize_uncalibrated(source, output_path),
        quantize_calibrated(source, output_path, text_path),
    )
    changed = {name for name in uncalibrated.raw_bytes if uncalibrated.raw_bytes[name] != calibrated.raw_bytes[name]}
    assert changed == {
        name for name, quant_type in uncalibrated.types.items() if quant_type == "Q4_0" and name.startswith("blk.")
    }


CHATS = [
    [
        {"role": "system", "content": make_random_text(5, seed)},
        {"role": "user", "content": make_random_text(30, seed + 10)},
        {"role": "assistant", "content": make_random_text(60, seed + 20)},
    ]
    for seed in range(4)
]


def write_jsonl(path, values):
    path.write_text("".join(f"{json.dumps(value)}\n\n" for value in values))
    return path


@pytest.mark.parametrize("name", ["dense", "lfm3"])
def test_calibration_applies_chat_template_to_every_chat_layout(name, output_path, tmp_path):
    import transformers

    if name == "lfm3":
        require_lfm3_reference()
    reference = transformers.AutoTokenizer.from_pretrained(make_hf_directory(name))
    token_count = sum(len(reference.apply_chat_template(chat, return_dict=False)) for chat in CHATS)
    layouts = [[{"messages": chat} for chat in CHATS], CHATS, [message for chat in CHATS for message in chat]]
    results = [
        quantize_calibrated(make_gguf_file(name), output_path, write_jsonl(tmp_path / "chats", lines))
        for lines in layouts
    ]
    for file, log in results:
        assert (
            f"calibrating on {token_count} of the {token_count} tokens" in log
            and "warning: calibration is less effective" in log
        )
        assert file.raw_bytes == results[0][0].raw_bytes


def test_calibration_accepts_jsonl_and_utf16_text(text_path, output_path, tmp_path):
    expected = quantize_calibrated(make_gguf_file("dense"), output_path, text_path)[0].raw_bytes
    (tmp_path / "wide").write_text(text_path.read_text(), "utf-16")
    for path in (write_jsonl(tmp_path / "texts", [{"text": text_path.read_text()}]), tmp_path / "wide"):
        assert quantize_calibrated(make_gguf_file("dense"), output_path, path)[0].raw_bytes == expected


def test_calibration_samples_entire_file_when_tokens_are_limited(output_path, tmp_path):
    texts = [{"text": " ".join(np.random.default_rng(seed).permutation(WORDS))} for seed in range(64)]
    _, log = quantize_calibrated(make_gguf_file("dense"), output_path, write_jsonl(tmp_path / "all", texts))
    token_count = int(re.search(r"of the (\d+) tokens", log)[1])
    actual, log = quantize_calibrated(
        make_gguf_file("dense"), output_path, tmp_path / "all", "--calibration-tokens", token_count // 4
    )
    assert f"calibrating on {token_count // 4} of the {token_count} tokens" in log
    head = write_jsonl(tmp_path / "head", texts[:16])
    assert actual.raw_bytes != quantize_calibrated(make_gguf_file("dense"), output_path, head)[0].raw_bytes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty", b"", "has 0 tokens; calibration needs at least 256"),
        ("blank", b" \n" * 999, "has 0 tokens"),
        ("short", b"the river", "calibration needs at least 256"),
        ("binary", b"ok\n\xff\xfd" * 999, "line 2"),
        ("broken", b'{"text": "a"}\n\n{"text": ', "broken, line 3"),
        ("a.jsonl", b"plain words", "a.jsonl, line 1"),
        ("other", b'{"prompt": "a"}', "line 1: expected an object with a messages"),
        ("role", b'{"messages": [{"role": "judge"}]}', "line 1: messages[0].role must be"),
        ("turns", b'\n{"role": "judge"}\n{"role": "system"}', "starts at line 2: messages[0].role must be"),
        ("a.json", json.dumps(CHATS, indent=2).encode(), "a.json is one multi-line JSON value"),
        ("list.jsonl", b'[\n{"text": "a"}\n]', "list.jsonl is one multi-line JSON value"),
    ],
)
def test_calibration_rejects_invalid_text_and_writes_nothing(name, content, message, output_path, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert message in run_expecting_error(
        "quantize", make_gguf_file("dense"), output_path, "Q4_0", "--calibration", tmp_path / name
    )
    assert os.listdir(output_path.parent) == []


def test_calibration_rejects_unsupported_models_and_flags(text_path, output_path, tmp_path):
    def get_quantize_error(source, quant_type="Q4_0", *flags, target=output_path):
        return run_expecting_error("quantize", source, target, quant_type, "--calibration", text_path, *flags)

    dense = make_gguf_file("dense")
    assert "for quantized types" in get_quantize_error(dense, "F16")
    assert "for text models" in get_quantize_error(make_gguf_file("drafter"))
    assert "for text models" in get_quantize_error(make_mmproj_file("vl"))
    assert "not both" in get_quantize_error(dense, "Q4_0", "--imatrix", text_path)
    assert "is an input" in get_quantize_error(dense, "Q4_0", "--force", target=text_path)
    overflowing_tensors = {"blk.1.ffn_norm.weight": np.full(192, 1e25, np.float32)}
    assert "blk.1.ffn_up.weight overflow" in get_quantize_error(
        rewrite_gguf(dense, tmp_path / "huge.gguf", tensors=overflowing_tensors)
    )
    assert os.listdir(output_path.parent) == []


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_calibration_logs_remaining_time_and_leaves_no_file_when_interrupted(signal_number, output_path, tmp_path):
    (tmp_path / "long").write_text(make_random_text(200_000))
    flags = ("--calibration", tmp_path / "long", "--calibration-tokens", 1 << 19, "-t", 1)
    command = [
        str(argument)
        for argument in (find_program("runnel"), "quantize", make_gguf_file("dense"), output_path, "Q4_0", *flags)
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(re.search(r"\d+% \[.*\], [\d:]+ left  calibrating", line) for line in process.stderr)
        process.send_signal(signal_number)
        assert process.wait(60) == (130 if signal_number == signal.SIGINT else -signal_number)
    assert os.listdir(output_path.parent) == []
