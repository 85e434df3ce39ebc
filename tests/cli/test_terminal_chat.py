"""Tests interactive `runnel run` on a pseudo-terminal."""

import io
import re
import shlex
import signal

import pexpect

from support.models import make_gguf_file, make_mmproj_file, make_scripted_model
from support.programs import find_program
from support.run_helpers import GREEDY_FLAGS, ensure_trailing_newline, get_server_content, write_image_part
from support.server import make_user_request


class Terminal:
    """Runs an interactive chat on a pseudo-terminal, with stdout redirected to a file."""

    def __init__(self, environment, directory, *flags):
        self.stdout_path = directory / "stdout"
        command = ["-c", 'exec "$@" >"$0"', *map(str, (self.stdout_path, find_program("runnel"), "run", *flags))]
        self.child = pexpect.spawn(
            "sh", command, env=environment | {"LC_ALL": "C", "TERM": "xterm", "NO_COLOR": "1"}, timeout=60
        )
        self.child.delaybeforesend = None
        self.child.logfile_read = self.screen = io.BytesIO()
        self.child.expect_exact("> ")

    def send_keys(self, keys, until="\n> "):
        self.child.send(keys.encode())
        self.child.expect_exact(until)

    def paste_text(self, text):
        """Sends `text` as a bracketed paste, after checking that the program enabled that mode."""
        assert b"\x1b[?2004h" in self.screen.getvalue()
        self.child.send(f"\x1b[200~{text}\x1b[201~".encode())

    def exit_chat(self, keys="\x04"):
        self.send_keys(keys, pexpect.EOF)
        assert self.child.wait() == 0
        return self.stdout_path.read_bytes().decode()


def test_chat_keeps_history_and_supports_line_editing(environment, tmp_path, text_server):
    terminal = Terminal(environment, tmp_path, "-m", make_gguf_file("dense"), *GREEDY_FLAGS)
    terminal.send_keys("abandoned\x03")
    terminal.send_keys("aféé日\x7f\x7f\x01c\n")  # two backspaces, then Ctrl-A
    terminal.send_keys("\x1b[A!\n")  # Up arrow
    terminal.send_keys("/clear\n")
    terminal.send_keys('"""one\n', "\n. ")
    terminal.send_keys('two"""\n')

    first = get_server_content(text_server, make_user_request("café"))
    history = [
        *make_user_request("café")["messages"],
        {"role": "assistant", "content": first},
        *make_user_request("café!")["messages"],
    ]
    expected = [
        first,
        get_server_content(text_server, {"messages": history}),
        get_server_content(text_server, make_user_request("one\ntwo")),
    ]
    assert terminal.exit_chat() == "".join(map(ensure_trailing_newline, expected))


def test_ctrl_c_stops_generation_without_exiting(environment, tmp_path):
    terminal = Terminal(
        environment, tmp_path, "-m", make_scripted_model("<think>Hmm.</think>On and on."), "--ignore-eos"
    )
    for _ in range(2):
        terminal.send_keys("Go\n", "Hmm")
        terminal.send_keys("\x03")
    terminal.exit_chat("/exit\n")
    assert terminal.screen.getvalue().count(b"| stopped") == 2


def test_chat_continues_after_error(environment, tmp_path):
    terminal = Terminal(environment, tmp_path, "-m", make_scripted_model("Hello."), "-c", 64)
    write_image_part(tmp_path / "a b.png", "red")
    for line in ["/image absent.png", f"/image '{tmp_path}/a b.png'", "What is it?", "x y " * 100, "Hi"]:
        terminal.send_keys(line + "\n")
    assert terminal.exit_chat() == "Hello.\n"
    missing_file_error, text_model_error, context_error = terminal.screen.getvalue().decode().split("error: ")[1:]
    assert (
        "absent.png" in missing_file_error
        and "mmproj" in text_model_error
        and "exceeds the available context" in context_error
    )


