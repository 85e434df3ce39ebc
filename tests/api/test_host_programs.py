"""Tests librunnel inside host programs. Each program is a subprocess, so a deadlock fails the test by timeout."""

import subprocess
import sys

from support.models import make_gguf_file
from support.programs import ROOT, find_program
from support.server import TIMEOUT_SECONDS

SCRIPT_PREAMBLE = """
import json, os, sys, threading
from ask import NO_CALLBACK, Callback, load_library, open_model

library = load_library(sys.argv[1])

def generate_text(model, max_tokens=8):
    body = {"prompt": "Hi", "n_predict": max_tokens, "ignore_eos": True, "seed": 1, "temperature": 5, "top_k": 0}
    request = library.runnel_request_new(model, b"/completion", json.dumps(body).encode())
    status = library.runnel_request_run(request, NO_CALLBACK, None)
    response = json.loads(library.runnel_request_reply(request))
    library.runnel_request_free(request)
    return status, response.get("content") or response["error"]["message"]
"""


def run_host_program(script, *options):
    command = [
        sys.executable,
        "-c",
        SCRIPT_PREAMBLE + script,
        find_program("runnel").parent / "librunnel.so.0",
        *options,
    ]
    result = subprocess.run(command, cwd=ROOT / "examples", capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_log_callback_can_send_request_to_logging_model():
    script = """
def on_log(line, _):
    if b"drafter may not match" in line:
        print(generate_text(model)[0], threading.current_thread() is threading.main_thread())
        library.runnel_close(model)

callback = Callback(on_log)
model = open_model(library, sys.argv[2:], callback)
print(generate_text(model, 200)[0])
"""
    output = run_host_program(script, "-m", make_gguf_file("dense"), "-md", make_gguf_file("drafter"), "--spec-fixed")
    assert output == ["200", "True", "200"]


def test_forked_child_rejects_parent_model_and_opens_new_model():
    script = """
model = open_model(library, sys.argv[2:], NO_CALLBACK)
expected = generate_text(model)
if os.fork() == 0:
    status, message = generate_text(model)
    child_model = open_model(library, sys.argv[2:], NO_CALLBACK)
    print(status, "fork" in message, generate_text(child_model) == expected, flush=True)
    library.runnel_close(child_model)
    library.runnel_close(model)
    sys.exit(0)
print(os.wait()[1], expected[0], generate_text(model) == expected)
"""
    assert run_host_program(script, "-m", make_gguf_file("dense"), "-t", "2") == [
        "500",
        "True",
        "True",
        "0",
        "200",
        "True",
    ]
