"""Platform-specific behavior. These tests run on every platform, and on the Windows build under Wine."""

import json
import os
import re
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pexpect
import pytest
from PIL import Image

from support.hub import run_mock_hub
from support.models import make_gguf_file, make_hf_directory, make_scripted_model
from support.programs import find_program, get_emulator_command, is_windows_build
from support.server import (
    CHAT,
    GREEDY,
    TIMEOUT_SECONDS,
    Server,
    make_clean_environment,
    make_user_request,
    to_data_url,
    wait_until,
)
from support.templates import render_reference

OUTPUT_TEXT = "Grüße, 猫 🐈.\nA second line."
NON_ASCII_NAME = "Zoë 猫 🐈"  # no code page except UTF-8 can encode this


@pytest.fixture
def unicode_directory(tmp_path):
    (tmp_path / NON_ASCII_NAME).mkdir()
    return tmp_path / NON_ASCII_NAME


def make_command(*arguments):
    return [str(argument) for argument in (*get_emulator_command(), find_program("runnel"), *arguments)]


def run_cli(*arguments, expected_status=0, env=None, **options):
    result = subprocess.run(
        make_command(*arguments),
        env=env or make_clean_environment(),
        capture_output=True,
        timeout=TIMEOUT_SECONDS,
        **{"input": b""} | options,
    )
    assert result.returncode == expected_status, result.stderr.decode(errors="replace")
    return result.stderr.decode() if expected_status else result.stdout.decode()


def test_run_supports_non_ascii_paths_and_output(unicode_directory):
    model = shutil.copy(make_scripted_model(OUTPUT_TEXT), unicode_directory / "模型.gguf")
    assert run_cli("run", "-m", model, "Hi") == OUTPUT_TEXT + "\n"
    assert run_cli("run", "-m", "模型.gguf", "Hi", cwd=unicode_directory) == OUTPUT_TEXT + "\n"
    assert run_cli("run", "Hi", env=make_clean_environment() | {"LLAMA_ARG_MODEL": str(model)}) == OUTPUT_TEXT + "\n"
    assert "無.gguf" in run_cli("run", "-m", unicode_directory / "無.gguf", "Hi", expected_status=1)


def test_prompt_is_identical_from_argument_pipe_and_file(unicode_directory, text_server):
    prompt = f'{NON_ASCII_NAME} said "a\\" \x1a and\nleft'
    expected = text_server.chat(make_user_request(prompt), max_tokens=12)["choices"][0]["message"]["content"]
    flags = ("run", "-m", make_gguf_file("dense"), "--temp", 0, "--repeat-penalty", 1, "-n", 12)
    (unicode_directory / "é.txt").write_text(prompt, "utf-16", newline="\r\n")
    outputs = (
        run_cli(*flags, prompt),
        run_cli(*flags, input=prompt.encode()),
        run_cli(*flags, "-f", unicode_directory / "é.txt"),
    )
    assert {actual.strip() for actual in outputs} == {expected.strip()}


def test_available_kernels_match_cpu_features():
    features = np._core._multiarray_umath.__cpu_features__
    required_features = {
        "avx2": ["AVX2"],
        "avx512": ["AVX512_SKX"],
        "avx512-vnni": ["AVX512_SKX", "AVX512VNNI"],
        "neon": ["ASIMD"],
        "neon-dotprod": ["ASIMDDP"],
    }
    message = run_cli(
        "bench", "-m", make_gguf_file("dense"), expected_status=1, env=make_clean_environment() | {"RUNNEL_ISA": "none"}
    )
    available = set(message.strip().split("this processor has ")[1].split(", "))
    assert available & set(required_features) == {
        name for name, required in required_features.items() if all(map(features.get, required))
    }
    for name in available:
        environment = make_clean_environment() | {"RUNNEL_ISA": name}
        assert run_cli("run", "-m", make_scripted_model(OUTPUT_TEXT), "Hi", env=environment) == OUTPUT_TEXT + "\n"


def test_template_supports_unicode_methods_and_strftime():
    source = (
        "{% set text = messages[0].content %}{{ text.upper() }} {{ text.lower() }} {{ text.title() }} {{ [text] }}"
        "{% for c in text %}{{ c.isalpha() }}{{ c.isupper() }}{% endfor %}{{ text.find('aab') }} {{ text.find('b ') }}"
    )
    messages = make_user_request("Éa жЖ Ωω ÿ 猫 € 🐈 aaab")["messages"]
    with Server(
        make_gguf_file("dense"), "--chat-template", source + "|{{ strftime_now('%B %-d, %Y; %F %Q %-') }}"
    ) as server:
        rendered, date = server.post("/apply-template", {"messages": messages})["prompt"].split("|")
    assert rendered.endswith(render_reference(source, messages=messages))
    month, day, year, iso_date, *_ = date.replace(",", "").replace(";", "").split()
    assert np.datetime64(iso_date).item().strftime("%B %Y") == f"{month} {year}" and day == iso_date[-2:].lstrip("0")


