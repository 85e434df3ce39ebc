"""Tests thread safety of the C API. api_driver is a native program, so this file also runs under the sanitizers."""

import json
import subprocess

from support.models import make_gguf_file
from support.programs import find_program
from support.server import TIMEOUT_SECONDS


def test_api_supports_concurrent_run_cancel_and_close():
    command = [find_program("api_driver"), "-m", make_gguf_file("dense"), "-c", "32768", "-t", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert (result.returncode, result.stderr) == (0, "")

    def parse_outcome(line):
        status, text = line.split(" ", 1)
        response = json.loads(text)
        if "error" in response:
            return int(status), response["error"]["message"]
        return int(status), response["choices"][0]["finish_reason"]

    outcomes = [parse_outcome(line) for line in result.stdout.splitlines()]
    assert len(outcomes) == 32
    assert outcomes[::8] == [(500, "thrown by the callback")] * 4 and outcomes[1::8] == [(200, "cancelled")] * 4
    del outcomes[::8]
    assert set(outcomes) <= {(200, "cancelled"), (503, "the model is not open")}
