"""Tests the exit status and report of `make test-published`, using small models under the published names."""

import functools
import os
import re
import subprocess
import sys
from unittest import mock

import gguf
import pytest

from published.cases import CAPITAL, DRAFT_CASES, IMAGE, WEATHER
from published.catalog import CATALOG
from published.run import main
from support.checkpoints import HfCheckpoint
from support.hub import run_mock_hub
from support.models import make_hf_directory
from support.models_gguf import write_mmproj_gguf, write_text_gguf
from support.models_random import RANDOM_MODELS, Model
from support.models_tokenizer import EOS, get_tokenizer
from support.parity import require_lfm3_reference
from support.programs import ROOT

SMOL, SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct", "LiquidAI/LFM2.5-350M"
VISION, LARGE = "LiquidAI/LFM2.5-VL-450M", "LiquidAI/LFM2.5-1.2B-Instruct"
LFM3, LFM3_VISION = "LiquidAI/LFM3-1.7B", "LiquidAI/LFM3-VL-2B"
XML_CALL = "<tool_call>\n<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>"
PYTHONIC_CALL = '<|tool_call_start|>[get_weather(city="Paris")]<|tool_call_end|>'
DRAFT_TEXT = "The quick brown fox jumps over the lazy dog"  # No token repeats, so each token determines the next.


def encode_with_eos(output):
    return get_tokenizer().encode(output + EOS, add_special_tokens=False).ids


def fit_model(name, examples):
    """Fits a random model's LM head to the (case, output) pairs in `examples`. Logits still depend on every tensor."""
    import torch

    from published.reference import Reference, append_output_tokens

    reference = Reference(make_hf_directory(name))
    causal_lm = reference.load_model()
    hidden_states, tokens = [], []
    for case, output in examples:
        ids = reference.tokenizer.encode(output + EOS, add_special_tokens=False)
        inputs = append_output_tokens(reference.render_prompt(case), ids)
        hidden_states.append(causal_lm.model(**inputs).last_hidden_state[0, -len(ids) :])
        tokens += ids
    head = causal_lm.lm_head.weight
    target_logits = 14 * torch.nn.functional.one_hot(torch.tensor(tokens), len(head)).float()
    fitted = head + (torch.linalg.pinv(torch.cat(hidden_states)) @ target_logits).T
    model = RANDOM_MODELS[name]()
    model.tensors["lm_head.weight"] = fitted.half().float().numpy()
    for config in (model.config, model.config.get("text_config", {})):
        config["tie_word_embeddings"] = False
    return model


def make_scripted_drafter(output):
    """Returns a drafter whose Markov head dominates the logits and predicts `output`."""
    model, ids = RANDOM_MODELS["drafter"](), encode_with_eos(output)
    markov_w1, markov_w2 = (model.tensors[f"markov_head.markov_w{n}.weight"] for n in (1, 2))
    markov_w1[:], markov_w2[:] = 0, 0
    markov_w1[ids[:-1], range(len(ids) - 1)] = 1
    markov_w2[ids[1:], range(len(ids) - 1)] = 32
    return model


def scale_tensor(model, tensor, factor):
    return Model(model.config, model.tensors | {tensor: model.tensors[tensor] * factor}, model.image_processor)


@pytest.fixture(scope="module")
def models():
    require_lfm3_reference()
    return {
        "lfm3": fit_model("lfm3", [(WEATHER, "Ask.</think>" + XML_CALL)]),
        "lfm3-vl": fit_model("lfm3-vl", [(IMAGE, "Look.</think>A blue circle.")]),
        "llama": fit_model("llama", [(CAPITAL, "It's Paris.")]),
        "dense": fit_model("dense", [(WEATHER, PYTHONIC_CALL), *((case, DRAFT_TEXT) for case in DRAFT_CASES)]),
        "vl": fit_model("vl", [(IMAGE, "A blue circle.")]),
        "drafter": make_scripted_drafter(DRAFT_TEXT),
    }


