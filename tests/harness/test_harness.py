"""lm-evaluation-harness, configured as in docs/scoring.md, gives the same scores for Runnel and transformers."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from published.download import ModelDownloader
from support.programs import ROOT
from support.server import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK_DIRECTORY = Path(__file__).parent
TOLERANCE = 0.02  # in nats; the tolerance for 16-bit weights in docs/published-models.md


def run_lm_eval(output_path, backend, arguments, batch_size):
    """Returns the task's metrics, and the log-likelihood and is_greedy flag of each question and choice."""
    command = [ROOT / "build" / "harness" / "bin" / "lm_eval", "--model", backend, "--model_args", arguments]
    command += ["--include_path", TASK_DIRECTORY, "--tasks", "facts", "--num_fewshot", "2"]
    command += ["--batch_size", str(batch_size)]
    subprocess.run(
        [*command, "--device", "cpu", "--log_samples", "--output_path", output_path],
        cwd=TASK_DIRECTORY,
        check=True,
    )
    [results], [samples] = output_path.rglob("results_*.json"), output_path.rglob("samples_*.jsonl")
    questions = sorted(map(json.loads, samples.read_text("utf-8").splitlines()), key=lambda sample: sample["doc_id"])
    responses = np.array([question["filtered_resps"] for question in questions], dtype=str)
    metrics = json.loads(results.read_text("utf-8"))["results"]["facts"]
    return (metrics["acc,none"], metrics["acc_norm,none"]), responses[..., 0].astype(float), responses[..., 1] == "True"


@pytest.fixture(scope="module")
def model_directory():
    return ModelDownloader().download(MODEL)[0]


def test_harness_scores_match_transformers(model_directory, tmp_path):
    expected_metrics, expected, expected_greedy = run_lm_eval(
        tmp_path / "hf", "hf", f"pretrained={model_directory},dtype=float32", 1
    )
    assert expected.shape == (32, 4) and 0 < expected_greedy.sum() < expected_greedy.size
    with Server(model_directory) as server:
        arguments = (
            f"base_url={server.url}/v1/completions,model=runnel,"
            f"tokenizer={model_directory},tokenizer_backend=huggingface"
        )
        actual_metrics, actual, actual_greedy = run_lm_eval(tmp_path / "sequential", "local-completions", arguments, 1)
        _, concurrent, _ = run_lm_eval(tmp_path / "concurrent", "local-completions", arguments + ",num_concurrent=3", 7)
    errors = np.abs(actual - expected)
    print(
        f"acc and acc_norm {actual_metrics}, transformers {expected_metrics};"
        f" mean error {errors.mean():.4f}, max error {errors.max():.4f}"
    )
    assert errors.max() < TOLERANCE
    assert actual_metrics == expected_metrics
    np.testing.assert_array_equal(actual.argmax(axis=1), expected.argmax(axis=1))
    np.testing.assert_array_equal(actual_greedy, expected_greedy)
    np.testing.assert_array_equal(concurrent, actual)
