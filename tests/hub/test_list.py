"""`runnel list`."""

import json
import subprocess
from pathlib import Path

import pytest

from support.models import make_hf_directory
from support.programs import find_program
from support.pull_helpers import CONTENT, REPO, get_pulled_paths


@pytest.fixture
def run_list(hub, hf_home):
    def run(*flags):
        command = [find_program("runnel"), "list", *flags]
        return subprocess.run(command, env=hub.make_environment(hf_home), capture_output=True, text=True, check=True)

    return run


def test_list_succeeds_when_cache_is_empty(run_list):
    assert run_list().stdout == "" and "`runnel pull`" in run_list().stderr
    assert json.loads(run_list("--json").stdout) == []


def test_list_prints_size_and_resolvable_name_of_each_model(hub, run_pull, run_list):
    model_files = {path.name: path.read_bytes() for path in make_hf_directory("dense").iterdir()}
    hub.repositories["acme/Plain"] = model_files
    hub.repositories["a-b/V-GGUF"] = {
        "V-Q4_0.gguf": b"1" * 100,
        "V-QAD-Q4_0.gguf": b"2" * 200,
        "Wide-Q4_0.gguf": b"3" * 400,
        "big/V-F16-00001-of-00002.gguf": b"4" * 1000,
        "big/V-F16-00002-of-00002.gguf": b"5" * 2000,
        "mmproj-V-F16.gguf": b"6" * 7,
    }
    sizes = {
        "a-b/V-GGUF:F16": 3007,
        "a-b/V-GGUF:Q4_0": 107,
        "a-b/V-GGUF:QAD-Q4_0": 207,
        "a-b/V-GGUF:Wide-Q4_0": 407,
        "acme/Plain": sum(map(len, model_files.values())),
        f"{REPO}:Q4_K_M": len(CONTENT),
    }
    pulled_paths = {name: get_pulled_paths(run_pull(name))[0] for name in sizes}
    request_count = len(hub.authorizations)

    rows = json.loads(run_list("--json").stdout)
    assert [(row["name"], row["bytes"], Path(row["path"])) for row in rows] == [
        (name, size, pulled_paths[name]) for name, size in sizes.items()
    ]
    lines = run_list().stdout.splitlines()
    assert (lines[0].split(), lines[-1].split()) == (
        ["a-b/V-GGUF:F16", "2.9", "KiB", "with", "mmproj"],
        [f"{REPO}:Q4_K_M", "1.2", "MiB"],
    )
    assert len(hub.authorizations) == request_count


def test_list_omits_incomplete_models_and_older_snapshots(hub, run_pull, run_list):
    hub.repositories["acme/Split"] = {f"S-F16-0000{shard}-of-00002.gguf": b"%d" % shard for shard in (1, 2)}
    first_shard = get_pulled_paths(run_pull("acme/Split"))[0]
    first_shard.with_name("S-F16-00002-of-00002.gguf").resolve().unlink()
    run_pull(REPO)
    hub.repositories[REPO]["Tiny-Q4_K_M.gguf"] = b"newer"
    run_pull(REPO)
    assert [(row["name"], row["bytes"]) for row in json.loads(run_list("--json").stdout)] == [(f"{REPO}:Q4_K_M", 5)]
