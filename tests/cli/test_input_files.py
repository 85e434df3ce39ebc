"""Tests input files in common encodings and above their size limits.

The encodings of prompts, schemas, API keys and access tokens are tested with their commands.
"""

import json
import resource
import struct

import numpy as np
import pytest

from support.checkpoints import HfCheckpoint, rewrite_gguf, run_expecting_error, save_tensors
from support.models import make_gguf_file
from support.models_retrieval import make_retrieval_gguf
from support.server import make_image_part, make_user_request

MEMORY_LIMIT_BYTES = 256 << 20
OVERSIZED_FILE_BYTES = 4 << 30


def reencode_file(path, encoding, line_ending="\r\n"):
    bom = "\ufeff" if encoding.endswith("-be") else ""  # the other codecs write their own BOM
    path.write_bytes((bom + path.read_text("utf-8").replace("\n", line_ending)).encode(encoding))


def write_json(path, **settings):
    path.write_text(json.dumps(settings, indent=1))


@pytest.mark.parametrize(
    ("encoding", "line_ending"), [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n")]
)
def test_convert_output_is_invariant_to_text_encoding(run_runnel, tmp_path, encoding, line_ending):
    checkpoint, adapter = HfCheckpoint("vl", tmp_path / "mon modèle"), tmp_path / "réglage fin"
    checkpoint.shard(2)
    write_json(checkpoint.path / "generation_config.json", temperature=0.25)
    write_json(checkpoint.path / "preprocessor_config.json", max_tiles=4)
    write_json(checkpoint.path / "special_tokens_map.json", unk_token="<|mask|>")
    adapter.mkdir()
    write_json(adapter / "adapter_config.json", r=4, lora_alpha=3)
    module = "base_model.model.model.language_model.layers.1.self_attn.q_proj"
    lora_a = np.ones((4, 192), np.float32)
    matrices = {f"{module}.lora_A.weight": lora_a, f"{module}.lora_B.weight": lora_a.T}
    save_tensors(adapter / "adapter_model.safetensors", matrices)

    def convert_model(name):
        result = run_runnel("convert", checkpoint.path, "--lora", adapter, "-o", tmp_path / name, "-t", 1)
        assert result.returncode == 0, result.stderr
        return [(tmp_path / file).read_bytes() for file in (name, f"mmproj-{name}")]

    expected = convert_model("plain.gguf")
    text_paths = [path for path in tmp_path.glob("*/*") if path.suffix in (".json", ".jinja")]
    assert len(text_paths) == 10
    for path in text_paths:
        reencode_file(path, encoding, line_ending)
    assert convert_model("à part.gguf") == expected


@pytest.mark.parametrize(
    ("name", "corrupt", "expected_error"),
    [
        ("tokenizer.json", lambda data: data.decode("latin-1").encode(), "an encoding other than UTF-8"),
        ("tokenizer.json", lambda data: data.decode().encode("ascii", "replace"), "an encoding other than UTF-8"),
        ("config.json", lambda data: data.decode().encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("chat_template.jinja", lambda data: "\n{# modèle #}".encode("cp1252") + data, "line 2 has the byte 0xE8"),
    ],
)
def test_unsupported_encoding_error_names_file(tmp_path, name, corrupt, expected_error):
    path = HfCheckpoint("dense", tmp_path / "mon modèle").path / name
    path.write_bytes(corrupt(path.read_bytes()))
    message = run_expecting_error("inspect", path.parent)
    assert str(path) in message and expected_error in message


def test_perplexity_is_invariant_to_encoding_and_line_endings(run_runnel, tmp_path):
    text_path = tmp_path / "récit.txt"
    text_path.write_text("The river runs\nto the café.\n" * 4, "utf-8")
    command = ("perplexity", "-m", make_gguf_file("dense"), "-t", 1, "-c", 16, "-f", text_path)
    expected = run_runnel(*command).stdout
    reencode_file(text_path, "utf-16")
    assert expected.startswith(b"perplexity") and run_runnel(*command).stdout == expected


def run_rejected_with_memory_limit(environment, *arguments, **options):
    def set_memory_limit():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))

    return run_expecting_error(*arguments, env=environment, preexec_fn=set_memory_limit, **options)


def write_oversized_file(path, header=b"{" + b" " * 300):
    """Writes a sparse file of OVERSIZED_FILE_BYTES that starts with `header`."""
    with path.open("wb") as file:
        file.write(header)
        file.truncate(OVERSIZED_FILE_BYTES)
    return path


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("run -f", "16.0 MiB"),
        ("run -sysf", "16.0 MiB"),
        ("run --image", "48.0 MiB"),
        ("run --json-schema", "4.0 MiB"),
        ("run --chat-template-file", "1.0 MiB"),
        ("serve --api-key-file", "1.0 MiB"),
        ("perplexity -t 1 -f", "256.0 MiB"),
    ],
)
def test_oversized_flag_file_is_rejected(environment, tmp_path, command, limit):
    path = write_oversized_file(tmp_path / "huge")
    message = run_rejected_with_memory_limit(environment, *command.split(), path, "-m", make_gguf_file("dense"))
    assert f"{path} is larger than the limit of {limit}" in message