def test_download_stores_one_copy_in_cache(unicode_directory):
    content = make_scripted_model(OUTPUT_TEXT).read_bytes()
    with run_mock_hub() as hub:
        hub.repositories["owner/name"] = {"sub/name-é-Q4_0.gguf": content}
        environment = hub.make_environment(unicode_directory)
        assert run_cli("run", "-hf", "owner/name", "Hi", env=environment) == OUTPUT_TEXT + "\n"
    assert run_cli("run", "-hf", "owner/name", "--offline", "Hi", env=environment) == OUTPUT_TEXT + "\n"
    [snapshot_file] = unicode_directory.glob("hub/models--owner--name/snapshots/*/sub/name-é-Q4_0.gguf")
    [blob] = unicode_directory.glob("hub/models--owner--name/blobs/*")
    assert snapshot_file.read_bytes() == content and snapshot_file.samefile(blob)
    assert snapshot_file.is_symlink() != is_windows_build()


@pytest.mark.parametrize("path", ["/a-Q4_0.gguf", "..\\a-Q4_0.gguf", "C:a-Q4_0.gguf"])
def test_download_rejects_path_outside_cache(unicode_directory, path):
    if ":" in path and not is_windows_build():
        pytest.skip("only Windows has drives")
    with run_mock_hub() as hub:
        hub.repositories["owner/name"] = {path: b"GGUF"}
        assert "not a path inside" in run_cli(
            "pull", "owner/name", expected_status=1, env=hub.make_environment(unicode_directory)
        )


def test_convert_creates_and_overwrites_file(unicode_directory):
    source = shutil.copytree(make_hf_directory("dense"), unicode_directory / "源")
    (output := unicode_directory / "é.gguf").write_bytes(b"earlier")
    assert "already exists" in run_cli("convert", source, "-o", output, expected_status=1)
    run_cli("convert", source, "-o", output, "--type", "Q8_0", "--force")
    run_cli("convert", source, "-o", unicode_directory / "new.gguf", "--type", "Q8_0")
    assert sorted(path.name for path in unicode_directory.iterdir()) == ["new.gguf", "é.gguf", "源"]
    written, expected = (
        {t.name: t.data.tobytes() for t in gguf.GGUFReader(f).tensors}
        for f in (output, make_gguf_file("dense", "Q8_0"))
    )
    assert written == expected


def test_batch_reorders_results_while_output_file_is_open(unicode_directory):
    lengths = [200, 100, 1]
    bodies = [make_user_request("Hi") | {"max_tokens": length, "ignore_eos": True} for length in lengths]
    lines = [json.dumps({"custom_id": str(i), "method": "POST", "url": CHAT, "body": b}) for i, b in enumerate(bodies)]
    (unicode_directory / "in.jsonl").write_text("\r\n".join(lines), "utf-8", newline="")
    for _ in range(2):  # the second run has no pending requests
        run_cli(
            "batch", "-m", make_gguf_file("dense"), unicode_directory / "in.jsonl", "-o", unicode_directory / "é.jsonl"
        )
        results = [json.loads(line) for line in (unicode_directory / "é.jsonl").read_bytes().splitlines()]
        assert [result["response"]["body"]["usage"]["completion_tokens"] for result in results] == lengths
        assert sorted(os.listdir(unicode_directory)) == ["in.jsonl", "é.jsonl"]


def test_disk_cache_persists_across_restart(unicode_directory):
    request = {"prompt": list(range(20, 320)), "n_predict": 4, "n_probs": 2, "temperature": 0}
    flags = (
        make_gguf_file("dense"),
        "--cache-dir",
        unicode_directory / "pages/é",
        "--log-file",
        unicode_directory / "é.log",
    )
    with Server(*flags) as server:
        first = server.post("/completion", request)
        wait_until(lambda: list(unicode_directory.glob("pages/é/*.runnel-kv"))[3:], "the pages")
    with Server(*flags) as server:
        second = server.post("/completion", request)
    assert second["timings"]["cache_n"] > 0 and second["completion_probabilities"] == first["completion_probabilities"]
    log = (unicode_directory / "é.log").read_text("utf-8")
    assert log.count("listening on") == 2 and "pages are not being saved" not in log


def test_serve_fails_when_port_is_in_use(text_server):
    assert "already in use" in run_cli(
        "serve", "-m", make_gguf_file("dense"), "--port", text_server.port, expected_status=1
    )