@pytest.fixture(scope="module")
def file_builder(tmp_path_factory):
    """Builders that return a repository's files as {name: bytes}."""

    class FileBuilder:
        @staticmethod
        def make_hf_files(name, model):
            checkpoint = HfCheckpoint(name, tmp_path_factory.mktemp("checkpoint") / name)
            checkpoint.tensors = model.tensors
            checkpoint.edit("config.json", **model.config)
            return {path.name: path.read_bytes() for path in checkpoint.save().iterdir()}

        @staticmethod
        def make_gguf_files(repository, model, *types):
            directory, name = tmp_path_factory.mktemp("gguf"), repository.split("/")[1]
            for matrix_type in types:
                write_text_gguf(model, name, matrix_type, directory / f"{name}-{matrix_type}.gguf")
                if model.image_processor:
                    write_mmproj_gguf(
                        model, matrix_type, directory / f"mmproj-{name.replace('450M', '450m')}-{matrix_type}.gguf"
                    )
            return {path.name: path.read_bytes() for path in directory.iterdir()}

    return FileBuilder


@pytest.fixture(scope="module")
def repositories(models, file_builder):
    return {
        SMOL: file_builder.make_hf_files("llama", models["llama"]),
        SMALL: file_builder.make_hf_files("dense", models["dense"]),
        f"{SMALL}-GGUF": file_builder.make_gguf_files(SMALL, models["dense"], "F16", "Q8_0"),
        VISION: file_builder.make_hf_files("vl", models["vl"]),
        f"{VISION}-GGUF": file_builder.make_gguf_files(VISION, models["vl"], "F16"),
        LFM3: file_builder.make_hf_files("lfm3", models["lfm3"]),
        f"{LFM3}-GGUF": file_builder.make_gguf_files(LFM3, models["lfm3"], "Q8_0"),
        LFM3_VISION: file_builder.make_hf_files("lfm3-vl", models["lfm3-vl"]),
        f"{LFM3_VISION}-GGUF": file_builder.make_gguf_files(LFM3_VISION, models["lfm3-vl"], "F16"),
        LARGE: file_builder.make_hf_files("dense", models["dense"]),
        f"{LARGE}-GGUF": file_builder.make_gguf_files(LARGE, models["dense"], "Q8_0"),
        f"{LARGE}-DSpark": file_builder.make_hf_files("drafter", models["drafter"]),
        f"{LARGE}-DSpark-GGUF": file_builder.make_gguf_files(f"{LARGE}-DSpark", models["drafter"], "F16"),
    }


@pytest.fixture
def hub(repositories, tmp_path):
    with run_mock_hub() as hub, mock.patch.dict(os.environ, hub.make_environment(tmp_path), clear=True):
        hub.repositories = {name: dict(content) for name, content in repositories.items()}
        hub.compute_commit_hash = functools.cache(
            hub.compute_commit_hash
        )  # avoids hashing the weights on every request
        yield hub


@pytest.fixture
def run_checks(hub, capsys):
    """A function that runs the checks and returns the exit status and the non-passing rows by (model, check)."""

    def run(*names):
        status = main(list(names))
        stdout = capsys.readouterr().out
        print(stdout)
        assert stdout.endswith(f"status {status}\n")
        lines = re.findall(r"^(\S+) +(.+?)  +(passed|FAILED|not run) +(.*)$", stdout, re.M)
        assert {line[0] for line in lines} == set(names or (entry.name for entry in CATALOG))
        return status, {(model, name): f"{result}: {text}" for model, name, result, text in lines if result != "passed"}

    return run


def test_all_checks_pass_when_models_are_intact(run_checks):
    assert run_checks() == (0, {})


@pytest.mark.parametrize(("matrix_type", "factor"), [("F16", 0.95), ("Q8_0", 0)])
def test_logprob_check_fails_only_for_gguf_with_corrupt_tensor(
    hub, run_checks, models, file_builder, matrix_type, factor
):
    model = scale_tensor(models["dense"], "model.layers.2.feed_forward.w2.weight", factor)
    hub.repositories[f"{SMALL}-GGUF"] |= file_builder.make_gguf_files(SMALL, model, matrix_type)
    name = f"350m-gguf-{matrix_type.lower()}"
    status, failures = run_checks("350m", name)
    assert status == 1 and failures.keys() == {(name, "passage"), (name, "tool call")}
    assert all(failure.startswith("FAILED: logprob RMS error") for failure in failures.values())