def test_unbounded_stdin_is_rejected(environment):
    with open("/dev/zero", "rb") as zeros:
        assert "standard input is larger than the limit of 16.0 MiB" in run_rejected_with_memory_limit(
            environment, "run", stdin=zeros
        )


def test_oversized_hf_token_file_is_rejected(environment, tmp_path):
    variables = environment | {"HF_TOKEN_PATH": str(write_oversized_file(tmp_path / "token"))}
    assert "token is larger than the limit of 64.0 KiB" in run_rejected_with_memory_limit(
        variables, "pull", "acme/model"
    )


@pytest.mark.parametrize(("name", "limit"), [("config.json", 128), ("tokenizer.json", 128), ("chat_template.jinja", 1)])
def test_oversized_file_in_model_directory_is_rejected(environment, tmp_path, name, limit):
    path = write_oversized_file(HfCheckpoint("dense", tmp_path / "model").path / name)
    assert f"{name} is larger than the limit of {limit}.0 MiB" in run_rejected_with_memory_limit(
        environment, "inspect", path.parent
    )


def test_oversized_safetensors_header_is_rejected(environment, tmp_path):
    path = write_oversized_file(
        HfCheckpoint("dense", tmp_path / "model").path / "model.safetensors",
        struct.pack("<Q", OVERSIZED_FILE_BYTES - 8) + b"{",
    )
    assert f"a header of {OVERSIZED_FILE_BYTES - 8} bytes" in run_rejected_with_memory_limit(
        environment, "inspect", path.parent
    )


@pytest.mark.parametrize(
    ("header", "expected_error"),
    [
        (struct.pack("<QQ", 65537, 0), "65536"),
        (struct.pack("<QQ", 0, 4097), "4096"),
        (struct.pack("<QQQ", 0, 1, 1 << 30), "a name of 1073741824 bytes"),
        (struct.pack("<QQQ1sIQ", 0, 1, 1, b"k", 8, 1 << 30), "256"),
    ],
    ids=["tensors", "keys", "a name", "a string"],
)
def test_gguf_header_is_rejected_when_it_exceeds_limits(environment, tmp_path, header, expected_error):
    path = write_oversized_file(tmp_path / "huge.gguf", b"GGUF\3\0\0\0" + header)
    assert expected_error in run_rejected_with_memory_limit(environment, "inspect", path).partition("is corrupt")[2]


@pytest.mark.parametrize(
    "command",
    ["convert model -o out --lora", "quantize in out Q4_0 --calibration", "perplexity -f", "run -sysf", "run --mmproj"],
)
def test_repeated_single_value_flag_is_rejected(command):
    arguments = command.split()
    assert f"{arguments[-1]} takes one value, but got both 'a' and 'b'" in run_expecting_error(
        *arguments, "a", arguments[-1], "b"
    )


def test_perplexity_scores_jsonl_content(run_runnel, tmp_path):
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    model = rewrite_gguf(make_gguf_file("dense"), tmp_path / "model.gguf", {"tokenizer.chat_template": template})
    content = "The river runs to the sea. " * 8
    path = tmp_path / "corpus"

    def compute_perplexity(text):
        path.write_text(text)
        return run_runnel("perplexity", "-m", model, "-t", 1, "-c", 16, "-f", path)

    expected = compute_perplexity(f"user: {content}\n").stdout
    assert expected.startswith(b"perplexity")
    assert compute_perplexity(json.dumps(make_user_request(content))).stdout == expected
    assert compute_perplexity(json.dumps({"text": f"user: {content}\n"})).stdout == expected
    assert (
        b"an image cannot be scored" in compute_perplexity(json.dumps(make_user_request([make_image_part(32)]))).stderr
    )


def test_embed_skips_bom_and_rejects_utf16_without_bom(run_runnel):
    command = ("embed", "-m", make_retrieval_gguf("embedding"), "-t", 1)
    expected = run_runnel(*command, input=b"one\ntwo\n").stdout
    assert len(expected.splitlines()) == 2
    assert run_runnel(*command, input="\ufeffone\n\ufefftwo\n".encode()).stdout == expected
    result = run_runnel(*command, input="one\ntwo\n".encode("utf-16-le"))
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"line 1 is not UTF-8" in result.stderr and b"UTF-16 without a byte-order mark" in result.stderr
