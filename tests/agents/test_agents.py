"""Codex and Claude Code, configured as in docs/clients.md, edit a file through a scripted model."""

import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from support.models import make_scripted_model
from support.output_parser import TOOL_CALL_END, TOOL_CALL_START
from support.server import TIMEOUT_SECONDS, Server

AGENTS_DIRECTORY = Path(__file__).parents[2] / "build" / "agents"
CONTEXT_LENGTH = 131072
API_KEY = "secret"
FINAL_MESSAGE = "The note is written."
# NOTE is long enough for the tool call to be streamed incrementally.
NOTE = "High water at Oban: 14:05 today, 02:31 tomorrow; bring boots, the key of shed 7 and a flask."
SCRIPT = f"""await tools.exec_command({{cmd: "echo '{NOTE}' > note.txt"}})"""


def configure_codex(url, home_directory, model_setting='model = "runnel"'):
    (home_directory / ".codex").mkdir()
    (home_directory / ".codex" / "config.toml").write_text(f"""
        {model_setting}
        model_provider = "runnel"
        model_context_window = {CONTEXT_LENGTH}
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features.plugins = false

        [model_providers.runnel]
        name = "Runnel"
        base_url = "{url}/v1"
        env_key = "RUNNEL_KEY"
    """)
    command = [AGENTS_DIRECTORY / "codex_cli_bin" / "bin" / "codex", "exec", "--skip-git-repo-check"]
    return [*command, "--sandbox", "workspace-write"], {"RUNNEL_KEY": API_KEY}


def configure_default_codex(url, home_directory):
    """With its default model name, Codex declares its tools in an input item and calls them from JavaScript."""
    return configure_codex(url, home_directory, model_setting="")


def configure_claude_code(url, home_directory):
    command = [
        AGENTS_DIRECTORY / "claude_agent_sdk" / "_bundled" / "claude",
        "--permission-mode",
        "acceptEdits",
        "--print",
    ]
    return command, {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": API_KEY,
        "ANTHROPIC_MODEL": "runnel",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT_LENGTH),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
    }


@pytest.fixture
def loopback_only_environment():
    """Proxy variables that route all non-loopback traffic to a bound local port with no listener."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        environment = {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "ALL_PROXY": proxy, "NO_PROXY": "127.0.0.1"}
        yield environment | {name.lower(): value for name, value in environment.items()}


@pytest.mark.parametrize(
    ("configure_agent", "call"),
    [
        (configure_codex, f"""exec_command(cmd="echo '{NOTE}' > note.txt")"""),
        (configure_default_codex, f"exec(input={SCRIPT!r})"),
        (configure_claude_code, f'Write(file_path="note.txt", content="{NOTE}")'),
    ],
    ids=["codex", "codex-default-model", "claude-code"],
)
def test_agent_edits_file_and_reuses_prefix_cache(configure_agent, call, tmp_path, loopback_only_environment):
    home_directory, working_directory = tmp_path / "home", tmp_path / "scratch"
    home_directory.mkdir()
    working_directory.mkdir()
    model = make_scripted_model(f"<think>A file.</think>{TOOL_CALL_START}[{call}]{TOOL_CALL_END}", FINAL_MESSAGE)
    with Server(model, "-c", CONTEXT_LENGTH, "-t", 2, "--api-key", API_KEY) as server:
        command, environment = configure_agent(server.url, home_directory)
        for prompt in ("Write the note.", "Please put the tides into a file."):
            result = subprocess.run(
                [*command, prompt],
                cwd=working_directory,
                env={"HOME": str(home_directory), "PATH": os.environ["PATH"]} | loopback_only_environment | environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=2 * TIMEOUT_SECONDS,
            )
            assert (result.returncode, result.stdout.strip()) == (0, FINAL_MESSAGE), result.stderr
            assert (working_directory / "note.txt").read_text().strip() == NOTE, result.stderr
            (working_directory / "note.txt").unlink()
        log = server.read_log()

    assert "status" not in log, log
    token_counts = [
        (int(total), int(cached)) for total, cached in re.findall(r"(\d+) prompt tokens \((\d+) cached\)", log)
    ]
    first, second, next_conversation, _ = token_counts
    print(
        f"\n{configure_agent.__name__}: {first[0]} prompt tokens in the first request; prefix cache hit rate"
        f" {second[1] / second[0]:.1%} in the second request and"
        f" {next_conversation[1] / next_conversation[0]:.1%} in the first request of the next conversation"
    )
    # About 20% of Claude Code's prompt follows the user message, so it is not part of the shared prefix.
    assert second[1] >= first[0] and next_conversation[1] > 0.75 * first[0]