def test_image_check_fails_when_vision_tower_is_corrupt(hub, run_checks, models, file_builder):
    model = scale_tensor(models["vl"], "model.vision_tower.vision_model.encoder.layers.0.mlp.fc2.weight", 0.5)
    hub.repositories[f"{VISION}-GGUF"] = file_builder.make_gguf_files(VISION, model, "F16")
    status, failures = run_checks("vl-450m-gguf-f16")
    assert status == 1 and failures.keys() == {("vl-450m-gguf-f16", "image")}


def test_output_pattern_check_fails_when_reference_shares_corrupt_weights(hub, run_checks, models, file_builder):
    hub.repositories[SMALL] = file_builder.make_hf_files(
        "dense", scale_tensor(models["dense"], "model.layers.0.conv.conv.weight", -1)
    )
    status, failures = run_checks("350m")
    assert status == 1 and failures.keys() == {("350m", "tool call")}
    assert "does not match" in failures["350m", "tool call"]


def test_accept_length_check_fails_when_drafter_is_corrupt(hub, run_checks, models, file_builder):
    model = scale_tensor(models["drafter"], "markov_head.markov_w2.weight", 0)
    hub.repositories[f"{LARGE}-DSpark"] = file_builder.make_hf_files("drafter", model)
    status, failures = run_checks("1.2b")
    assert status == 1 and failures.keys() == {("1.2b", "drafter")}
    assert re.match(r"FAILED: accept length 1\..*output unchanged", failures["1.2b", "drafter"])


def test_token_id_check_fails_when_pre_tokenizer_is_wrong(hub, run_checks, models, file_builder):
    add_tokenizer_pre = gguf.GGUFWriter.add_tokenizer_pre
    with mock.patch.object(gguf.GGUFWriter, "add_tokenizer_pre", lambda writer, _: add_tokenizer_pre(writer, "gpt-2")):
        hub.repositories[f"{SMALL}-GGUF"] = file_builder.make_gguf_files(SMALL, models["dense"], "F16")
    status, failures = run_checks("350m-gguf-f16")
    assert status == 1 and failures["350m-gguf-f16", "token ids"].startswith("FAILED: differs at")


def test_exit_status_prefers_rejected_model_over_unavailable_download(hub, run_checks):
    del hub.repositories[SMOL], hub.repositories[f"{SMALL}-GGUF"]["LFM2.5-350M-Q8_0.gguf"]
    hub.repositories[f"{SMALL}-GGUF"]["LFM2.5-350M-F16.gguf"] = hub.repositories[f"{LARGE}-DSpark-GGUF"].popitem()[1]
    status, failures = run_checks("smollm2", "350m-gguf-f16", "350m-gguf-q8_0")
    assert status == 1 and failures["smollm2", "all"].startswith("not run")
    assert re.match("FAILED.*drafter", failures["350m-gguf-f16", "token ids"])
    assert re.match("FAILED.*no Q8_0 file", failures["350m-gguf-q8_0", "all"])


def test_only_drafter_check_is_skipped_when_drafter_is_unavailable(hub, run_checks):
    del hub.repositories[f"{LARGE}-DSpark"]
    status, failures = run_checks("1.2b")
    assert status == 3 and failures.keys() == {("1.2b", "drafter")}
    assert re.match("not run.*status 401", failures["1.2b", "drafter"])


def test_checks_are_skipped_when_hub_is_unreachable(run_checks):
    with run_mock_hub() as stopped_hub:
        os.environ["HF_ENDPOINT"] = stopped_hub.url
    status, failures = run_checks("350m")
    assert status == 3 and failures["350m", "all"].startswith("not run")


def test_command_exits_with_status_3_when_hub_rejects_all_downloads(tmp_path):
    with run_mock_hub() as hub:
        environment = hub.make_environment(tmp_path, PYTHONPATH=str(ROOT / "tests"))
        result = subprocess.run(
            [sys.executable, "-m", "published.run"], env=environment, capture_output=True, text=True
        )
    assert result.returncode == 3
    assert result.stdout.endswith(f"\n0 passed, 0 failed, {len(CATALOG)} not run: status 3\n")
