"""Tests top-level command parsing and the flags that `runnel serve` handles itself."""

import re

import pytest

from support.models import make_gguf_file, make_scripted_model
from support.programs import ROOT
from support.server import Server, make_user_request


def test_help_and_version_are_printed(run_runnel):
    assert re.fullmatch(rb"runnel \d+\.\d+\.\d+\n", run_runnel("--version").stdout)
    commands = re.findall(r"^  (\w+) ", run_runnel("--help").stdout.decode(), re.M)
    assert {"run", "serve", "pull"} <= set(commands)
    for command in commands:
        result = run_runnel(command, "--help")
        assert (result.returncode, result.stderr) == (0, b"")
        assert f"Usage: runnel {command} ".encode() in result.stdout


@pytest.mark.parametrize("command", ["run", "serve", "batch", "embed", "pull", "bench", "perplexity"])
def test_manual_documents_every_flag_and_variable(run_runnel, command):
    manual = re.sub(
        r"--\[no-\]", "--", "".join((ROOT / "docs" / page).read_text() for page in ("commands.md", "flags.md"))
    )
    documented_words = set(re.findall(r"[\w-]+", manual))
    help_text = run_runnel(command, "--help").stdout.decode()
    flags = [re.findall(r"(?<!\S)-[\w-]+", names) for names in re.findall(r"^  (-.*?)(?:  |$)", help_text, re.M)]
    assert len(flags) > 3
    assert [names for names in flags if not documented_words.intersection(names)] == []
    assert set(re.findall(r"\[\$(\w+)\]", help_text)) <= documented_words


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["sreve"], "unknown command 'sreve'"),
        (["-m", "model.gguf"], "the command comes first"),
        (["pull"], "REPO is required"),
        (["serve"], "no model"),
        (["serve", "--port", "80000"], "--port: expected a number from 0 to 65535"),
        (["serve", "--api-key", " , "], "--api-key: no API key"),
        (["serve", "--api-key-file", "/dev/null"], "--api-key-file: no API key"),
        (["serve", "--api-kye=secret"], "unknown flag --api-kye;"),
        (["serve", "--logit-bias", "1+1"], "--logit-bias: not supported"),
        (["serve", "--chat-template-file", "absent\nfile"], "absent file"),
    ],
)
def test_invalid_arguments_report_one_line_error(run_runnel, arguments, expected_error):
    result = run_runnel(*arguments)
    [line] = result.stderr.decode().splitlines()
    assert (result.returncode, result.stdout) == (1, b"")
    assert line.startswith("runnel: ") and expected_error in line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_api_key_and_template_files_are_decoded_in_common_encodings(tmp_path, encoding):
    keys, template, log = tmp_path / "mes clés.txt", tmp_path / "modèle.jinja", tmp_path / "log"
    keys.write_bytes("first\r\n# comment\r\n\r\n second \r\n".encode(encoding))
    template.write_bytes("{% for m in messages %}\r\né {{ m.content }}\r\n{% endfor %}\r\n".encode(encoding))
    flags = ["--api-key-file", keys, "--api-key", "third,fourth", "--chat-template-file", template]
    with Server(make_scripted_model("Hello."), *flags, "--log-file", log, "-fa", "--mlock") as server:
        for key in ["first", "second", "third", "fourth"]:
            response = server.send("/apply-template", make_user_request("Hi"), {"Authorization": f"Bearer {key}"})
            assert response.json()["prompt"] == "é Hi\n"
        for key in ["# comment", ""]:
            server.send("/props", headers={"Authorization": f"Bearer {key}"}).expect_error(401)
        assert re.findall("note: .*", log.read_text()) == ["note: accepted without effect: --mlock, -fa"]


@pytest.mark.parametrize("value", ["", "\r", " "])
def test_serve_rejects_empty_api_key_variable(run_runnel, tmp_path, value):
    variables = {"LLAMA_API_KEY": value, "LLAMA_ARG_PORT": ""}
    assert b"LLAMA_API_KEY: no API key specified" in run_runnel("serve", variables=variables).stderr
    assert b"no model" in run_runnel("serve", "--api-key", "key", variables=variables).stderr


def test_alias_flag_accepts_multiple_names():
    with Server(make_scripted_model("Hello."), "--alias", "small, fast,") as server:
        [model] = server.send("/v1/models").json()["data"]
        assert (model["id"], model["aliases"]) == ("fast", ["fast", "small"])
        assert server.chat(make_user_request("Hi"), model="small")["model"] == "fast"


def test_llama_server_presets_and_commands_are_rejected_by_name(run_runnel):
    presets = ["embd-gemma", "gpt-oss-20b", "gpt-oss-120b", "vision-gemma-4b", "vision-gemma-12b"]
    presets += [f"fim-qwen-{size}" for size in ("1.5b", "3b", "7b", "30b")]
    flags = ["--cache-list", "--completion-bash", "--list-devices", "--fim-qwen-7b-spec", "--fim-qwen-14b-spec"]
    for flag in flags + [f"--{name}-default" for name in presets]:
        assert f"{flag}: not supported; " in run_runnel("serve", flag).stderr.decode()


def test_cache_ram_0_reuses_most_recent_prompt():
    request = {"prompt": list(range(300, 400)), "n_predict": 1}

    def count_cached_tokens(*flags):
        with Server(make_gguf_file("dense"), *flags) as server:
            return [server.post("/completion", request)["timings"]["cache_n"] for _ in range(2)]

    assert count_cached_tokens("--cache-ram", 0) == count_cached_tokens() != [0, 0]
