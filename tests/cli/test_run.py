"""Tests non-interactive `runnel run`."""

import json
import os
import re
import resource

import jsonschema
import pytest
from PIL import Image

from support.models import make_gguf_file, make_hf_directory, make_mmproj_file, make_scripted_model
from support.programs import find_program
from support.run_helpers import GREEDY_FLAGS, MAX_TOKENS, ensure_trailing_newline, get_server_content, write_image_part
from support.server import make_user_request

SCHEMA = {
    "type": "object",
    "properties": {"café": {"enum": ["oui", "non"]}, "open": {"type": "boolean"}},
    "required": ["café", "open"],
    "additionalProperties": False,
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


def get_stdout(result):
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith(b"\n")
    return result.stdout.decode()


def get_error_line(result):
    assert result.returncode == 1
    [line] = result.stderr.decode().splitlines()
    return line


def test_run_writes_content_to_stdout_and_diagnostics_to_stderr(run_runnel):
    result = run_runnel("run", "-m", make_scripted_model("<think>Hmm.</think>Ça va."), "--mlock", "Hello")
    assert get_stdout(result) == "Ça va.\n"
    note, reasoning, blank, timings = result.stderr.decode().splitlines()
    assert ("without effect" in note, reasoning, blank) == (True, "Hmm.", "")
    assert timings.startswith("prompt: ") and "| output: " in timings


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_run_decodes_prompts_in_common_encodings(run_runnel, text_server, tmp_path, encoding):
    messages = [{"role": "system", "content": "Sé\nbrief"}, {"role": "user", "content": "one\ntwo é\n\nSum up"}]
    expected = ensure_trailing_newline(get_server_content(text_server, {"messages": messages}))
    assert expected != ensure_trailing_newline(get_server_content(text_server, {"messages": messages[1:]}))

    system_path, text_path = tmp_path / "mon système.txt", tmp_path / "text.txt"
    system_path.write_bytes("Sé\r\nbrief\r\n".encode(encoding))
    text_path.write_bytes("one\r\ntwo é\r\n".encode(encoding))
    arguments = ("run", "-m", make_gguf_file("dense"), *GREEDY_FLAGS, "Sum up")
    assert get_stdout(run_runnel(*arguments, "--system", "Sé\nbrief", input=text_path.read_bytes())) == expected
    assert get_stdout(run_runnel(*arguments, "-sysf", system_path, "-f", text_path)) == expected


def test_seed_makes_output_deterministic(run_runnel):
    arguments = (
        "run",
        "-m",
        make_gguf_file("dense"),
        "-n",
        MAX_TOKENS,
        "--temp",
        2,
        "--top-k",
        0,
        "--min-p",
        0,
        "--seed",
    )
    first, repeated, other_seed = (get_stdout(run_runnel(*arguments, seed, input=b"Hello")) for seed in (1, 1, 2))
    assert first == repeated != other_seed


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_output_satisfies_json_schema_file(run_runnel, tmp_path, encoding):
    path = tmp_path / "mon schéma.json"
    path.write_bytes(json.dumps(SCHEMA, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    result = run_runnel("run", "-m", make_gguf_file("dense"), "--json-schema", path, "Hello")
    jsonschema.validate(json.loads(get_stdout(result)), SCHEMA)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_output_matches_grammar_file(run_runnel, tmp_path, encoding):
    path = tmp_path / "réponse.gbnf"
    path.write_bytes('# Two letters.\r\nroot ::= "é" two\r\ntwo ::= [ab]{2}'.encode(encoding))
    assert re.fullmatch(
        "é[ab]{2}", get_stdout(run_runnel("run", "-m", make_gguf_file("dense"), "--grammar-file", path, "Hi")).strip()
    )


def test_run_fails_when_json_output_is_truncated(run_runnel):
    result = run_runnel("run", "-m", make_gguf_file("dense"), "-j", json.dumps(SCHEMA), "-n", 2, "Hello")
    assert result.returncode == 1
    assert b"truncated before the JSON was complete" in result.stderr


def test_images_precede_text_in_argument_order(run_runnel, vision_server, tmp_path):
    red, blue = tmp_path / "rouge é.png", tmp_path / "blue.jpg"
    parts = [write_image_part(red, "red"), write_image_part(blue, "blue"), {"type": "text", "text": "Which?"}]
    model_flags = ("-m", make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl"))
    result = run_runnel("run", *model_flags, *GREEDY_FLAGS, "--image", red, "--image", blue, "Which?")
    assert get_stdout(result) == ensure_trailing_newline(get_server_content(vision_server, make_user_request(parts)))


def test_default_model_is_downloaded_once(run_runnel, hub):
    model = make_scripted_model("Hello.").read_bytes()
    hub.repositories["LiquidAI/LFM2.5-350M-GGUF"] = {"LFM2.5-350M-Q8_0.gguf": model, "LFM2.5-350M-Q4_K_M.gguf": b"no"}
    assert get_stdout(run_runnel("run", "Hi")) == get_stdout(run_runnel("run", "Hi")) == "Hello.\n"
    assert len(hub.downloads) == 1


def test_hf_flags_download_model_mmproj_and_drafter(run_runnel, hub, vision_server, tmp_path):
    files = {"V-F16.gguf": make_gguf_file("vl"), "mmproj-v-F16.gguf": make_mmproj_file("vl")}
    hub.repositories["acme/V-GGUF"] = {name: path.read_bytes() for name, path in files.items()}
    hub.repositories["acme/V-DSpark-GGUF"] = {"V-DSpark-F16.gguf": make_gguf_file("drafter").read_bytes()}
    parts = [write_image_part(tmp_path / "a.png", "red"), {"type": "text", "text": "What?"}]
    repository_flags = ("-hf", "acme/V-GGUF", "-hfd", "acme/V-DSpark-GGUF", "--spec-fixed")
    result = run_runnel("run", *repository_flags, *GREEDY_FLAGS, "--image", tmp_path / "a.png", "What?")
    assert get_stdout(result) == ensure_trailing_newline(get_server_content(vision_server, make_user_request(parts)))
    assert len(hub.downloads) == 3
    assert b"draft tokens accepted" in result.stderr
    assert "no file absent.gguf" in get_error_line(run_runnel("run", *repository_flags, "-md", "absent.gguf", "What?"))


def test_quantization_tag_quantizes_safetensors_at_load(run_runnel, hub):
    model_directory = make_hf_directory("dense")
    hub.repositories["acme/Plain"] = {path.name: path.read_bytes() for path in model_directory.iterdir()}
    arguments = ("run", *GREEDY_FLAGS, "-n", 64, "Hello")
    quantized = get_stdout(run_runnel(*arguments, "-m", model_directory, "--quantize", "Q4_0"))
    assert (
        get_stdout(run_runnel(*arguments, "-hf", "acme/Plain:Q4_0"))
        == quantized
        != get_stdout(run_runnel(*arguments, "-hf", "acme/Plain"))
    )


def test_run_succeeds_on_closed_stdout_and_fails_on_full_device(run_runnel):
    arguments = ("run", "-m", make_scripted_model("Hello."), "--ignore-eos", "Hi")
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with open(write_fd, "wb") as closed_pipe, open("/dev/full", "wb") as full_device:
        result = run_runnel(*arguments, stdout=closed_pipe)
        assert (result.returncode, result.stderr) == (0, b"")
        assert "No space left" in get_error_line(run_runnel(*arguments, stdout=full_device))


@pytest.mark.parametrize(
    ("arguments", "content", "expected_error"),
    [
        ([], b" \n", "the prompt is empty"),
        ([], "café".encode("latin-1"), "standard input is not UTF-8"),
        ([], "plain".encode("utf-16-le"), "standard input is not UTF-8"),
        (["two", "words"], b"", "unexpected argument 'words'"),
        (["FILE"], b"", "is a model; use -m"),
        (["-f", "/dev/zero"], b"", "larger than the limit of 16.0 MiB"),
        (["--json-schema", "FILE", "Hi"], b'{"type": "object",}', "input.gguf"),
        (["--grammar-file", "FILE", "Hi"], b"", "is empty"),
        (["--json-schema", "FILE", "Hi"], b"[]", "expected a JSON object"),
        (["--image", "FILE", "Hi"], b"II*\0" + bytes(30), "TIFF"),
        (["--image", "absent.png", "Hi"], b"", "absent.png"),
        (["-m", "FILE", "Hi"], b"<!DOCTYPE html><title>404</title>" * 9, "input.gguf"),
    ],
)
def test_invalid_input_reports_one_line_before_download(run_runnel, hub, tmp_path, arguments, content, expected_error):
    path = tmp_path / "input.gguf"
    path.write_bytes(content)
    resolved_arguments = [path if argument == "FILE" else argument for argument in arguments]
    assert expected_error in get_error_line(run_runnel("run", *resolved_arguments, input=b"" if arguments else content))
    assert hub.authorizations == []


def test_run_reports_out_of_memory_error(run_runnel, tmp_path):
    if b"san_init" in find_program("runnel").read_bytes():
        pytest.skip("a sanitizer cannot start under a memory limit")
    Image.new("1", (8000, 8000)).save(tmp_path / "large.png")

    def set_memory_limit():
        resource.setrlimit(resource.RLIMIT_DATA, (100 << 20, 100 << 20))

    assert "memory" in get_error_line(
        run_runnel("run", "--image", tmp_path / "large.png", "Hi", preexec_fn=set_memory_limit)
    )


def test_run_concatenates_all_prompt_files(run_runnel, text_server, tmp_path):
    (tmp_path / "first").write_text("One\n")
    (tmp_path / "second").write_text("Two\n")
    result = run_runnel(
        "run", "-m", make_gguf_file("dense"), *GREEDY_FLAGS, "-f", tmp_path / "first", "-f", tmp_path / "second", "Sum"
    )
    assert get_stdout(result) == ensure_trailing_newline(
        get_server_content(text_server, make_user_request("One\n\nTwo\n\nSum"))
    )