def test_pasted_text_is_one_message(environment, tmp_path, text_server):
    terminal = Terminal(environment, tmp_path, "-m", make_gguf_file("dense"), *GREEDY_FLAGS)
    long_text = "\r".join(f"line {index}" for index in range(130))
    cases = [
        ("  one\r\r\ttwo é\r", "Sum up", "  one\n\n\ttwo é\nSum up"),
        ("/exit\r\n\r\nnow\r\n", "", "/exit\n\nnow"),
        ('"""A docstring."""\nx = 1', "", '"""A docstring."""\nx = 1'),
        (long_text, "", long_text.replace("\r", "\n")),
    ]
    for pasted, typed, _ in cases:
        terminal.paste_text(pasted)
        terminal.send_keys(typed + "\r", "| output")
        terminal.send_keys("")
        terminal.send_keys("/clear\n")
    assert terminal.exit_chat() == "".join(
        ensure_trailing_newline(get_server_content(text_server, make_user_request(message))) for _, _, message in cases
    )
    assert re.findall(rb"\x1b\[\?2004(.)", terminal.screen.getvalue())[-1] == b"l"


def test_bracketed_paste_is_reenabled_after_sigcont(environment, tmp_path):
    terminal = Terminal(environment, tmp_path, "-m", make_scripted_model("Hello."))
    terminal.child.kill(signal.SIGCONT)
    terminal.child.expect_exact("\x1b[?2004h")
    terminal.send_keys("Hi\n", "| output")
    terminal.send_keys("")
    assert terminal.exit_chat() == "Hello.\n"


def test_unknown_command_is_not_sent_to_model(environment, tmp_path, text_server):
    terminal = Terminal(environment, tmp_path, "-m", make_gguf_file("dense"), *GREEDY_FLAGS)
    for line in ["/claer", "/imgae a.png", "/", "/etc/hosts is?", "/clear", '"""/clear"""']:
        terminal.send_keys(line + "\n")
    assert terminal.exit_chat() == "".join(
        ensure_trailing_newline(get_server_content(text_server, make_user_request(text)))
        for text in ["/etc/hosts is?", "/clear"]
    )
    assert re.findall(r"unknown command (\S+);", terminal.screen.getvalue().decode()) == ["/claer", "/imgae", "/"]


def test_image_command_accepts_quoted_and_escaped_paths(environment, tmp_path, vision_server):
    path = tmp_path / "Ada's café (1) & co.png"
    expected = get_server_content(
        vision_server, make_user_request([write_image_part(path, "red"), {"type": "text", "text": "What?"}])
    )
    escaped = re.sub(r"[ '()&]", r"\\\g<0>", str(path))
    quoted_paths = [str(path), escaped + " ", shlex.quote(str(path)), f'"{path}"', escaped.replace(str(tmp_path), "~")]
    model_flags = ("-m", make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl"))
    terminal = Terminal(environment | {"HOME": str(tmp_path)}, tmp_path, *model_flags, *GREEDY_FLAGS)
    for quoted_path in quoted_paths:
        for line in [f"/image {quoted_path}", "What?", "/clear"]:
            terminal.send_keys(line + "\n")
    assert terminal.exit_chat() == ensure_trailing_newline(expected) * len(quoted_paths)


def test_oldest_turns_are_dropped_when_context_is_full(environment, tmp_path, text_server):
    terminal = Terminal(
        environment, tmp_path, "-m", make_gguf_file("dense"), *GREEDY_FLAGS, "-c", 256, "--system", "Be brief."
    )
    messages, expected, truncation_count = [], "", 0
    for index in range(12):
        messages.append({"role": "user", "content": f"Question {index}?"})
        terminal.send_keys(messages[-1]["content"] + "\n")
        if note := re.search(rb"256 tokens is full, so the (\d+) oldest messages are dropped", terminal.child.before):
            del messages[: int(note[1])]
            truncation_count += 1
        assert messages[0]["role"] == "user" and (index == 0 or len(messages) > 1)
        content = get_server_content(text_server, {"messages": [{"role": "system", "content": "Be brief."}, *messages]})
        messages.append({"role": "assistant", "content": content})
        expected += ensure_trailing_newline(content)
    terminal.send_keys("x y " * 300 + "\n", "exceeds the available context")
    assert b"dropped" not in terminal.child.before
    terminal.send_keys("")
    assert terminal.exit_chat() == expected and truncation_count > 0
