"""Validates the metrics with promtool, the unit with systemd-analyze and the manifest with kubernetes-validate."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.hub import run_mock_hub
from support.models import make_gguf_file, make_scripted_model
from support.programs import ROOT, find_program
from support.server import CHAT, Server, make_user_request

SYSTEMD_UNIT = ROOT / "deploy/runnel@.service"
MANIFEST = ROOT / "deploy/kubernetes.yaml"


class CommandLineServer(Server):
    """A server started from a complete command line."""

    def __init__(self, command):
        self._command = command


def run_command(*command, **options):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    return result.returncode, result.stdout


def test_promtool_reports_only_colons_in_metric_names(text_server):
    text_server.chat(make_user_request("a"), max_tokens=2)
    assert run_command("promtool", "check", "metrics", input=text_server.send("/metrics/plain").text) == (0, "")

    text = text_server.send("/metrics").text
    status, lint_output = run_command("promtool", "check", "metrics", input=text)
    prefixed_names = re.findall(r"^# TYPE ((?:llamacpp|vllm):\w+)", text, re.M)
    assert status == 3  # promtool exits with 3 on lint errors and with 1 on parse errors
    assert sorted(lint_output.splitlines()) == sorted(
        f"{name} metric names should not contain ':'" for name in prefixed_names
    )


@pytest.mark.parametrize(("path", "prefix"), [("/metrics", "vllm:"), ("/metrics/plain", "vllm_")])
def test_llm_d_gauges_track_load(path, prefix):
    unbounded_request = make_user_request("a") | {"ignore_eos": True}
    with (
        Server(make_gguf_file("dense"), "-c", 32768, "-np", 1) as server,
        server.start_request(CHAT, unbounded_request),
    ):
        with server.start_request(CHAT, unbounded_request), server.start_request(CHAT, unbounded_request):
            server.wait_for_load(1, 2)
            text = server.send(path).text
        gauges = dict(re.findall(rf"^# TYPE {prefix}\w+ gauge\n{prefix}(\S+) (\S+)$", text, re.M))
        assert 0 < float(gauges.pop("kv_cache_usage_perc")) < 1
        cache_config_metric = 'cache_config_info{block_size="32",num_gpu_blocks="1024"}'
        assert gauges == {"num_requests_running": "1", "num_requests_waiting": "2", cache_config_metric: "1"}


def test_systemd_unit_is_valid_and_starts_server(tmp_path):
    text = SYSTEMD_UNIT.read_text().replace("/usr/bin/runnel", str(find_program("runnel")))
    (tmp_path / SYSTEMD_UNIT.name).write_text(text)
    assert run_command("systemd-analyze", "verify", tmp_path / "runnel@8081.service") == (0, "")

    [line] = re.findall("^ExecStart=(.*)", text, re.M)
    command = line.replace("%i", "0").replace("$RUNNEL_FLAGS", f"-m {make_scripted_model('Hello.')}").split()
    with CommandLineServer(command) as server:
        assert server.chat(make_user_request("a"))["choices"][0]["message"]["content"] == "Hello."


def test_kubernetes_manifest_is_valid_and_probes_succeed(tmp_path, monkeypatch):
    status, output = run_command(Path(sys.executable).with_name("kubernetes-validate"), "--strict", MANIFEST)
    assert (status, output.count(" passed for ")) == (0, 3), output

    [container] = next(yaml.safe_load_all(MANIFEST.read_text()))["spec"]["template"]["spec"]["containers"]
    repository, quant = container["args"][1].split(":")
    with run_mock_hub() as hub:
        hub.repositories[repository] = {f"model-{quant}.gguf": make_gguf_file("dense", quant).read_bytes()}
        monkeypatch.setattr("os.environ", hub.make_environment(tmp_path))
        command = [find_program("runnel"), "serve", *container["args"], "--port", "0"]
        with CommandLineServer(command) as server:
            for probe in ("startupProbe", "readinessProbe"):
                assert server.send(container[probe]["httpGet"]["path"]).status == 200