def test_client_disconnect_cancels_request():
    with Server(make_gguf_file("dense"), "-c", 1 << 20) as server:
        with server.start_request(CHAT, make_user_request("Hi") | {"ignore_eos": True}):
            server.wait_for_load(1)
        server.wait_for_load(0)


def test_template_recursion_limit_fits_thread_stack():
    source = "{% macro f(n) %}{{ f(n + 1) if messages[0].content == 'deep' }}{% endmacro %}{{ f(0) }}Hi"
    with Server(make_gguf_file("dense"), "--chat-template", source) as server:
        assert "deep" in server.send(CHAT, make_user_request("deep")).expect_error(400)["message"]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_image_decoders_accept_complete_and_reject_truncated_files(unicode_directory, vision_server, image_format):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 64, 3), np.uint8)).save(
        file := unicode_directory / "é", image_format
    )
    complete_request, truncated_request = (
        make_user_request([{"type": "image_url", "image_url": {"url": to_data_url(data)}}]) | GREEDY | {"max_tokens": 1}
        for data in (file.read_bytes(), file.read_bytes()[: file.stat().st_size // 2])
    )
    assert vision_server.send(CHAT, truncated_request).status == 400
    assert vision_server.send(CHAT, complete_request).status == 200


def test_run_succeeds_when_stdout_is_closed():
    flags = ("run", "-m", make_scripted_model(OUTPUT_TEXT), "--ignore-eos", "Hi")
    with subprocess.Popen(make_command(*flags), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert process.wait(TIMEOUT_SECONDS) == 0


class Terminal:
    def __init__(self, *arguments):
        if sys.platform == "win32":
            pytest.skip("needs a pseudo-terminal")
        first, *rest = make_command(*arguments)
        environment = make_clean_environment() | {"TERM": "xterm", "NO_COLOR": "1"}
        self.child = pexpect.spawn(
            first, rest, env=environment, encoding="utf-8", timeout=TIMEOUT_SECONDS, dimensions=(50, 200)
        )

    def send_and_expect(self, keys, expected_text):
        """Allows escape sequences between the characters of `expected_text`, because Wine's console inserts them."""
        self.child.send(keys)
        self.child.expect(r"(?:\x1b\[[\d?]*\w)*".join(map(re.escape, expected_text)))

    def send_and_wait_for_exit(self, keys):
        self.child.send(keys)
        self.child.read()
        return self.child.wait()


def test_terminal_chat_reads_and_prints_utf8():
    template = (
        "{{ raise_exception(messages[-1].content.upper()) if 'ë' in messages[-1].content }}{{ messages[-1].content }}"
    )
    terminal = Terminal("run", "-m", make_scripted_model("Grüße,猫."), "--chat-template", template)
    for keys, expected_text in [("", ">"), ("zoë猫\r", "ZOË猫"), ("", ">"), ("Hi\r", "Grüße,猫."), ("", ">")]:
        terminal.send_and_expect(keys, expected_text)
    # Wine's console drops Ctrl-Z.
    assert terminal.send_and_wait_for_exit("\x04\r" if is_windows_build() else "\x04") == 0


def test_terminal_chat_treats_pasted_lines_as_one_message():
    template = "{{ raise_exception(messages[-1].content | replace('\\n', '+')) if 'ë' in messages[-1].content }}"
    terminal = Terminal(
        "run", "-m", make_scripted_model("Hello."), "--chat-template", template + "{{ messages[-1].content }}"
    )
    lines = "zoë\rone\rtwo"
    terminal.send_and_expect("", ">")
    terminal.send_and_expect((lines if is_windows_build() else f"\x1b[200~{lines}\x1b[201~") + "\r", "zoë+one+two")
    terminal.send_and_expect("", ">")
    assert terminal.send_and_wait_for_exit("/exit\r") == 0


def test_ctrl_c_discards_input_line_and_stops_generation():
    terminal = Terminal("run", "-m", make_scripted_model("On.On."), "--ignore-eos")
    stop_steps = [("Go\r", "On."), ("\x03", "stopped"), ("", ">")]
    discard_steps = (
        [] if get_emulator_command() else [("abandoned", "oned"), ("\x03", ">")]
    )  # Wine's read ignores Ctrl-C
    for keys, expected_text in [("", ">"), *discard_steps, *stop_steps, *stop_steps]:
        terminal.send_and_expect(keys, expected_text)
    assert terminal.send_and_wait_for_exit("/exit\r") == 0


def test_ctrl_c_shuts_down_server_gracefully():
    terminal = Terminal("serve", "-m", make_gguf_file("dense"), "--port", 0)
    terminal.send_and_expect("", "listening")
    terminal.send_and_expect("\x03", "finishing")
    assert terminal.send_and_wait_for_exit("") == 0
